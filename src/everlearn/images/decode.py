"""The one way to decode an image: to 8 bits, upright, cropped, resized and in sRGB.

Files of 16 bits do not say how much of their range a sensor fills: a thermal camera uses a
sixtieth. A model keeps one range for all its images, so that one value always gives one brightness.
"""

import io
import math
import re
import sys
import zlib
from collections.abc import Callable, Iterable
from functools import cache, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

from everlearn.errors import EverlearnError
from everlearn.images.formats import (
    CUT_SHORT,
    IMAGE_FORMATS,
    UnreadableImage,
    copy_of,
    is_negative,
    opened,
)
from everlearn.images.sources import DirectSource, ImageFault, ImageSource, Pixels, floats_to_uint8
from everlearn.images.views import Box, Filter, Region, View, Views, region_box

if TYPE_CHECKING:
    from PIL.ImageCms import ImageCmsTransform

ValueRange = tuple[int, int]
"""The 16-bit values that become black and white."""

# JPEGs are reduced while decoding, but to no less than this many times the final size,
# which keeps the result close to that of a full decode.
HEADROOM = 1.5
# What turns an image upright, by its EXIF orientation.
TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
SIDEWAYS_ORIENTATIONS = (5, 6, 7, 8)


def decode(source: DirectSource, view: View, size: int, levels: ValueRange | None = None) -> Pixels:
    """The view of an upright image, as `size` by `size` pixels."""
    view = cache(view)  # it may be random, and a second try must take the same crop
    return _repairing(lambda each: _decode(each, view, size, levels), source)


def decode_upright(source: DirectSource) -> Pixels:
    """The whole image at its own size."""
    return _repairing(_decode_upright, source)


def _repairing(read: Callable[[DirectSource], Pixels], source: DirectSource) -> Pixels:
    """Some cameras leave out a JPEG's end marker, though the picture is whole."""
    try:
        return read(source)
    except UnreadableImage as error:
        repaired = _with_end_marker(source) if error.reason == CUT_SHORT else None
        if repaired is None:
            raise
    return read(repaired)


def _decode_upright(source: DirectSource) -> Pixels:
    with opened(source) as image:
        if image is source:
            image = copy_of(image)
        image = _to_8_bits(source, image, None)
        return np.asarray(ImageOps.exif_transpose(image).convert("RGB"))


def _decode(source: DirectSource, view: View, size: int, levels: ValueRange | None) -> Pixels:
    with opened(source) as original:
        if original is source:
            original = copy_of(original)
        profile = original.info.get("icc_profile")
        image = _to_8_bits(source, original, levels)  # before anything loads the original
        orientation = _orientation(original)
        width, height = _upright_size(original, orientation)
        del original  # so that a copy is freed as soon as it has been converted

        crop = view(width, height)
        left, top, right, bottom = crop.box
        _reduce_jpeg(image, size, crop_side=min(right - left, bottom - top))
        image = _opaque(image, profile)
        if orientation in TO_UPRIGHT:
            image = image.transpose(TO_UPRIGHT[orientation])
        square = _resize(image, _reduced_box(crop.box, width, height, image), size, crop.filter)
        square = _to_srgb(square, profile)
        return np.asarray(ImageOps.mirror(square) if crop.mirrored else square)


def _orientation(image: Image.Image) -> int:
    """The EXIF orientation that is still to be applied."""
    # Loading turns a TIFF upright and removes its tag. A PNG's tag may follow its pixels, whose
    # faults must not pass for the tag's.
    if image.format in ("TIFF", "PNG"):
        image.load()
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # damaged metadata is no reason to lose the picture
        return 1


def _upright_size(image: Image.Image, orientation: int) -> tuple[int, int]:
    width, height = image.size
    return (height, width) if orientation in SIDEWAYS_ORIENTATIONS else (width, height)


def _reduce_jpeg(image: Image.Image, size: int, crop_side: float) -> None:
    """Have a JPEG decoded no larger than is needed for a crop that will be resized to `size`."""
    if image.format in ("JPEG", "MPO"):
        scale = HEADROOM * size / crop_side
        image.draft(None, (math.ceil(image.width * scale), math.ceil(image.height * scale)))


def _reduced_box(box: Box, width: int, height: int, reduced: Image.Image) -> Box:
    """Where a box in an image of that width and height lies in its reduced copy."""
    left, top, right, bottom = box
    x_scale = reduced.width / width
    y_scale = reduced.height / height
    return (
        left * x_scale,
        top * y_scale,
        min(right * x_scale, reduced.width),
        min(bottom * y_scale, reduced.height),
    )


def _resize(image: Image.Image, box: Box, size: int, filter: Filter) -> Image.Image:
    if filter == "bicubic":
        return image.resize((size, size), Image.Resampling.BICUBIC, box)
    # Cut out first, as the papers' programs do, or the pixels around the box would blend in.
    left, top, right, bottom = box
    x, y = int(left), int(top)
    cut = image.crop((x, y, math.ceil(right), math.ceil(bottom)))
    box_in_cut = (left - x, top - y, right - x, bottom - y)
    return cut.resize((size, size), Image.Resampling.BILINEAR, box_in_cut)


# The memory that decoding takes

PILLOW_BYTES_PER_PIXEL = 4
# The high and low bytes of 16-bit colour, as images and as arrays, and their sum.
COPIES_FOR_16_BIT_COLOUR = 5


def decoding_bytes(
    source: DirectSource, views: Views, size: int, *, training: bool, region: Region | None = None
) -> int:
    """An upper estimate of the memory that `decode` takes, from the image's header alone."""
    with opened(source) as image:
        coefficient_bytes = 0
        if image.info.get("progressive"):  # it holds them all, however far it is reduced
            coefficient_bytes = 2 * len(image.getbands()) * image.width * image.height
        if isinstance(source, Path | bytes):
            crop_side = _least_crop_side(image, views, region, training=training)
            _reduce_jpeg(image, size, crop_side)
        half_resized = size * max(image.size)  # Pillow resizes one side at a time
        pixels = _copies_held(image) * image.width * image.height + half_resized
        return coefficient_bytes + PILLOW_BYTES_PER_PIXEL * pixels


def retained_bytes(source: ImageSource) -> int:
    """What stays taken after `decode`: a PIL image that was only opened keeps its pixels."""
    if isinstance(source, Image.Image) and getattr(source, "fp", None):
        return PILLOW_BYTES_PER_PIXEL * source.width * source.height
    return 0


def _least_crop_side(
    image: Image.Image, views: Views, region: Region | None, *, training: bool
) -> float:
    sides = []
    for width, height in (image.size, image.size[::-1]):  # its orientation may turn it
        _, _, region_width, region_height = region_box(region, width, height)
        sides.append(views.least_side(region_width, region_height, training=training))
    return min(sides)


def _copies_held(image: Image.Image) -> int:
    """How many whole copies of an image are alive at once while it is decoded."""
    copies = 3  # as stored, opaque and upright
    if image.format in IMAGE_FORMATS:
        copies += IMAGE_FORMATS[image.format].decoder_copies
    if image.mode.startswith("RGB") and is_16_bit(image):
        return copies + COPIES_FOR_16_BIT_COLOUR
    is_opaque_already = image.mode == "RGB" and not image.has_transparency_data
    return copies - 1 if is_opaque_already else copies


# Transparency and colour profiles

BACKGROUND = "white"
PROFILE_MODES = {b"RGB ": "RGB", b"GRAY": "L", b"CMYK": "CMYK"}


def _opaque(image: Image.Image, profile: bytes | None) -> Image.Image:
    """An image in a mode that can be resized: RGB, grey, or CMYK if it has a profile."""
    if image.has_transparency_data:
        image = image if image.mode == "RGBA" else image.convert("RGBA")
        # No picture is wholly invisible, so an alpha channel of zeros is a camera's padding.
        if image.getbbox() is None:
            return image.convert("RGB")
        background = Image.new("RGB", image.size, BACKGROUND)
        background.paste(image, mask=image)
        return background
    if image.mode in ("RGB", "L") or (image.mode == "CMYK" and profile):
        return image
    return image.convert("RGB")


def _to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Apply a profile. One that is broken, or is for another mode, is ignored, as viewers do."""
    transform = _srgb_transform(profile) if profile else None
    if transform is None or (transform.input_mode == "CMYK") != (image.mode == "CMYK"):
        return image.convert("RGB")
    if transform.input_mode == "L" and _has_colour(image):
        return image
    return transform.apply(image.convert(transform.input_mode))


def _has_colour(image: Image.Image) -> bool:
    channels = np.atleast_3d(np.asarray(image))
    return bool(np.ptp(channels, axis=-1).any())


@lru_cache(maxsize=8)
def _srgb_transform(profile: bytes) -> "ImageCmsTransform | None":
    from PIL import ImageCms

    try:
        mode = PROFILE_MODES[profile[16:20]]  # the header's colour space
        return ImageCms.buildTransform(
            io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB"
        )
    except (KeyError, ImageCms.PyCMSError):
        return None


# From 16 bits to 8

MAX_16_BIT = 2**16 - 1
SENSOR_MAXIMA = (2**8 - 1, 2**12 - 1, MAX_16_BIT)
# Shares of an image: its stray pixels, and a hot spot or a row of a camera's own data.
STRAY_SHARE = 0.001
SPOT_SHARE = 0.02
# Values that fill this much of a sensor's range keep it, and so look like their 8-bit copies.
LEAST_FILL = 1 / 4
# Room at each end of a narrower range, for later scenes that are a little hotter or colder.
MARGIN = 1 / 8
MOST_CLIPPED_SHARE = 0.99
FEWEST_GREY_LEVELS = 8
SAMPLED_SIDE = 512
# Pillow's raw mode of 16-bit colour, and its byte order: big, little or native.
RAW_16_BIT_COLOUR = re.compile(r"(RGB[AX]?;16)([BLN])")


class ValueSpan(NamedTuple):
    """The values that an image uses: without its stray pixels, and its body without spots too."""

    low: int
    body_low: int
    body_high: int
    high: int


def is_16_bit(image: Image.Image) -> bool:
    """Told from the header. Pillow shows that colour has 16 bits only until it has loaded it."""
    if _is_16_bit_grey(image):
        return True
    tiles = getattr(image, "tile", None) if image.format in ("PNG", "TIFF") else None
    return bool(tiles and RAW_16_BIT_COLOUR.search(str(tiles[0].args)))


def value_span(source: DirectSource) -> ValueSpan | None:
    """The span of a 16-bit image, or None for any other."""
    with opened(source) as image:
        # The low bytes of colour are read from the file, so a caller's PIL image has none.
        has_16_bits = _is_16_bit_grey(image) if image is source else is_16_bit(image)
        if not has_16_bits:
            return None
        sample = _subsample(_16_bit_values(source, image))
    # The ends of the range mark borders, dropped frames and saturation, and not the scene.
    scene = sample[(sample > 0) & (sample < MAX_16_BIT)]
    if not scene.size:
        return None
    quantiles = np.quantile(scene, [STRAY_SHARE, SPOT_SHARE, 1 - SPOT_SHARE, 1 - STRAY_SHARE])
    return ValueSpan(*map(int, quantiles))


def range_for(spans: Iterable[ValueSpan]) -> ValueRange | None:
    """One range for all the images that have these spans, or None if they show none."""
    lows, body_lows, body_highs, highs = np.reshape(list(spans), (-1, 4)).T
    if not len(lows) or lows.min() == highs.max():
        return None
    # A spot may go beyond the bodies by as much again. Past that it is just white, or black.
    reach = (body_highs.max() - body_lows.min()) or MAX_16_BIT
    low = int(max(lows.min(), body_lows.min() - reach))
    high = int(min(highs.max(), body_highs.max() + reach))
    sensor_maximum = next(maximum for maximum in SENSOR_MAXIMA if high <= maximum)
    if high - low >= LEAST_FILL * sensor_maximum:
        return 0, sensor_maximum
    margin = round(MARGIN * (high - low))
    return max(low - margin, 0), min(high + margin, MAX_16_BIT)


def require_contrast(model_range: ValueRange, task_range: ValueRange | None) -> None:
    """Refuse a task that would be flattened by a model which keeps a sensor's full range."""
    model_low, model_high = model_range
    if task_range is None or model_low != 0:
        return
    low, high = task_range
    if 256 * (high - low) / model_high < FEWEST_GREY_LEVELS:
        raise EverlearnError(
            f"These 16-bit images lie between {low} and {high}, and would lose their contrast "
            f"in this model's range of 0 to {model_high}. Teach them to a model of their own."
        )


def _to_8_bits(source: DirectSource, image: Image.Image, levels: ValueRange | None) -> Image.Image:
    """Spread a range over 8 bits. With none, grey takes its sensor's and colour its high bytes."""
    if image.mode == "F":
        grey = floats_to_uint8(np.asarray(image))
        return Image.fromarray(255 - grey if is_negative(image) else grey)
    high_bytes_suffice = levels in (None, (0, MAX_16_BIT)) and not _is_16_bit_grey(image)
    if high_bytes_suffice or not is_16_bit(image):
        return image
    values = _16_bit_values(source, image)
    low, high = levels or _sensor_range(values)
    _require_within_range(_subsample(values), low, high)
    table = (np.arange(MAX_16_BIT + 1) - low) * 256 // (high - low + 1)
    scaled = Image.fromarray(table.clip(0, 255).astype(np.uint8)[values])
    if image.mode == "RGBA":
        scaled.putalpha(image.getchannel("A"))
    return scaled


def _sensor_range(values: NDArray[Any]) -> ValueRange:
    """The range of the shallowest sensor that holds all but the stray pixels."""
    return 0, next(maximum for maximum in SENSOR_MAXIMA if (values > maximum).mean() <= STRAY_SHARE)


def _require_within_range(sample: NDArray[Any], low: int, high: int) -> None:
    if ((sample < low) | (sample > high)).mean() > MOST_CLIPPED_SHARE:
        raise ImageFault(
            f"its values, {sample.min()} to {sample.max()}, lie outside this model's range of "
            f"{low} to {high}, which a new model takes as --set images.range=LOW:HIGH"
        )


def _is_16_bit_grey(image: Image.Image) -> bool:
    return image.mode.startswith("I")


def _subsample(values: NDArray[Any]) -> NDArray[Any]:
    row_step, column_step = (max(1, side // SAMPLED_SIDE) for side in values.shape[:2])
    return values[::row_step, ::column_step]


def _16_bit_values(source: DirectSource, image: Image.Image) -> NDArray[Any]:
    """[height, width] for grey, or [height, width, 3] for colour."""
    if not _is_16_bit_grey(image):
        values = np.asarray(image)[..., :3].astype(np.uint16)
        values <<= 8
        values += _low_bytes(source)[..., :3]
        return values
    values = np.asarray(image)
    least, most = int(values.min()), int(values.max())
    if least < 0 or most > MAX_16_BIT:
        raise ImageFault(f"its values run from {least} to {most}")
    return MAX_16_BIT - values if is_negative(image) else values


def _low_bytes(source: DirectSource) -> NDArray[np.uint8]:
    """Pillow keeps each colour sample's high byte. Told the other byte order, it keeps the low."""
    other_order = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}

    def swapped(args: Any) -> Any:
        """A tile's arguments are its raw mode, alone or first in a tuple."""
        if isinstance(args, str):
            return RAW_16_BIT_COLOUR.sub(lambda match: match[1] + other_order[match[2]], args)
        return swapped(args[0]), *args[1:]

    image: Any
    with opened(source) as image:
        image.tile = [tile._replace(args=swapped(tile.args)) for tile in image.tile]
        return np.asarray(image)


# JPEGs that lack their end marker, as some cameras send them

JPEG_START = b"\xff\xd8"
JPEG_SCAN = b"\xff\xda"
JPEG_END = b"\xff\xd9"


def _with_end_marker(source: DirectSource) -> bytes | None:
    """A JPEG made whole, if it lacks only the two bytes of that marker.

    The decoder fills in a cut one as soon as it meets the marker. So the file is tried with two
    kinds of filler in its place: only a whole one has no use for them, and looks the same.
    """
    if not isinstance(source, Path | bytes):
        return None
    data = source if isinstance(source, bytes) else source.read_bytes()
    data = data.removesuffix(JPEG_END[:1])
    if not (data.startswith(JPEG_START) and _ends_in_last_scan(data)):
        return None
    try:
        is_whole = _pixel_checksum(data, filler=b"\x00") == _pixel_checksum(data, filler=b"\xb7")
    except UnreadableImage:
        return None
    return data + JPEG_END if is_whole else None


def _pixel_checksum(jpeg: bytes, filler: bytes) -> int:
    with opened(jpeg) as image:
        is_progressive = image.info.get("progressive")
    # A progressive one is decoded only at its marker, and its last scans hold fine detail.
    with opened(jpeg + 16 * filler + (JPEG_END if is_progressive else b"")) as image:
        image.draft(None, None if is_progressive else (1, 1))
        return zlib.crc32(image.tobytes())


def _ends_in_last_scan(jpeg: bytes) -> bool:
    """Whether its last scan reaches the last bit of the last of the 64 coefficients."""
    header = jpeg[jpeg.rfind(JPEG_SCAN) + 2 :][:16]
    length = int.from_bytes(header[:2], "big")
    if not 2 < length <= len(header):
        return False
    last_coefficient, bit_positions = header[length - 2 : length]
    return last_coefficient == 63 and bit_positions % 16 == 0
