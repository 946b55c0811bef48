"""What a file is, going by its name."""

from pathlib import PurePath

IMAGES = ".jpg .jpe .jpeg .jfif .png .webp .bmp .tif .tiff .gif .pbm .pgm .ppm .avif .heic .heif"
RAW = ".dng .nef .nrw .cr2 .cr3 .crw .arw .sr2 .orf .raf .rw2 .pef .srw .3fr .iiq .x3f .erf .dcr"
VIDEOS = ".mov .mp4 .m4v .avi .mkv .webm .mpg .mpeg .mts .3gp .wmv .h264 .h265 .mjpeg .ts .m2ts"
VIDEOS += " .264 .265 .hevc .mjpg .flv .dav .ogv .mxf .asf .3g2 .m2t .m2v .vob .ivf .y4m .qt"
# What people, cameras, editors and labelling tools write about photos.
NOTES = ".aae .xmp .json .jsonl .xml .txt .csv .tsv .md .yaml .yml .ini .log .html .thm .db .pp3"
NOTES += " .doc .docx .xls .xlsx .identifier"

IMAGE_SUFFIXES, RAW_SUFFIXES, NOTE_SUFFIXES = (set(each.split()) for each in (IMAGES, RAW, NOTES))
LIST_SUFFIXES = (".csv", ".tsv", ".jsonl")
TABLE_SUFFIXES = (*LIST_SUFFIXES, ".xls", ".xlsx", ".ods", ".parquet")
PLACEHOLDER_SUFFIX = ".icloud"
# What a file is, if it is neither an image nor a list, and what to do with it.
OTHER_KINDS = {
    suffix: kind
    for suffixes, kind in {
        RAW: ("a camera's raw file", "export it as a JPEG"),
        VIDEOS: ("a video", "teach it with --label NAME, or give it to `watch`"),
        ".zip .tar .gz .tgz .bz2 .xz .7z .rar": ("an archive", "unpack it and give the folder"),
        ".xls .xlsx .xlsm .ods .numbers .parquet": ("a spreadsheet", "save it as CSV UTF-8"),
        ".safetensors .onnx .pt .pth": ("a model file", "name the model first, then the images"),
        PLACEHOLDER_SUFFIX: ("a placeholder for a file in iCloud", "download that file"),
    }.items()
    for suffix in suffixes.split()
}


def suffix_of(name: str) -> str:
    return PurePath(name).suffix.lower()


def looks_like_image(name: str) -> bool:
    return suffix_of(name) in IMAGE_SUFFIXES


def looks_like_clip(name: str) -> bool:
    return suffix_of(name) in VIDEOS.split()


def is_image_or_clip(name: str) -> bool:
    return looks_like_image(name) or looks_like_clip(name)


def other_kind(name: str) -> str | None:
    """Such as "an archive, so unpack it and give the folder"."""
    kind = OTHER_KINDS.get(suffix_of(name))
    return kind and ", so ".join(kind)
