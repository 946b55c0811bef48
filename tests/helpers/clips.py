"""Writing video clips."""

import subprocess
from fractions import Fraction

import av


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
