"""The image formats: knowing one by its suffix, and opening it or saying why it cannot be read.

To add a format that Pillow reads, enter it in `IMAGE_FORMATS`.
"""

import io
import re
import stat
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path, PurePath
from typing import BinaryIO, NamedTuple

from PIL import Image, ImageFile
from PIL.ExifTags import Base as Tag
from PIL.JpegImagePlugin import jpeg_factory
from PIL.TiffImagePlugin import TiffImageFile

from everlearn.errors import EverlearnError, cause_of, install_command
from everlearn.images.sources import DirectSource, ImageFault, path_of


class ImageFormat(NamedTuple):
    suffixes: tuple[str, ...]
    decoder_copies: int = 0
    """Whole images that its decoder holds beside Pillow's own, which a memory cap must count."""


# By Pillow's names. Only these are tried, since it reads some others by running other programs.
IMAGE_FORMATS = {
    "JPEG": ImageFormat((".jpg", ".jpe", ".jpeg", ".jfif")),
    "PNG": ImageFormat((".png",)),
    "WEBP": ImageFormat((".webp",), decoder_copies=3),
    "BMP": ImageFormat((".bmp",)),
    "TIFF": ImageFormat((".tif", ".tiff"), decoder_copies=1),
    "GIF": ImageFormat((".gif",)),
    "PPM": ImageFormat((".pbm", ".pgm", ".ppm")),
    "AVIF": ImageFormat((".avif",), decoder_copies=3),
    "HEIF": ImageFormat((".heic", ".heif"), decoder_copies=2),
}
IMAGE_SUFFIXES = {suffix for each in IMAGE_FORMATS.values() for suffix in each.suffixes}


def _suffixes(*lines: str) -> set[str]:
    return {suffix for line in lines for suffix in line.split()}


RAW_SUFFIXES = _suffixes(
    ".dng .nef .nrw .cr2 .cr3 .crw .arw .sr2 .orf .raf .rw2 .pef .srw .3fr .iiq .x3f .erf .dcr"
)
VIDEO_SUFFIXES = _suffixes(
    ".mov .mp4 .m4v .avi .mkv .webm .mpg .mpeg .mts .3gp .wmv .h264 .h265 .mjpeg .ts .m2ts",
    ".264 .265 .hevc .mjpg .flv .dav .ogv .mxf .asf .3g2 .m2t .m2v .vob .ivf .y4m .qt",
)
ARCHIVE_SUFFIXES = _suffixes(".zip .tar .gz .tgz .bz2 .xz .7z .rar")
SPREADSHEET_SUFFIXES = _suffixes(".xls .xlsx .xlsm .ods .numbers .parquet")
MODEL_SUFFIXES = _suffixes(".safetensors .onnx .pt .pth")
PLACEHOLDER_SUFFIX = ".icloud"
CUT_SHORT = "the file is cut short"
# What a file is, if it is neither an image nor a list, and what to do with it.
OTHER_KINDS = {
    "a camera's raw file, so export it as a JPEG": RAW_SUFFIXES,
    "a video, so teach it with --label NAME, or give it to `watch`": VIDEO_SUFFIXES,
    "an archive, so unpack it and give the folder": ARCHIVE_SUFFIXES,
    "a spreadsheet, so save it as CSV UTF-8": SPREADSHEET_SUFFIXES,
    "a model file, so name the model first, then the images": MODEL_SUFFIXES,
    "a placeholder for a file in iCloud, so download that file": {PLACEHOLDER_SUFFIX},
}

HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx")
JPEG_FRAME_MARKERS = set(range(0xFFC0, 0xFFD0)) - {0xFFC4, 0xFFC8, 0xFFCC}
MOST_PIXELS = 250_000_000
MOST_BYTES = 1_000_000_000
NEGATIVE_KEY = "everlearn.negative"
# Two frames may be one photo, as in a stereo pair.
FEWEST_MOTION_JPEG_FRAMES = 3
THREE_FRAMES_BYTES = 4_000_000


def suffix_of(name: str) -> str:
    return PurePath(name).suffix.lower()


def looks_like_image(name: str) -> bool:
    return suffix_of(name) in IMAGE_SUFFIXES


def looks_like_clip(name: str) -> bool:
    return suffix_of(name) in VIDEO_SUFFIXES


def is_image_or_clip(name: str) -> bool:
    return looks_like_image(name) or looks_like_clip(name)


def other_kind(name: str) -> str | None:
    """What a file of that name is, such as "an archive, so unpack it and give the folder"."""
    suffix = suffix_of(name)
    return next((kind for kind, suffixes in OTHER_KINDS.items() if suffix in suffixes), None)


class UnreadableImage(EverlearnError):
    def __init__(self, source: DirectSource, reason: str) -> None:
        self.path = path_of(source)
        self.reason = reason
        super().__init__(f"Cannot read {self.path or 'an image'}: {reason}. Replace or remove it.")


class _UnknownFormat(ImageFault):
    pass


class _RefuseTruncated:
    """Holds Pillow's LOAD_TRUNCATED_IMAGES off while any thread decodes.

    The switch is global, and many programs turn it on at import. It would pad a cut file with grey.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open_images = 0
        self._programs_choice = False

    def __enter__(self) -> None:
        with self._lock:
            if not self._open_images:
                self._programs_choice = ImageFile.LOAD_TRUNCATED_IMAGES
                ImageFile.LOAD_TRUNCATED_IMAGES = False
            self._open_images += 1

    def __exit__(self, *failure: object) -> None:
        with self._lock:
            self._open_images -= 1
            if not self._open_images:
                ImageFile.LOAD_TRUNCATED_IMAGES = self._programs_choice


_REFUSE_TRUNCATED = _RefuseTruncated()
_COPY_LOCK = threading.Lock()
_LIMIT_LOCK = threading.Lock()


@contextmanager
def opened(source: DirectSource) -> Iterator[Image.Image]:
    """An image, opened. A failure in the block, such as in loading, becomes `UnreadableImage`."""
    try:
        with _REFUSE_TRUNCATED, _pil_image(source) as image:
            if image.width == 0 or image.height == 0:
                raise ImageFault(f"it has no pixels, being {image.width} by {image.height}")
            _require_pixels(image.width * image.height)
            yield image
    except UnreadableImage:
        raise
    except Image.DecompressionBombError as error:  # Pillow checks a TIFF or WebP itself
        reason = "it has more pixels than Pillow's Image.MAX_IMAGE_PIXELS allows"
        raise UnreadableImage(source, reason) from error
    except MemoryError:
        raise  # the machine's fault, and no reason to skip the image
    except Exception as error:  # Pillow's decoders fail in many ways on a damaged file
        raise UnreadableImage(source, _plain_reason(source, error)) from error


def _plain_reason(source: DirectSource, error: Exception) -> str:
    """A decoder's own words mean nothing to whoever took the photo."""
    is_file = isinstance(source, Path | bytes)
    if not is_file or isinstance(error, ImageFault) or getattr(error, "strerror", None):
        return cause_of(error)
    return CUT_SHORT if "truncated" in str(error).lower() else "the file is damaged"


def is_still(path: Path) -> bool:
    """Whether it starts as an image does, even one that cannot be read, and is no Motion JPEG."""
    try:
        with path.open("rb") as file:
            start = file.read(THREE_FRAMES_BYTES)
        with opened(start) as image:
            is_jpeg = image.format == "JPEG"
            width, height = image.size
    except (OSError, UnreadableImage) as error:
        return not isinstance(error.__cause__, _UnknownFormat)
    if not is_jpeg:
        return True
    # Each frame's header gives its size, which a photo's thumbnails do not share.
    frame_header = b"\xff\xc0\0.\x08" + re.escape(struct.pack(">HH", height, width))
    return len(re.findall(frame_header, start, re.S)) < FEWEST_MOTION_JPEG_FRAMES


def is_negative(image: Image.Image) -> bool:
    """Whether it is a TIFF in which 0 is white. Pillow inverts only those of 8 bits."""
    white_is_zero = getattr(image, "tag_v2", {}).get(Tag.PhotometricInterpretation) == 0
    return image.info.get(NEGATIVE_KEY, white_is_zero)


def copy_of(image: Image.Image) -> Image.Image:
    """A copy of a caller's image, which must not change, and which two threads may be given."""
    with _COPY_LOCK:
        copy = image.copy()
    copy.info[NEGATIVE_KEY] = is_negative(image)
    return copy


@contextmanager
def _pil_image(source: DirectSource) -> Iterator[Image.Image]:
    if isinstance(source, Path | bytes):
        with _open_file(source) as file, _open_by_content(file, path_of(source) or "") as image:
            yield image
    elif isinstance(source, Image.Image):
        yield source
    else:
        yield Image.fromarray(source)


def _open_file(source: Path | bytes) -> BinaryIO:
    if isinstance(source, bytes):
        _require_size(len(source))
        return io.BytesIO(source)
    if source.is_dir():
        raise ImageFault("it is a folder with no images that we may list")
    status = source.stat()
    if not stat.S_ISREG(status.st_mode):
        raise ImageFault("it is not a plain file")  # a pipe would be waited on for ever
    if suffix_of(source.name) in {*RAW_SUFFIXES, PLACEHOLDER_SUFFIX}:
        raise ImageFault(f"it is {other_kind(source.name)}")  # a raw one may open, as a thumbnail
    _require_size(status.st_size)
    return source.open("rb")


def _require_size(size: int) -> None:
    if size == 0:
        raise ImageFault("it is empty")
    if size > MOST_BYTES:
        raise ImageFault(f"it is larger than {MOST_BYTES // 10**9} GB")


def _require_pixels(pixels: int) -> None:
    if pixels > MOST_PIXELS:
        raise ImageFault(f"it has more than {MOST_PIXELS // 10**6} megapixels")


def _open_by_content(file: BinaryIO, name: str) -> Image.Image:
    """Open a file with its format's own class.

    `Image.open` has a limit that is below a phone's 200 megapixels, and that could only be raised
    for the whole program.
    """
    start = file.read(48)
    file.seek(0)
    if start[4:8] == b"ftyp" and any(brand in start for brand in HEIC_BRANDS):
        return _heic_class()(file)
    Image.preinit()
    with suppress(SyntaxError):  # Pillow's error for a file that is not what it starts as
        for format_name in IMAGE_FORMATS:
            if format_name == "HEIF":  # Pillow has no class for it
                continue
            if format_name not in Image.OPEN:
                Image.init()
            image_class, accepts = Image.OPEN[format_name]
            if accepts and accepts(start) is True:
                if format_name == "JPEG":
                    return _open_jpeg(file)
                return _Tiff(file) if format_name == "TIFF" else image_class(file, "")
    kind = other_kind(name)
    raise _UnknownFormat(f"it is {kind}" if kind else "not an image in a known format")


def _open_jpeg(file: BinaryIO) -> Image.Image:
    """From Pillow 13.1 on, a JPEG's own class checks the limit of `Image.open` too.

    That guards the whole program, so it is raised only while a larger photo's header is read.
    """
    pixels = _jpeg_pixels(file)
    _require_pixels(pixels)
    file.seek(0)
    with _LIMIT_LOCK:
        limit = Image.MAX_IMAGE_PIXELS
        if limit is not None and pixels > limit:
            Image.MAX_IMAGE_PIXELS = pixels
            try:
                return jpeg_factory(file, "")
            finally:
                Image.MAX_IMAGE_PIXELS = limit
    return jpeg_factory(file, "")


def _jpeg_pixels(file: BinaryIO) -> int:
    """As its frame header gives them, or 0 if its segments lead to none."""
    segment = struct.Struct(">HHxHH")
    file.seek(2)
    while len(start := file.read(segment.size)) == segment.size and start[0] == 0xFF:
        marker, length, height, width = segment.unpack(start)
        if marker in JPEG_FRAME_MARKERS:
            return int(height * width)
        file.seek(2 + length - segment.size, io.SEEK_CUR)
    return 0


def _heic_class() -> Callable[[BinaryIO], Image.Image]:
    # The second is a discontinued twin, for products that cannot ship a GPL library.
    for package in ("pillow_heif", "pi_heif"):
        with suppress(ImportError):
            return import_module(package).HeifImageFile
    raise ImageFault(f"HEIC needs the heic extra: {install_command('heic')}")


class _Tiff(TiffImageFile):
    """A TIFF whose tags are checked before Pillow chooses a mode by them."""

    def _setup(self) -> None:
        tags = self.tag_v2
        bits = max(tags.get(Tag.BitsPerSample, (1,)))
        if Tag.DNGVersion in tags or tags.get(Tag.NewSubfileType, 0) & 1:
            raise ImageFault("it starts with a thumbnail, as a camera's raw file does")
        if bits > 8 and tags.get(Tag.PhotometricInterpretation) == 0:
            # Pillow has no mode for most deep negatives, so they are inverted after loading.
            tags[Tag.PhotometricInterpretation] = 1
            self.info[NEGATIVE_KEY] = True
        try:
            super()._setup()
        except SyntaxError as error:
            layout = f"{tags.get(Tag.SamplesPerPixel, 1)} channel(s) of {bits} bits"
            raise ImageFault(
                f"it is a TIFF with {layout}, which Pillow cannot read, so save it as grey or RGB "
                "with 8 or 16 bits"
            ) from error
