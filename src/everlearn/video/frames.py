"""A frame as a source gives it, and its pixels as a still camera would have given them."""

import io
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from PIL import Image

from everlearn.images.reader import Reader
from everlearn.images.sources import Pixels
from everlearn.images.views import WHOLE_FRAME, Region, region_box
from everlearn.video.decoding import DecodedFrame, VideoFault, import_pyav

# A frame is scaled to this many times a view's size, which leaves the view's own filter some work.
HEADROOM = 1.5
# FFmpeg's flags for scaling. Without the last two, x86 and Arm give different pixels.
AREA, ACCURATE_ROUNDING, BIT_EXACT = 0x20, 0x40000, 0x80000

# FFmpeg's numbers for the two transfer functions of HDR.
PQ, HLG = 16, 18
WHITE_NITS = 203
# The share of white above which highlights are compressed.
KNEE = 0.8
DISPLAY_GAMMA = 2.4
LUMA_2020 = np.array([0.2627, 0.6780, 0.0593], np.float32)
BT2020_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32
)


@dataclass(frozen=True)
class Frame:
    """What a source gives: an image and its time, or the reason why there is no image."""

    time: float
    """Seconds from the start."""
    image: Any
    """A `DecodedFrame`, or an image in any form that `predict` takes. None with a `fault`."""
    fault: str | None = None
    live: bool = False
    """Whether it shows the present, and is not from a recording."""
    timed: bool = True
    """Whether `time` tells how long the scene has lasted. If not, only frames are counted."""
    duration: float = 0
    """The seconds until the next frame, which only a recording can tell."""


def frame_pixels(decoded: DecodedFrame, size: int, region: Region | None) -> Pixels:
    """RGB, upright, with square pixels, and no larger than a view of the region at `size` needs."""
    display = decoded.display
    width = decoded.av_frame.width * display.pixel_aspect
    height = decoded.av_frame.height
    shown_width, shown_height = (height, width) if display.transposed else (width, height)
    left, top, right, bottom = region or WHOLE_FRAME
    shorter_side = min(shown_width * (right - left), shown_height * (bottom - top))
    scale = min(1, HEADROOM * size / shorter_side)

    with decoded.converting:
        pixels = _to_rgb(decoded.av_frame, math.ceil(width * scale), math.ceil(height * scale))
    if display.transposed:
        pixels = pixels.swapaxes(0, 1)
    if display.flip_vertical:
        pixels = pixels[::-1]
    if display.flip_horizontal:
        pixels = pixels[:, ::-1]
    return np.ascontiguousarray(pixels)


def region_pixels(decoded: DecodedFrame, size: int, region: Region | None) -> Pixels:
    """Only the region of those, as a picture of its own."""
    pixels = frame_pixels(decoded, size, region)
    x, y, width, height = region_box(region, pixels.shape[1], pixels.shape[0])
    return pixels[y : y + height, x : x + width].copy()


def require_convertible(first: DecodedFrame) -> None:
    """Raise a `VideoFault` if a video's frames have no RGB form. It would be watched in vain."""
    frame_pixels(first, size=8, region=None)


def thumbnail(pixels: Pixels, reader: Reader, side: int) -> Pixels:
    """A tiny copy of what the model would see, by which scenes are compared."""
    [small] = replace(reader, size=side).plain_views([pixels])
    return small


def encode_jpeg(pixels: Pixels, quality: int = 95) -> bytes:
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG", quality=quality, subsampling=0)
    return file.getvalue()


def _to_rgb(av_frame: Any, width: int, height: int) -> Pixels:
    is_hdr = av_frame.color_trc in (PQ, HLG)
    try:
        pixels = av_frame.to_ndarray(
            width=width,
            height=height,
            format="rgb48le" if is_hdr else "rgb24",
            interpolation=AREA | ACCURATE_ROUNDING | BIT_EXACT,
            threads=1,  # starting more takes far longer than the work
        )
    except (import_pyav().FFmpegError, OSError):
        raise VideoFault("FFmpeg cannot convert its kind of colours to RGB") from None
    return _tone_mapped(pixels, av_frame.color_trc) if is_hdr else pixels


def _tone_mapped(rgb16: Any, transfer: int) -> Pixels:
    """HDR as ordinary pixels, by ITU-R BT.2100 and BT.2408. Unmapped, it looks pale and grey."""
    # The transfer function is worked out once for each 10-bit code, and then looked up.
    codes = rgb16 >> 6
    signal = np.linspace(0, 1, 2**10, dtype=np.float32)
    if transfer == PQ:
        root = signal ** (1 / 78.84375)
        table = 10_000 * ((root - 0.8359375).clip(0) / (18.8515625 - 18.6875 * root)) ** 6.277395
        nits = table[codes]
    else:
        bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        scene = np.where(signal <= 0.5, signal**2 / 3, bright)[codes]
        nits = 1000 * scene * (scene @ LUMA_2020)[..., None] ** 0.2
    light = (nits @ BT2020_TO_BT709.T / WHITE_NITS).clip(0)
    # Highlights are rolled off, and not clipped.
    light = np.minimum(light, KNEE) + (1 - KNEE) * np.tanh((light - KNEE).clip(0) / (1 - KNEE))
    return np.rint(255 * light ** (1 / DISPLAY_GAMMA)).astype(np.uint8)
