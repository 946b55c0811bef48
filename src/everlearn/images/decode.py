"""The one way to read an image."""

import math
import zlib
from functools import cache
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from everlearn.images.colour import in_srgb, plain
from everlearn.images.levels import ValueRange, in_8_bits, is_deep
from everlearn.images.opening import UnreadableImage, copy_of, opened
from everlearn.images.sources import DirectSource, ImageSource, Pixels
from everlearn.images.views import Filter, Region, View, Views, region_box

# JPEGs are reduced while decoding, but to no less than this many times the final size,
# which keeps the result close to that of a full decode.
HEADROOM = 1.5
QUARTER_TURNS = (5, 6, 7, 8)
UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# Whole images that a decoder holds beside Pillow's own, at four bytes a pixel.
DECODERS_COPIES = {"WEBP": 3, "AVIF": 3, "HEIF": 2, "TIFF": 1}
# The high and low bytes of deep colour, as images and as arrays, and their sum.
DEEP_COLOUR_COPIES = 5
JPEG_START, JPEG_SCAN, JPEG_END = b"\xff\xd8", b"\xff\xda", b"\xff\xd9"


def decode(source: DirectSource, view: View, size: int, levels: ValueRange | None = None) -> Pixels:
    """The view of an upright image, as `size` by `size` pixels."""
    view = cache(view)  # it may be random, and a second try must take the same crop
    try:
        return _decode(source, view, size, levels)
    except UnreadableImage as error:
        if "truncated" not in error.reason or (whole := _with_end_marker(source)) is None:
            raise
    return _decode(whole, view, size, levels)


def _decode(source: DirectSource, view: View, size: int, levels: ValueRange | None) -> Pixels:
    with opened(source) as image:
        image = copy_of(image) if image is source else image
        profile = image.info.get("icc_profile")
        scaled = in_8_bits(source, image, levels)
        if image.format == "TIFF":
            image.load()  # which turns it upright, and removes the tag that says how
        stored, orientation = image.size, _orientation(image)
        image, turned = scaled, orientation in QUARTER_TURNS
        crop = view(*(stored[::-1] if turned else stored))
        left, top, right, bottom = crop.box
        _reduce(image, size, min(right - left, bottom - top))
        scale = [now / before for now, before in zip(image.size, stored, strict=True)]
        x, y = scale[::-1] if turned else scale
        image = plain(image, profile)
        if orientation in UPRIGHT:
            image = image.transpose(UPRIGHT[orientation])
        box = (left * x, top * y, min(right * x, image.width), min(bottom * y, image.height))
        square = in_srgb(_resized(image, size, box, crop.filter), profile)
        return np.asarray(square.transpose(UPRIGHT[2]) if crop.mirrored else square)


def _resized(image: Image.Image, size: int, box: Region, filter: Filter) -> Image.Image:
    if filter == "bicubic":
        return image.resize((size, size), Image.Resampling.BICUBIC, box)
    # Cut out first, as the papers' programs do, or the pixels around it would blend in.
    left, top, right, bottom = box
    x, y = int(left), int(top)
    cut = image.crop((x, y, math.ceil(right), math.ceil(bottom)))
    within = (left - x, top - y, right - x, bottom - y)
    return cut.resize((size, size), Image.Resampling.BILINEAR, within)


def decode_upright(source: DirectSource) -> Pixels:
    """The whole image at its own size."""
    with opened(source) as image:
        image = copy_of(image) if image is source else image
        return np.asarray(ImageOps.exif_transpose(in_8_bits(source, image, None)).convert("RGB"))


def decoding_bytes(
    source: DirectSource, views: Views, size: int, *, training: bool, region: Region | None = None
) -> int:
    """An upper estimate of the memory that `decode` takes, from the image's header alone."""
    with opened(source) as image:
        # A progressive JPEG holds all its coefficients, however far it is reduced.
        whole = image.width * image.height
        coefficients = 2 * len(image.getbands()) * whole if image.info.get("progressive") else 0
        if isinstance(source, Path | bytes):
            # Either way up, since the header may turn it.
            boxes = (region_box(region, *image.size[::way])[2:] for way in (1, -1))
            _reduce(image, size, min(views.least_side(*box, training=training) for box in boxes))
        # As stored, plain and upright.
        copies = 3 + DECODERS_COPIES.get(image.format or "", 0)
        if image.mode.startswith("RGB") and is_deep(image):
            copies += DEEP_COLOUR_COPIES
        elif image.mode == "RGB" and not image.has_transparency_data:
            copies -= 1
        return coefficients + 4 * (copies * image.width * image.height + size * max(image.size))


def lasting_bytes(source: ImageSource) -> int:
    """What stays taken after `decode`: a PIL image that was only opened keeps its pixels."""
    if isinstance(source, Image.Image) and getattr(source, "fp", None):
        return 4 * source.width * source.height
    return 0


def _with_end_marker(source: DirectSource) -> bytes | None:
    """A JPEG that lacks only the two bytes of that marker, as some cameras send it, made whole.

    The decoder fills in a cut one as soon as it meets the marker. So the file is tried with two
    kinds of filler in its place: only a whole one has no use for them, and looks the same.
    """
    if not isinstance(source, Path | bytes):
        return None
    data = (source if isinstance(source, bytes) else source.read_bytes()).removesuffix(b"\xff")
    if not data.startswith(JPEG_START):
        return None

    def pixels(filler: bytes) -> int:
        with opened(data) as image:
            progressive = image.info.get("progressive")
        # A progressive one is decoded only at its marker, and its last scans hold fine detail.
        with opened(data + 16 * filler + (JPEG_END if progressive else b"")) as image:
            image.draft(None, None if progressive else (1, 1))
            return zlib.crc32(image.tobytes())

    try:
        whole = _ends_in_last_scan(data) and pixels(b"\x00") == pixels(b"\xb7")
    except UnreadableImage:
        return None
    return data + JPEG_END if whole else None


def _ends_in_last_scan(jpeg: bytes) -> bool:
    """Whether its last scan reaches the last bit of the last coefficient."""
    header = jpeg[jpeg.rfind(JPEG_SCAN) + 2 :][:16]
    end = int.from_bytes(header[:2], "big")
    return 2 < end <= len(header) and header[end - 2] == 63 and header[end - 1] % 16 == 0


def _orientation(image: Image.Image) -> int:
    """Damaged metadata is no reason to lose the picture."""
    if image.format == "PNG":
        image.load()  # its tag may follow the pixels, and their faults must not pass for the tag's
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:
        return 1


def _reduce(image: Image.Image, size: int, crop_side: float) -> None:
    if image.format in ("JPEG", "MPO"):
        scale = HEADROOM * size / crop_side
        image.draft(None, (math.ceil(image.width * scale), math.ceil(image.height * scale)))
