"""Opening what is not a file: a stream's address, a local camera, or standard input."""

import os
import re
import sys
import time
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from everlearn.errors import require
from everlearn.images.formats import looks_like_image
from everlearn.names import ADDRESS, without_secrets
from everlearn.video.certificates import Trust
from everlearn.video.decoding import DecodedFrame, VideoFault, live_frames, opened, recorded_frames

SCHEMES = ("rtsp", "rtsps", "http", "https", "rtmp", "rtmps", "udp", "rtp", "tcp")
PROTOCOLS = ",".join([*SCHEMES, "tls", "httpproxy", "crypto"])
DEVICE = re.compile(r"\d{1,2}|/dev/.+|video=.+")
OPEN_SECONDS, SILENT_SECONDS, POLL_SECONDS = 10, 5, 0.5
LONGEST_RECORDING_SECONDS, LARGEST_RECORDING_BYTES = 7 * 24 * 3600, 2 * 10**9
# Times the true speed. HLS comes in segments, and a pipe may hold a whole file.
HLS_SPEED, PIPE_SPEED = 1.1, 3
LIVE_OPTIONS = {
    "analyzeduration": "500000",  # FFmpeg would otherwise study a stream for five seconds
    "rtsp_flags": "prefer_tcp",  # UDP loses parts of frames, but some servers offer nothing else
    "live_start_index": "-1",  # the newest segment of HLS
}
NO_FRAMES = "the camera sends no frames"
RIBBON_ADVICE = (
    "A ribbon camera must be piped in. On a Raspberry Pi: rpicam-vid -t 0 -n --codec mjpeg -o - | "
    "everlearn watch MODEL -  On a Jetson: gst-launch-1.0 -q nvarguscamerasrc ! nvjpegenc ! "
    "fdsink fd=3 3>&1 1>&2 | everlearn watch MODEL -"
)


def first_frame_seconds() -> float:
    """Opening and studying a stream may each take their time, and then a keyframe must come."""
    return 2 * OPEN_SECONDS + SILENT_SECONDS


@dataclass(frozen=True)
class Camera:
    name: str
    """Safe to show."""
    open: Callable[[], AbstractContextManager[Any]]
    reconnects: bool = True
    polled: bool = False
    """Whether it may give one picture for each request."""
    advice: str = (
        "Check the camera and its address. In a password, write #, / and ? as %23, %2F and %3F."
    )

    def frames(self) -> Generator[tuple[DecodedFrame, bool], None, None]:
        """Until it ends or fails: each frame, and whether it is live or of a recording."""
        while True:
            count, due = 0, time.monotonic() + POLL_SECONDS
            try:
                with self.open() as container:
                    if _is_recording(container):
                        yield from ((frame, False) for frame in recorded_frames(container))
                        return
                    with closing(self._live_frames(container)) as frames:
                        for frame in frames:
                            count += 1
                            yield frame, True
            except VideoFault:  # which is how a picture of no stated size may end
                if not (self.polled and count == 1):
                    raise
            if not (self.polled and count == 1):
                return
            time.sleep(max(0, due - time.monotonic()))

    def _live_frames(self, container: Any) -> Generator[DecodedFrame, None, None]:
        """It keeps its own deadline, since FFmpeg's never comes while the sound goes on.

        FFmpeg also hands over the last frame that it held back when it gives up, seconds late.
        """
        speed, deadline = self._top_speed(container), time.monotonic() + first_frame_seconds()
        played, due = 0.0, 0.0
        with closing(live_frames(container)) as frames:
            for frame in frames:
                if self.reconnects and time.monotonic() > deadline:
                    raise VideoFault(NO_FRAMES)
                if frame and speed:
                    time.sleep(max(0, due - time.monotonic()))
                    due = max(due, time.monotonic() - frame.lasts) + frame.lasts / speed
                    frame, played = replace(frame, time=played), played + frame.lasts
                if frame:
                    yield frame
                    deadline = time.monotonic() + SILENT_SECONDS

    def _top_speed(self, container: Any) -> float | None:
        """For a source that may give many seconds at once, of which only the end would be seen."""
        if container.format.name == "hls":
            return HLS_SPEED
        return PIPE_SPEED if not self.reconnects and not _is_jpeg(container) else None


def camera_at(name: str, trust: Path | None) -> Camera | None:
    """None if the name is that of a file."""
    if name == "-":
        piped = partial(opened, "pipe:0", options=LIVE_OPTIONS)
        return Camera("standard input", piped, reconnects=False, advice="Check what is piped in.")
    if os.path.isfile(name):  # noqa: PTH113 (pathlib fails on a long name)
        return None
    if ADDRESS.match(name):
        return _stream(name, Trust(trust))
    return _local(name) if DEVICE.fullmatch(name) else None


def _stream(url: str, trust: Trust) -> Camera:
    scheme, _, rest = url.partition("://")
    scheme = scheme.lower()
    require(
        scheme in SCHEMES,
        f"Cannot watch {without_secrets(url)}. Start an address with one of "
        f"{', '.join(SCHEMES)}, and then ://.",
    )
    require(
        not (scheme == "https" and "@" in rest and ".m3u8" in rest),
        "FFmpeg cannot verify who gets the password with each segment of HLS. Use the camera's "
        "rtsps or Motion JPEG address.",
    )
    url, polled = f"{scheme}://{rest}", scheme.startswith("http")
    if polled and looks_like_image(url):
        # By its ending FFmpeg would take it for a file of a known size. This is never sent.
        url += "#"
    verifying = cache(partial(trust.options, url, OPEN_SECONDS))

    def connect() -> AbstractContextManager[Any]:
        options = LIVE_OPTIONS | verifying() | {"protocol_whitelist": PROTOCOLS}
        return opened(url, timeout=(OPEN_SECONDS, SILENT_SECONDS), options=options)

    return Camera(without_secrets(url), connect, polled=polled)


def _local(name: str) -> Camera:
    if sys.platform == "darwin":
        device = partial(opened, name, format="avfoundation", options={"framerate": "30"})
        return Camera(f"camera {name}", device)
    if sys.platform == "win32":
        return Camera(f"camera {name}", partial(opened, name, format="dshow"))
    node = f"/dev/video{name}" if name.isdecimal() else name
    # A ribbon camera's node gives the sensor's raw values, for which FFmpeg has no format.
    advice = f"Check that it is a USB camera, and not in use. {RIBBON_ADVICE}"
    return Camera(node, partial(opened, node, format="v4l2"), advice=advice)


def _is_jpeg(container: Any) -> bool:
    """A picture, or a row of them, whose length and times FFmpeg makes up."""
    return container.format.name.endswith(("_pipe", "image2", "mjpeg", "mpjpeg"))


def _is_recording(container: Any) -> bool:
    """It is one if it states its size or its length. Some live ones state a vast one."""
    if _is_jpeg(container):
        return False
    if container.format.name != "hls" and 0 < (container.size or 0) < LARGEST_RECORDING_BYTES:
        return True
    # A live MP4 has no index, and states the length of the fragments so far.
    if container.format.name.startswith("mov") and not container.streams.best("video").frames:
        return False
    return 0 < (container.duration or 0) / 1e6 < LONGEST_RECORDING_SECONDS
