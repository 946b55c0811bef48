"""Turning a frame into the picture that a still camera would have given."""

import io
import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from everlearn.images.reader import Reader
from everlearn.images.sources import Pixels
from everlearn.images.views import WHOLE_FRAME, Region
from everlearn.video.decoding import DecodedFrame, VideoFault, pyav

SIDE = 32
HEADROOM = 1.5
# FFmpeg's numbers for the two kinds of HDR.
PQ, HLG = 16, 18
# FFmpeg's flags for scaling. Without the last two, x86 and Arm give different pixels.
AREA, ACCURATE_ROUNDING, BIT_EXACT = 0x20, 0x40000, 0x80000
WHITE_NITS, KNEE, DISPLAY_GAMMA = 203, 0.8, 2.4
LUMA_2020 = np.array([0.2627, 0.6780, 0.0593], np.float32)
FROM_2020 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32
)


class Frame(NamedTuple):
    time: float
    """Seconds from the start."""
    frame: Any
    """A `DecodedFrame`, or an image as a program gave it. None if there is a `fault`."""
    fault: str | None = None
    live: bool = False
    timed: bool = True
    """Whether `time` tells how long the scene has lasted."""
    lasts: float = 0
    """How long the frame stays, which only a recording can tell."""


def picture(frame: DecodedFrame, size: int, region: Region | None) -> Pixels:
    """Upright, with square pixels, and no larger than the region needs for a view of that size."""
    decoded, display = frame.decoded, frame.display
    width, height = decoded.width * display.pixel_aspect, decoded.height
    across, down = (height, width) if display.transposed else (width, height)
    left, top, right, bottom = region or WHOLE_FRAME
    scale = min(1, HEADROOM * size / min(across * (right - left), down * (bottom - top)))
    pixels = _in_rgb(decoded, math.ceil(width * scale), math.ceil(height * scale))
    if display.transposed:
        pixels = pixels.swapaxes(0, 1)
    flipped = [axis for axis, flip in enumerate([display.flip_down, display.flip_across]) if flip]
    return np.ascontiguousarray(np.flip(pixels, tuple(flipped)))


def require_picture(first: DecodedFrame) -> None:
    """A source whose frames cannot be converted would otherwise be watched in vain."""
    picture(first, 8, None)


def thumbnail(pixels: Pixels, reader: Reader) -> Pixels:
    """Of what the model would see."""
    [small] = replace(reader, size=SIDE).plain_views([pixels])
    return small


def jpeg_of(pixels: Pixels) -> bytes:
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=95, subsampling=0)
    return file.getvalue()


def _in_rgb(decoded: Any, width: int, height: int) -> Pixels:
    hdr = decoded.color_trc in (PQ, HLG)
    try:
        pixels = decoded.to_ndarray(
            width=width,
            height=height,
            format="rgb48le" if hdr else "rgb24",
            interpolation=AREA | ACCURATE_ROUNDING | BIT_EXACT,
        )
    except (pyav().FFmpegError, OSError):
        raise VideoFault("FFmpeg cannot convert its kind of colours to RGB") from None
    return _tone_mapped(pixels, decoded.color_trc) if hdr else pixels


def _tone_mapped(deep: Any, transfer: int) -> Pixels:
    """By ITU-R BT.2100 and BT.2408. Left as they are, a phone's HDR frames are pale and grey."""
    signal = np.linspace(0, 1, 2**10, dtype=np.float32)
    if transfer == PQ:
        root = signal ** (1 / 78.84375)
        nits = 10_000 * ((root - 0.8359375).clip(0) / (18.8515625 - 18.6875 * root)) ** 6.277395
        light = nits[deep >> 6]
    else:
        bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        scene = np.where(signal <= 0.5, signal**2 / 3, bright)[deep >> 6]
        light = 1000 * scene * (scene @ LUMA_2020)[..., None] ** 0.2
    light = (light @ FROM_2020.T / WHITE_NITS).clip(0)
    # Highlights are rolled off, and not clipped.
    light = np.minimum(light, KNEE) + (1 - KNEE) * np.tanh((light - KNEE).clip(0) / (1 - KNEE))
    return np.rint(255 * light ** (1 / DISPLAY_GAMMA)).astype(np.uint8)
