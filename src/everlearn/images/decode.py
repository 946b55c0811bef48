"""The one way to read an image."""

import io
import math
import re
import sys
import zlib
from collections.abc import Iterable
from functools import cache, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

from everlearn.errors import EverlearnError
from everlearn.images.formats import UnreadableImage, copy_of, is_negative, opened
from everlearn.images.sources import DirectSource, ImageSource, Pixels, as_bytes
from everlearn.images.views import Filter, Region, View, Views, region_box

if TYPE_CHECKING:
    from PIL.ImageCms import ImageCmsTransform

BACKGROUND = "white"
PROFILE_MODES = {b"RGB ": "RGB", b"GRAY": "L", b"CMYK": "CMYK"}


def plain(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Opaque, so that it can be resized: RGB, grey, or CMYK if it has a profile."""
    if image.has_transparency_data:
        image = image if image.mode == "RGBA" else image.convert("RGBA")
        # No picture is invisible, so then that channel is a camera's padding.
        if image.getbbox() is None:
            return image.convert("RGB")
        backed = Image.new("RGB", image.size, BACKGROUND)
        backed.paste(image, mask=image)
        return backed
    stays = image.mode in ("RGB", "L") or (image.mode == "CMYK" and profile)
    return image if stays else image.convert("RGB")


def in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """A profile that is broken, or is for other kinds of pixel, is ignored, as viewers do."""
    transform = _transform(profile) if profile else None
    if transform is None or (transform.input_mode == "CMYK") != (image.mode == "CMYK"):
        return image.convert("RGB")
    if transform.input_mode == "L" and np.ptp(np.atleast_3d(np.asarray(image)), axis=-1).any():
        return image
    return transform.apply(image.convert(transform.input_mode))


@lru_cache(maxsize=8)
def _transform(profile: bytes) -> "ImageCmsTransform | None":
    from PIL import ImageCms

    try:
        mode = PROFILE_MODES[profile[16:20]]
        return ImageCms.buildTransform(
            io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB"
        )
    except (KeyError, ImageCms.PyCMSError):
        return None


ValueRange = tuple[int, int]
"""The values that become black and white."""

TOP = 2**16 - 1
SENSOR_TOPS = (2**8 - 1, 2**12 - 1, TOP)
# Shares of an image: stray pixels, and a hot spot or a row of a camera's own data.
STRAY_PIXELS, SPOT = 0.001, 0.02
# Values that fill this much of a sensor's range keep it, and so look like their 8-bit copies.
LEAST_FILL = 1 / 4
# Room at each end of a narrower range, for later scenes that are a little hotter or colder.
MARGIN = 1 / 8
MOST_CLIPPED, FEWEST_LEVELS = 0.99, 8
SAMPLED_SIDE = 512
DEEP_COLOUR = re.compile(r"(RGB[AX]?;16)([BLN])")


class Span(NamedTuple):
    """The values that an image uses: without its stray pixels, and its body without spots too."""

    low: int
    body_low: int
    body_high: int
    high: int


def in_8_bits(source: DirectSource, image: Image.Image, levels: ValueRange | None) -> Image.Image:
    """With no range, grey is judged by its own brightest pixels, and colour keeps its top bits."""
    if image.mode == "F":
        grey = as_bytes(np.asarray(image))
        return Image.fromarray(255 - grey if is_negative(image) else grey)
    if not image.mode.startswith("I") and (levels in (None, (0, TOP)) or not is_deep(image)):
        return image
    sample = _sample(values := _values(source, image))
    holding = (top for top in SENSOR_TOPS if (values > top).mean() <= STRAY_PIXELS)
    low, high = levels or (0, next(holding))
    if ((sample < low) | (sample > high)).mean() > MOST_CLIPPED:
        raise ValueError(
            f"its values, {sample.min()} to {sample.max()}, lie outside this model's range of "
            f"{low} to {high}, which a new model takes as --set images.range=LOW:HIGH"
        )
    table = ((np.arange(TOP + 1) - low) * 256 // (high - low + 1)).clip(0, 255).astype(np.uint8)
    scaled = Image.fromarray(table[values])
    if image.mode == "RGBA":
        scaled.putalpha(image.getchannel("A"))
    return scaled


def is_deep(image: Image.Image) -> bool:
    """From its header alone. Pillow shows that colour is deep only until it has loaded it."""
    tiles = getattr(image, "tile", None) if image.format in ("PNG", "TIFF") else None
    return image.mode.startswith("I") or bool(tiles and DEEP_COLOUR.search(str(tiles[0].args)))


def span_of(source: DirectSource) -> Span | None:
    """None unless it is deep."""
    with opened(source) as image:
        if not (is_deep(image) and (image is not source or image.mode.startswith("I"))):
            return None
        sample = _sample(_values(source, image))
    # The ends of the range mark borders, dropped frames and saturation, and not the scene.
    if not (scene := sample[(sample > 0) & (sample < TOP)]).size:
        return None
    return Span(*map(int, np.quantile(scene, [STRAY_PIXELS, SPOT, 1 - SPOT, 1 - STRAY_PIXELS])))


def range_for(spans: Iterable[Span]) -> ValueRange | None:
    """One for all the images that have these spans, or None if they show none."""
    lows, body_lows, body_highs, highs = np.reshape(list(spans), (-1, 4)).T
    if not len(lows) or lows.min() == highs.max():
        return None
    # A spot may go beyond the bodies by as much again. Past that it is just white, or black.
    reach = (body_highs.max() - body_lows.min()) or TOP
    low = int(max(lows.min(), body_lows.min() - reach))
    high = int(min(highs.max(), body_highs.max() + reach))
    if high - low >= LEAST_FILL * (top := next(top for top in SENSOR_TOPS if high <= top)):
        return 0, top
    margin = round(MARGIN * (high - low))
    return max(low - margin, 0), min(high + margin, TOP)


def require_contrast(levels: ValueRange, own: ValueRange | None) -> None:
    """Refuse a task that a sensor's full range would flatten. `own` is the range that suits it."""
    if own and levels[0] == 0 and 256 * (own[1] - own[0]) < FEWEST_LEVELS * levels[1]:
        raise EverlearnError(
            f"These 16-bit images lie between {own[0]} and {own[1]}, and would lose their contrast "
            f"in this model's range of 0 to {levels[1]}. Teach them to a model of their own."
        )


def _sample(values: NDArray[Any]) -> NDArray[Any]:
    rows, columns = (max(1, side // SAMPLED_SIDE) for side in values.shape[:2])
    return values[::rows, ::columns]


def _values(source: DirectSource, image: Image.Image) -> NDArray[Any]:
    """[height, width] or [height, width, 3]"""
    if not image.mode.startswith("I"):
        values = np.asarray(image)[..., :3].astype(np.uint16)
        values <<= 8
        return np.add(values, _low_bytes(source)[..., :3], out=values)
    values = np.asarray(image)
    least, most = int(values.min()), int(values.max())
    if least < 0 or most > TOP:
        raise ValueError(f"its values run from {least} to {most}")
    return TOP - values if is_negative(image) else values


def _low_bytes(source: DirectSource) -> NDArray[np.uint8]:
    """Pillow keeps each colour sample's high byte. Told the other byte order, it keeps these."""
    other = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}

    def swapped(raw_mode: str) -> str:
        return DEEP_COLOUR.sub(lambda found: found[1] + other[found[2]], raw_mode)

    image: Any
    with opened(source) as image:
        image.tile = [
            tile._replace(
                args=swapped(tile.args)
                if isinstance(tile.args, str)
                else (swapped(tile.args[0]), *tile.args[1:])
            )
            for tile in image.tile
        ]
        return np.asarray(image)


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
