"""The one way to read an image."""

import math
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from everlearn.errors import EverlearnError, SettingError, cause_of, require
from everlearn.images.views import View, Views

Pixels = NDArray[np.uint8]
"""[height, width, 3], RGB."""
ImageLike = str | os.PathLike[str] | Image.Image | Pixels
Source = Path | Image.Image | Pixels

# Named, because Pillow also knows formats that it reads by running other programs.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM")
# JPEGs are reduced while decoding, but to no less than this many times the final size,
# which keeps the result close to that of a full decode.
HEADROOM = 1.5
QUARTER_TURNS = (5, 6, 7, 8)
_CALLERS_IMAGE = threading.Lock()


class UnreadableImage(EverlearnError):
    def __init__(self, source: Source, reason: str) -> None:
        self.path, self.reason = path_of(source), reason
        super().__init__(f"Cannot read {self.path or 'an image'}: {reason}. Replace or remove it.")


def as_source(image: object) -> Source:
    if isinstance(image, str | os.PathLike):
        return Path(image)
    if isinstance(image, Image.Image):
        return image
    if isinstance(image, np.ndarray):
        require(
            image.dtype == np.uint8 and image.shape[2:] == (3,) and image.size > 0,
            f"An image array must be uint8 RGB of shape (height, width, 3), "
            f"not {image.dtype} of shape {image.shape}.",
        )
        return image
    raise SettingError(
        f"An image must be a path, a PIL image or an RGB array, not {type(image).__name__}."
    )


def path_of(source: Source) -> str | None:
    return str(source) if isinstance(source, Path) else None


def decode(source: Source, view: View, size: int) -> Pixels:
    """The view of an upright image, as `size` by `size` pixels."""
    with _opened(source) as image:
        if isinstance(source, Image.Image):
            with _CALLERS_IMAGE:  # which two threads may be asked to load, and must not change
                image = image.copy()
        if image.format == "TIFF":
            image.load()  # which turns it upright, and removes the tag that says how
        stored = image.size
        turned = image.getexif().get(ExifTags.Base.Orientation) in QUARTER_TURNS
        crop = view(*(stored[::-1] if turned else stored))
        left, top, right, bottom = crop.box
        if isinstance(source, Path):
            _reduce(image, size, min(right - left, bottom - top))
        scale = [now / before for now, before in zip(image.size, stored, strict=True)]
        x, y = scale[::-1] if turned else scale
        ImageOps.exif_transpose(image, in_place=True)
        box = (left * x, top * y, min(right * x, image.width), min(bottom * y, image.height))
        square = _rgb(image).resize((size, size), Image.Resampling.BICUBIC, box)
        return np.asarray(ImageOps.mirror(square) if crop.mirrored else square)


def decoding_bytes(source: Source, views: Views, size: int, *, training: bool) -> int:
    """An upper estimate of the memory that `decode` takes, from the image's header alone."""
    with _opened(source) as image:
        # A progressive JPEG holds all its coefficients, however far it is reduced.
        whole = image.width * image.height
        coefficients = 2 * len(image.getbands()) * whole if image.info.get("progressive") else 0
        if isinstance(source, Path):
            _reduce(image, size, views.least_side(*image.size, training=training))
        copies = 5 if image.format == "WEBP" else 3
        return coefficients + copies * 4 * image.width * image.height


def lasting_bytes(source: Source) -> int:
    """What stays taken after `decode`: a PIL image that was only opened keeps its pixels."""
    if isinstance(source, Image.Image) and getattr(source, "fp", None):
        return 4 * source.width * source.height
    return 0


def _reduce(image: Image.Image, size: int, crop_side: float) -> None:
    scale = HEADROOM * size / crop_side
    image.draft(None, (math.ceil(image.width * scale), math.ceil(image.height * scale)))


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        raise ValueError("it has more than 8 bits a channel")  # Pillow would clip it to white
    if image.has_transparency_data:
        image = image if image.mode == "RGBA" else image.convert("RGBA")
        white = Image.new("RGB", image.size, "white")
        white.paste(image, mask=image)
        return white
    return image if image.mode == "RGB" else image.convert("RGB")


@contextmanager
def _opened(source: Source) -> Iterator[Image.Image]:
    try:
        if isinstance(source, Path):
            with Image.open(source, formats=FORMATS) as image:
                yield image
        elif isinstance(source, Image.Image):
            yield source
        else:
            yield Image.fromarray(source)
    except UnidentifiedImageError as error:
        raise UnreadableImage(source, "not an image in a known format") from error
    except Exception as error:  # Pillow's decoders fail in many ways on a damaged file
        raise UnreadableImage(source, cause_of(error)) from error
