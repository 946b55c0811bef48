"""Every source of frames that can be watched. To add one, change only this file.

A source is a generator of `Frame`s, and `open_source` chooses it. If FFmpeg can read the new kind,
describe it as a `Camera`, which brings reconnecting and always gives the newest frame.
"""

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
from everlearn.video.decoding import VideoFault, clip_frames, import_pyav, open_container
from everlearn.video.frames import Frame, require_convertible

Watchable = str | int | os.PathLike[str] | Iterable[ImageLike]

STANDARD_INPUT = "-"
SCHEMES = ("rtsp", "rtsps", "http", "https", "rtmp", "rtmps", "udp", "rtp", "tcp")
# All that a redirect or a playlist may lead FFmpeg to. Local files are not among them.
PROTOCOLS = ",".join([*SCHEMES, "tls", "httpproxy", "crypto"])
# A camera's number, its node on Linux, or its name on Windows.
LOCAL_CAMERA = re.compile(r"\d{1,2}|/dev/.+|video=.+")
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
    """The frames of a `Watchable`. `trust` is a PEM file with a camera's own certificate.

    A wrong call fails here, but nothing is opened until the first frame is asked for.
    """
    if not isinstance(source, str | int | os.PathLike):
        require(not is_one_image(source), "Give a clip, a URL, a camera, or an iterable of frames.")
        return _from_images(source)
    name = os.fspath(source) if isinstance(source, os.PathLike) else str(source)
    import_pyav()
    if name == STANDARD_INPUT:
        return camera_frames(_standard_input())
    if not is_camera(name):
        return _from_clip(existing_path(name))
    if ADDRESS.match(name):
        return camera_frames(_network_camera(name, Trust(trust)))
    return camera_frames(_local_camera(name))


def is_camera(name: str) -> bool:
    """A file comes first, as its name may look like a camera's."""
    is_file = os.path.isfile(name)  # noqa: PTH113 (pathlib fails on a long name)
    return names_camera(name) and not is_file


def names_camera(name: str) -> bool:
    return bool(name == STANDARD_INPUT or ADDRESS.match(name) or LOCAL_CAMERA.fullmatch(name))


def _from_images(images: Iterable[ImageLike]) -> Generator[Frame, None, None]:
    """A program's own images. Each is asked for only when the last is done, so none grows old."""
    start = time.monotonic()
    for image in images:
        yield Frame(time.monotonic() - start, as_source(image), timed=False)


def _from_clip(path: Path) -> Generator[Frame, None, None]:
    try:
        for number, decoded in enumerate(clip_frames(path)):
            if number == 0:
                require_convertible(decoded)
            yield Frame(decoded.time, decoded, duration=decoded.duration)
    except VideoFault as fault:
        raise EverlearnError(f"Cannot watch {path}: {fault}. Check the clip.") from None


def _standard_input() -> Camera:
    connect = partial(open_container, "pipe:0", options=LIVE_OPTIONS)
    return Camera("standard input", connect, piped=True, advice="Check what is piped in.")


def _network_camera(url: str, trust: Trust) -> Camera:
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
    url = f"{scheme}://{rest}"
    over_http = scheme.startswith("http")
    if over_http and looks_like_image(url):
        # By its ending FFmpeg would take it for a file of a known size. The # is never sent.
        url += "#"

    @cache  # as it takes a connection of its own to look at the certificate
    def tls_options() -> dict[str, str]:
        return trust.ffmpeg_options(url, cameras.OPEN_SECONDS)

    def connect() -> AbstractContextManager[Any]:
        options = LIVE_OPTIONS | tls_options() | {"protocol_whitelist": PROTOCOLS}
        timeout = (cameras.OPEN_SECONDS, cameras.SILENT_SECONDS)
        return open_container(url, timeout=timeout, options=options)

    return Camera(without_secrets(url), connect, polled=over_http)


def _local_camera(name: str) -> Camera:
    if sys.platform == "darwin":
        connect = partial(open_container, name, format="avfoundation", options={"framerate": "30"})
        return Camera(f"camera {name}", connect)
    if sys.platform == "win32":
        return Camera(f"camera {name}", partial(open_container, name, format="dshow"))
    node = f"/dev/video{name}" if name.isdecimal() else name
    # A ribbon camera's node gives the sensor's raw values, for which FFmpeg has no format.
    advice = f"Check that it is a USB camera, and not in use. {RIBBON_ADVICE}"
    return Camera(node, partial(open_container, node, format="v4l2"), advice=advice)
