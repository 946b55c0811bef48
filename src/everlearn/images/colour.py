"""From any kind of pixel to 8-bit sRGB."""

import io
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from everlearn.images.sources import as_bytes

if TYPE_CHECKING:
    from PIL.ImageCms import ImageCmsTransform

BACKGROUND = "white"
SENSOR_BITS = (8, 12, 16)
HOT_PIXELS = 0.001
PROFILE_MODES = {b"RGB ": "RGB", b"GRAY": "L", b"CMYK": "CMYK"}


def plain(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Opaque and of 8 bits, so that it can be resized: RGB, grey, or CMYK if it has a profile."""
    if image.mode.startswith(("I", "F")):
        return Image.fromarray(_grey_levels(np.asarray(image)))
    if image.has_transparency_data:
        image = image if image.mode == "RGBA" else image.convert("RGBA")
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


def _grey_levels(values: np.ndarray) -> np.ndarray:
    """Files rarely say how many of their 16 bits a sensor filled, so the brightest pixels do."""
    if values.dtype.kind == "f":
        return as_bytes(values)
    least, most = int(values.min()), int(values.max())
    if least < 0 or most >= 2**16:
        raise ValueError(f"its values run from {least} to {most}")
    bits = next(bits for bits in SENSOR_BITS if (values > 2**bits - 1).mean() <= HOT_PIXELS)
    levels = values >> bits - 8
    return levels.clip(max=255, out=levels).astype(np.uint8)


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
