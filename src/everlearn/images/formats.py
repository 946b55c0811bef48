"""Image formats: what a file is by its name, and opening one or saying why it cannot be read."""

import io
import re
import stat
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path, PurePath
from typing import BinaryIO

from PIL import Image, ImageFile
from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import TiffImageFile

from everlearn.errors import EverlearnError, cause_of, install_command
from everlearn.images.sources import DirectSource, path_of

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


# Named, because Pillow also knows formats that it reads by running other programs.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF")
HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx")
MOST_PIXELS = 250_000_000
MOST_BYTES = 1_000_000_000
NEGATIVE = "everlearn.negative"
# A photo may hold its picture twice, as a stereo pair does. Three frames fit in this many bytes.
FEWEST_FRAMES, START_BYTES = 3, 4_000_000


class UnreadableImage(EverlearnError):
    def __init__(self, source: DirectSource, reason: str) -> None:
        self.path, self.reason = path_of(source), reason
        super().__init__(f"Cannot read {self.path or 'an image'}: {reason}. Replace or remove it.")


class _UnknownFormat(ValueError):
    pass


class _NoPadding:
    """Holds Pillow's global switch off while we decode. Many programs turn it on at import."""

    def __init__(self) -> None:
        self.lock, self.decoding, self.was = threading.Lock(), 0, False

    def __enter__(self) -> None:
        with self.lock:
            if not self.decoding:
                self.was, ImageFile.LOAD_TRUNCATED_IMAGES = ImageFile.LOAD_TRUNCATED_IMAGES, False
            self.decoding += 1

    def __exit__(self, *failure: object) -> None:
        with self.lock:
            self.decoding -= 1
            if not self.decoding:
                ImageFile.LOAD_TRUNCATED_IMAGES = self.was


_NO_PADDING = _NoPadding()
_CALLERS_IMAGE = threading.Lock()


@contextmanager
def opened(source: DirectSource) -> Iterator[Image.Image]:
    """Any failure inside, such as while loading the pixels, becomes `UnreadableImage`."""
    try:
        with _NO_PADDING, _image(source) as image:
            if not image.width * image.height:
                raise ValueError(f"it has no pixels, being {image.width} by {image.height}")
            if image.width * image.height > MOST_PIXELS:
                raise ValueError(f"it has more than {MOST_PIXELS // 10**6} megapixels")
            yield image
    except UnreadableImage:
        raise
    except Image.DecompressionBombError as error:  # Pillow checks a TIFF or WebP itself
        reason = "it has more pixels than Pillow's Image.MAX_IMAGE_PIXELS allows"
        raise UnreadableImage(source, reason) from error
    except MemoryError:
        raise  # the machine's fault, and no reason to skip the image
    except Exception as error:  # Pillow's decoders fail in many ways on a damaged file
        raise UnreadableImage(source, cause_of(error)) from error


def is_still(path: Path) -> bool:
    """Whether it starts as an image does, even one that cannot be read, and is no Motion JPEG."""
    try:
        with path.open("rb") as file:
            start = file.read(START_BYTES)
        with opened(start) as image:
            kind, size = image.format, (image.height, image.width)
    except (OSError, UnreadableImage) as error:
        return not isinstance(error.__cause__, _UnknownFormat)
    if kind != "JPEG":
        return True
    # Each frame's header gives its size, which a photo's thumbnails do not share.
    header = b"\xff\xc0\0.\x08" + re.escape(struct.pack(">HH", *size))
    return len(re.findall(header, start, re.S)) < FEWEST_FRAMES


def is_negative(image: Image.Image) -> bool:
    """Whether it is a deep TIFF in which 0 is white. Pillow turns only those of 8 bits round."""
    white_is_zero = getattr(image, "tag_v2", {}).get(Tag.PhotometricInterpretation) == 0
    return image.info.get(NEGATIVE, white_is_zero)


def copy_of(image: Image.Image) -> Image.Image:
    """Of a caller's image, which two threads may be asked to load, and which must not change."""
    with _CALLERS_IMAGE:
        copy = image.copy()
    copy.info[NEGATIVE] = is_negative(image)
    return copy


@contextmanager
def _image(source: DirectSource) -> Iterator[Image.Image]:
    if isinstance(source, Path | bytes):
        with _file(source) as file, _open(file, path_of(source) or "") as image:
            yield image
    else:
        yield source if isinstance(source, Image.Image) else Image.fromarray(source)


def _file(source: Path | bytes) -> BinaryIO:
    if isinstance(source, Path) and source.is_dir():
        raise ValueError("it is a folder with no images that we may list")
    if isinstance(source, Path) and not stat.S_ISREG(source.stat().st_mode):
        raise ValueError("it is not a plain file")  # a pipe would be waited on for ever
    if isinstance(source, Path) and suffix_of(source.name) in {*RAW_SUFFIXES, PLACEHOLDER_SUFFIX}:
        raise ValueError(f"it is {other_kind(source.name)}")  # a raw one may open, as a thumbnail
    size = len(source) if isinstance(source, bytes) else source.stat().st_size
    if not 0 < size <= MOST_BYTES:
        raise ValueError(f"it is larger than {MOST_BYTES // 10**9} GB" if size else "it is empty")
    return io.BytesIO(source) if isinstance(source, bytes) else source.open("rb")


def _open(file: BinaryIO, name: str) -> Image.Image:
    """By each format's own class, as `Image.open` has a limit that is below a phone's 200
    megapixels, and that could only be raised for the whole program.
    """
    start = file.read(48)
    file.seek(0)
    if start[4:8] == b"ftyp" and any(brand in start for brand in HEIC_BRANDS):
        return _heic_class()(file)
    Image.preinit()
    with suppress(SyntaxError):  # Pillow's word for a file that is not what it starts as
        for kind in FORMATS:
            if kind not in Image.OPEN:
                Image.init()
            factory, accepts = Image.OPEN[kind]
            if accepts and accepts(start) is True:
                return _Tiff(file) if kind == "TIFF" else factory(file, "")
    other = other_kind(name)
    raise _UnknownFormat(f"it is {other}" if other else "not an image in a known format")


def _heic_class() -> Callable[[BinaryIO], Image.Image]:
    # The second is a discontinued twin, for products that cannot ship a GPL library.
    for package in ("pillow_heif", "pi_heif"):
        with suppress(ImportError):
            return import_module(package).HeifImageFile
    raise ValueError(f"HEIC needs the heic extra: {install_command('heic')}")


class _Tiff(TiffImageFile):
    """It looks at a file's tags before Pillow chooses a kind of pixel by them."""

    def _setup(self) -> None:
        tags, bits = self.tag_v2, max(self.tag_v2.get(Tag.BitsPerSample, (1,)))
        if Tag.DNGVersion in tags or tags.get(Tag.NewSubfileType, 0) & 1:
            raise ValueError("it starts with a thumbnail, as a camera's raw file does")
        if bits > 8 and tags.get(Tag.PhotometricInterpretation) == 0:
            tags[Tag.PhotometricInterpretation], self.info[NEGATIVE] = 1, True
        try:
            super()._setup()
        except SyntaxError as error:
            layout = f"{tags.get(Tag.SamplesPerPixel, 1)} channel(s) of {bits} bits"
            raise ValueError(
                f"it is a TIFF with {layout}, which Pillow cannot read, so save it as grey or RGB "
                "with 8 or 16 bits"
            ) from error
