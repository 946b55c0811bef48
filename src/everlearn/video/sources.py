"""The frames to look at, from a clip, a live camera or a program's own iterable."""

import os
import re
import sys
import time
from collections.abc import Generator, Iterable
from contextlib import AbstractContextManager
from functools import cache, partial
from pathlib import Path
from typing import Any

from everlearn.errors import EverlearnError, require
from everlearn.images.files import existing_path
from everlearn.images.formats import looks_like_image
from everlearn.images.sources import ImageLike, as_source, is_one_image
from everlearn.names import ADDRESS, without_secrets
from everlearn.video import cameras
from everlearn.video.cameras import Camera, camera_frames
from everlearn.video.certificates import Trust
from everlearn.video.decoding import (
    VideoFault,
    clip_frames,
    opened,
    pyav,
)
from everlearn.video.frames import Frame, require_picture

Watchable = str | int | os.PathLike[str] | Iterable[ImageLike]

SCHEMES = ("rtsp", "rtsps", "http", "https", "rtmp", "rtmps", "udp", "rtp", "tcp")
PROTOCOLS = ",".join([*SCHEMES, "tls", "httpproxy", "crypto"])
DEVICE = re.compile(r"\d{1,2}|/dev/.+|video=.+")
LIVE_OPTIONS = {
    "analyzeduration": "500000",  # FFmpeg would otherwise study a stream for five seconds
    "rtsp_flags": "prefer_tcp",  # UDP loses parts of frames, but some servers offer nothing else
    "live_start_index": "-1",  # the newest segment of HLS
}
RIBBON_ADVICE = (
    "A ribbon camera must be piped in. On a Raspberry Pi: rpicam-vid -t 0 -n --codec mjpeg -o - | "
    "everlearn watch MODEL -  On a Jetson: gst-launch-1.0 -q nvarguscamerasrc ! nvjpegenc ! "
    "fdsink fd=3 3>&1 1>&2 | everlearn watch MODEL -"
)


def open_source(source: Any, trust: Path | None = None) -> Generator[Frame, None, None]:
    if not isinstance(source, str | int | os.PathLike):
        require(not is_one_image(source), "Give a clip, a URL, a camera, or an iterable of frames.")
        return _given(source)
    name = os.fspath(source) if isinstance(source, os.PathLike) else str(source)
    pyav()
    if camera := camera_at(name, trust):
        return camera_frames(camera)
    return _from_clip(existing_path(name))


def _given(frames: Iterable[ImageLike]) -> Generator[Frame, None, None]:
    """Each is asked for only when the last is done, so none waits here."""
    start = time.monotonic()
    for frame in frames:
        yield Frame(time.monotonic() - start, as_source(frame), timed=False)


def _from_clip(path: Path) -> Generator[Frame, None, None]:
    try:
        for number, frame in enumerate(clip_frames(path)):
            if not number:
                require_picture(frame)
            yield Frame(frame.time, frame, lasts=frame.lasts)
    except VideoFault as fault:
        raise EverlearnError(f"Cannot watch {path}: {fault}. Check the clip.") from None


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
    verifying = cache(partial(trust.options, url, cameras.OPEN_SECONDS))

    def connect() -> AbstractContextManager[Any]:
        options = LIVE_OPTIONS | verifying() | {"protocol_whitelist": PROTOCOLS}
        return opened(url, timeout=(cameras.OPEN_SECONDS, cameras.SILENT_SECONDS), options=options)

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
