"""Decoding video into upright pictures, as a still camera would have given them."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from time import monotonic
from typing import Any

import numpy as np

from everlearn.errors import cause_of, needing
from everlearn.images.sources import Pixels
from everlearn.images.views import WHOLE, Region

# Named, because FFmpeg also reads playlists, which could lead it to any other file or address.
CLIP_FORMATS = "mov,matroska,avi,mpeg,mpegts,asf,h264,hevc,mjpeg"
SECONDS_APART = 0.1
HEADROOM = 1.5
MOST_MISSING_SECONDS = 1
USUAL_RATE = 25
# FFmpeg's numbers for the two kinds of HDR.
PQ, HLG = 16, 18
WHITE_NITS, KNEE, DISPLAY_GAMMA = 203, 0.8, 2.4
LUMA_2020 = np.array([0.2627, 0.6780, 0.0593], np.float32)
FROM_2020 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32
)


class VideoFault(Exception):
    """Its text is the reason alone, since FFmpeg's own messages quote a URL with its password."""


def pyav() -> Any:
    with needing("video", "Video"):
        import av
    return av


@contextmanager
def opened(
    address: str, timeout: tuple[float, float] | None = None, **options: Any
) -> Iterator[Any]:
    """A container with video in it. Any failure inside becomes `VideoFault`."""
    av, start, container = pyav(), monotonic(), None
    try:
        with av.open(address, timeout=timeout, metadata_errors="replace", **options) as container:
            if not container.streams.video:
                raise VideoFault("it holds no video")
            yield container
            return
    except (av.FFmpegError, OSError) as error:
        reason = cause_of(error) if error.strerror else type(error).__name__
        # FFmpeg calls a timeout "immediate exit requested", or "invalid data" while opening.
        late = container is None and timeout and monotonic() - start >= timeout[0]
        if late or isinstance(error, av.ExitError):
            reason = "it does not answer"
    raise VideoFault(reason[0].lower() + reason[1:])  # out here, so that nothing is chained to it


def clip_frames(path: Path) -> Iterator[tuple[float, Any]]:
    """Each frame of a file, with its seconds from the start."""
    if not path.is_file():  # a pipe would be waited on for ever
        raise VideoFault("it is not a plain file")
    with opened(f"file:{path}", options={"format_whitelist": CLIP_FORMATS}) as container:
        yield from timed_frames(container)


def timed_frames(container: Any) -> Iterator[tuple[float, Any]]:
    """Of a recording, which must be whole."""
    stream, start, time, lasts = container.streams.best("video"), None, -1.0, 0.0
    stream.thread_type, rate = "AUTO", float(stream.guessed_rate or USUAL_RATE)
    for number, frame in enumerate(container.decode(stream)):
        stamp = number / rate if frame.time is None else frame.time
        start = stamp if start is None else start
        if stamp - start < time - MOST_MISSING_SECONDS:  # where two recordings were joined
            start = stamp - time - 1 / rate
        time, lasts = stamp - start, float((frame.duration or 0) * (frame.time_base or 0))
        yield time, frame
    if time < 0:
        raise VideoFault("it has no frames")
    length = _stated_seconds(container, stream, start or 0)
    if length - time - lasts > MOST_MISSING_SECONDS:
        raise VideoFault(f"it is cut short after {time:.0f} of its {length:.0f} seconds")


def _stated_seconds(container: Any, stream: Any, start: float) -> float:
    if stream.duration:
        return float(stream.duration * stream.time_base)
    # Sound may outlast the picture, so the container's length counts only where there is none.
    if len(container.streams) == 1:
        return float(container.duration or 0) / 1e6 - start
    end = re.fullmatch(r"(\d+):(\d+):(\d+\.\d+)", stream.metadata.get("DURATION", ""))  # Matroska's
    return 3600 * int(end[1]) + 60 * int(end[2]) + float(end[3]) - start if end else 0


def spaced(frames: Iterator[tuple[float, Any]]) -> Iterator[tuple[float, Any]]:
    """Those of a recording that are worth looking at, since neighbours hardly differ."""
    due = 0.0
    for time, frame in frames:
        if time >= due:
            due = time + SECONDS_APART - 1e-3
            yield time, frame


def picture(frame: Any, size: int, region: Region | None) -> Pixels:
    """Upright, and no larger than the region needs for a view of that size."""
    turns, (left, top, right, bottom) = round(frame.rotation / 90) % 4, region or WHOLE
    across, down = (frame.height, frame.width) if turns % 2 else (frame.width, frame.height)
    scale = min(1, HEADROOM * size / min(across * (right - left), down * (bottom - top)))
    hdr = frame.color_trc in (PQ, HLG)
    pixels = frame.to_ndarray(
        width=math.ceil(frame.width * scale),
        height=math.ceil(frame.height * scale),
        format="rgb48le" if hdr else "rgb24",
        interpolation="AREA",
    )
    return np.ascontiguousarray(
        np.rot90(_tone_mapped(pixels, frame.color_trc) if hdr else pixels, turns)
    )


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
