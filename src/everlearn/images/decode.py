"""The one way to read an image."""

import math
import threading
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from everlearn.images.colour import in_srgb, plain
from everlearn.images.opening import opened
from everlearn.images.sources import Pixels, Source
from everlearn.images.views import View, Views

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
_CALLERS_IMAGE = threading.Lock()


def decode(source: Source, view: View, size: int) -> Pixels:
    """The view of an upright image, as `size` by `size` pixels."""
    with opened(source) as image:
        if isinstance(source, Image.Image):
            with _CALLERS_IMAGE:  # which two threads may be asked to load, and must not change
                image = image.copy()
        if image.format == "TIFF":
            image.load()  # which turns it upright, and removes the tag that says how
        stored, orientation = image.size, _orientation(image)
        turned = orientation in QUARTER_TURNS
        crop = view(*(stored[::-1] if turned else stored))
        left, top, right, bottom = crop.box
        _reduce(image, size, min(right - left, bottom - top))
        scale = [now / before for now, before in zip(image.size, stored, strict=True)]
        x, y = scale[::-1] if turned else scale
        profile = image.info.get("icc_profile")
        image = plain(image, profile)
        if orientation in UPRIGHT:
            image = image.transpose(UPRIGHT[orientation])
        box = (left * x, top * y, min(right * x, image.width), min(bottom * y, image.height))
        square = in_srgb(image.resize((size, size), Image.Resampling.BICUBIC, box), profile)
        return np.asarray(square.transpose(UPRIGHT[2]) if crop.mirrored else square)


def decoding_bytes(source: Source, views: Views, size: int, *, training: bool) -> int:
    """An upper estimate of the memory that `decode` takes, from the image's header alone."""
    with opened(source) as image:
        # A progressive JPEG holds all its coefficients, however far it is reduced.
        whole = image.width * image.height
        coefficients = 2 * len(image.getbands()) * whole if image.info.get("progressive") else 0
        if isinstance(source, Path | bytes):
            _reduce(image, size, views.least_side(*image.size, training=training))
        # As stored, plain and upright.
        copies = 3 + DECODERS_COPIES.get(image.format or "", 0)
        if image.mode == "RGB" and not image.has_transparency_data:
            copies -= 1
        return coefficients + 4 * (copies * image.width * image.height + size * max(image.size))


def lasting_bytes(source: Source) -> int:
    """What stays taken after `decode`: a PIL image that was only opened keeps its pixels."""
    if isinstance(source, Image.Image) and getattr(source, "fp", None):
        return 4 * source.width * source.height
    return 0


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
