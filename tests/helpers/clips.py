"""Writing video clips, and reading back the frames that are picked from them."""

import io
import subprocess
from fractions import Fraction

import av
import numpy as np
from PIL import Image

from everlearn.images.reader import Reader
from everlearn.images.views import Views
from everlearn.video.clips import varied_frames
from helpers.pictures import picture, seen, shots

STILL = picture(96, 64)
RED, GREEN, BLUE = (shots(name)[0] for name in ("red", "green", "blue"))
VISIT = [RED] * 15 + [GREEN] * 15 + [RED] * 15


def labels(events):
    return [event.label for event in events]


def ffmpeg(*words, given=b""):
    subprocess.run(["ffmpeg", "-v", "error", "-y", *map(str, words)], input=given, check=True)


def film(path, frames, times=None):
    """H.264 without loss, at ten frames a second unless each has its time."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(f"file:{path}", "w") as container:
        stream = container.add_stream("libx264", 10, options={"qp": "0", "preset": "ultrafast"})
        coder = stream.codec_context
        coder.height, coder.width = frames[0].shape[:2]
        coder.pix_fmt, coder.time_base = "yuv444p", Fraction(1, 1000)
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels)
            frame.pts = round(1000 * (times[number] if times else number / 10))
            frame.time_base = Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def picked(path, region=None):
    frames = varied_frames(path, Reader(Views(), 56, 1, region=region))
    return [np.asarray(Image.open(io.BytesIO(each))) for each in frames]


def greys(levels):
    return [np.full((32, 32, 3), level, np.uint8) for level in levels]


def levels_in(path):
    return [round(frame.mean()) for frame in picked(path)]


def from_still(path, *options, still=STILL):
    still.save(png := path.with_name("still.png"))
    ffmpeg("-i", png, *options, "-c:v", "libx264", "-qp", 0, path)
    return path


def error_of(path, still=STILL):
    return abs(seen(picked(path)[0]) - seen(still)).mean()
