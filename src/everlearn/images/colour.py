"""From any kind of 8-bit pixel to sRGB."""

import io
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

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
