"""The frames to look at, from a clip, a live camera or a program's own iterable."""

import logging
import os
import re
import sys
import threading
import time
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from everlearn.errors import EverlearnError, require
from everlearn.images.find import existing
from everlearn.images.sources import ImageLike, as_source, is_one_image
from everlearn.names import without_secrets
from everlearn.video.frames import (
    SECONDS_APART,
    VideoFault,
    clip_frames,
    opened,
    pyav,
    spaced,
    timed_frames,
)

Camera = str | int | os.PathLike[str] | Iterable[ImageLike]

URL = re.compile(r"(rtsps?|https?)://.*", re.I | re.S)
DEVICE = re.compile(r"\d{1,2}|/dev/.+|video=.+")
OPEN_SECONDS, SILENT_SECONDS, GRACE_SECONDS = 10, 5, 1
FIRST_WAIT, LONGEST_WAIT = 0.5, 30
# FFmpeg would otherwise study a stream for five seconds. UDP loses parts of frames.
LIVE_OPTIONS = {"analyzeduration": "500000", "rtsp_transport": "tcp"}
PROTOCOLS = "rtsp,rtsps,rtp,udp,tcp,tls,http,https,httpproxy,crypto"

log = logging.getLogger(__name__)


class Look(NamedTuple):
    time: float
    """Seconds from the start."""
    frame: Any
    """PyAV's, or an image as a program gave it. None if there is a `fault`."""
    fault: str | None = None
    live: bool = False
    timed: bool = True
    """Whether `time` tells how long the scene has lasted."""


def looks(source: Any) -> Generator[Look, None, None]:
    if not isinstance(source, str | int | os.PathLike):
        require(not is_one_image(source), "Give a clip, a URL, a camera, or an iterable of frames.")
        return _given(source)
    name = os.fspath(source) if isinstance(source, os.PathLike) else str(source)
    pyav()
    if name == "-":
        return _live("pipe:0", "standard input", options=LIVE_OPTIONS, again=False)
    if URL.fullmatch(name):
        options = LIVE_OPTIONS | {"protocol_whitelist": PROTOCOLS}
        timeout = (OPEN_SECONDS, SILENT_SECONDS)
        return _live(name, without_secrets(name), options=options, timeout=timeout)
    if DEVICE.fullmatch(name) and not Path(name).is_file():
        if sys.platform == "darwin":
            return _live(name, f"camera {name}", format="avfoundation", options={"framerate": "30"})
        if sys.platform == "win32":
            return _live(name, f"camera {name}", format="dshow")
        name = f"/dev/video{name}" if name.isdecimal() else name
        return _live(name, name, format="v4l2")
    return _recorded(clip_frames(existing(name)), name)


def _given(frames: Iterable[ImageLike]) -> Generator[Look, None, None]:
    """Each is asked for only when the last is done, so none waits here."""
    start = time.monotonic()
    for frame in frames:
        yield Look(time.monotonic() - start, as_source(frame), timed=False)


def _recorded(frames: Iterator[tuple[float, Any]], name: str) -> Generator[Look, None, None]:
    try:
        for seconds, frame in spaced(frames):
            yield Look(seconds, frame)
    except VideoFault as fault:
        raise EverlearnError(f"Cannot watch {name}: {fault}. Check the clip.") from None


def _live(
    address: str, name: str, *, again: bool = True, **options: Any
) -> Generator[Look, None, None]:
    def recording() -> Iterator[tuple[float, Any]]:
        with opened(address, **options) as container:
            yield from timed_frames(container)

    camera, start = _Newest(address, name, again, options), time.monotonic()
    camera.start()
    try:
        while (news := camera.take()) is not None:
            looked = time.monotonic()
            yield Look(looked - start, *news, live=True)
            time.sleep(max(0, looked + SECONDS_APART - time.monotonic()))
    finally:
        camera.stopped.set()
    if camera.is_recording:
        yield from _recorded(recording(), name)
    elif camera.failure:
        raise EverlearnError(
            f"Cannot watch {name}: {camera.failure}. Check the camera and its address."
        )


class _Newest(threading.Thread):
    """Decodes every frame as it comes, and keeps only the last."""

    def __init__(self, address: str, name: str, again: bool, options: dict[str, Any]) -> None:
        super().__init__(name="everlearn-camera", daemon=True)
        self._address, self._shown, self._again, self._options = address, name, again, options
        self._changed, self.stopped = threading.Condition(), threading.Event()
        self._frame: Any = None
        self._last: float | None = None
        """When the last frame came, if one has."""
        self._first_due = time.monotonic() + 2 * OPEN_SECONDS + SILENT_SECONDS
        self._dropped: str | None = None
        self._ended, self.is_recording = False, False
        self.failure: str | None = None

    def take(self) -> tuple[Any, str | None] | None:
        """The next frame, or else a fault once it has lasted. None at the end."""
        with self._changed:
            while not self._ended:
                self._changed.wait_for(lambda: self._frame or self._ended, SECONDS_APART)
                patience = GRACE_SECONDS if self._dropped else SILENT_SECONDS
                # A source may open and never give a frame. By then, a failure to open has come.
                due = self._last + patience if self._last else self._first_due
                # Also if a frame is waiting: a slow caller may come long after the camera died.
                if time.monotonic() > due and not self._ended:
                    return None, self._dropped or "the camera sends no frames"
                if self._frame is not None:
                    break
            frame, self._frame = self._frame, None
            return None if frame is None else (frame, None)

    def run(self) -> None:
        wait = FIRST_WAIT
        try:
            while not self.stopped.is_set():
                before, fault = self._last, self._read()
                # A wrong address must not be retried in silence.
                if self._last is None or not self._again:
                    self.failure = fault or (None if self._last else "it gave no frames")
                    return
                self._dropped = fault or "the stream has ended"
                wait = FIRST_WAIT if self._last != before else min(2 * wait, LONGEST_WAIT)
                if not self.stopped.is_set():
                    log.warning(
                        "Lost %s: %s. Trying again in %g s.", self._shown, self._dropped, wait
                    )
                self.stopped.wait(wait)
        except Exception as error:  # or it would pass for an ordinary end. Its text may be secret
            self.failure = f"reading it failed with {type(error).__name__}"
        finally:
            with self._changed:
                self._ended = True
                self._changed.notify()

    def _read(self) -> str | None:
        """Until the stream ends. Gives the fault, if one ended it."""
        try:
            with opened(self._address, **self._options) as container:
                if self._last is None and container.duration and container.size > 0:
                    self.is_recording = True  # a file on a web server
                    return None
                for frame in _surviving(container):
                    with self._changed:
                        self._frame, self._last, self._dropped = frame, time.monotonic(), None
                        self._changed.notify()
                    if self.stopped.is_set():
                        break
        except VideoFault as fault:
            return str(fault)
        return None


def _surviving(container: Any) -> Iterator[Any]:
    """A stream that is joined midway starts with packets that cannot be decoded."""
    while True:
        try:
            for packet in container.demux(video=0):
                try:
                    yield from packet.decode()
                except pyav().InvalidDataError:
                    continue
            return
        except BlockingIOError:  # a Mac's camera has no frame yet
            time.sleep(0.01)
