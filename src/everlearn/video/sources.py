"""The frames to look at, from a clip, a live camera or a program's own iterable."""

import logging
import os
import threading
import time
from collections.abc import Generator, Iterable
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from everlearn.errors import EverlearnError, require
from everlearn.images.files import existing_path
from everlearn.images.sources import ImageLike, as_source, is_one_image
from everlearn.video import cameras
from everlearn.video.decoding import SECONDS_APART, DecodedFrame, VideoFault, clip_frames, pyav
from everlearn.video.pictures import picture

Watchable = str | int | os.PathLike[str] | Iterable[ImageLike]

GRACE_SECONDS = 1
FIRST_WAIT, LONGEST_WAIT = 0.5, 30

log = logging.getLogger(__name__)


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


def open_source(source: Any, trust: Path | None = None) -> Generator[Frame, None, None]:
    if not isinstance(source, str | int | os.PathLike):
        require(not is_one_image(source), "Give a clip, a URL, a camera, or an iterable of frames.")
        return _given(source)
    name = os.fspath(source) if isinstance(source, os.PathLike) else str(source)
    pyav()
    if camera := cameras.camera_at(name, trust):
        return _from_camera(camera)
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
                _require_picture(frame)
            yield Frame(frame.time, frame, lasts=frame.lasts)
    except VideoFault as fault:
        raise EverlearnError(f"Cannot watch {path}: {fault}. Check the clip.") from None


def _from_camera(camera: cameras.Camera) -> Generator[Frame, None, None]:
    reader = _Reader(camera)
    reader.start()
    try:
        while look := reader.take():
            due = time.monotonic() + SECONDS_APART
            yield look
            if look.live:
                time.sleep(max(0, due - time.monotonic()))
    finally:
        reader.stop()
    if reader.failure:
        raise EverlearnError(f"Cannot watch {camera.name}: {reader.failure}. {camera.advice}")


def _require_picture(first: DecodedFrame) -> None:
    """A source whose frames cannot be converted would otherwise be watched in vain."""
    picture(first, 8, None)


class _Reader(threading.Thread):
    """Decodes every frame as it comes, and keeps only the last. A recording's wait their turn."""

    def __init__(self, camera: cameras.Camera) -> None:
        super().__init__(name="everlearn-camera", daemon=True)
        self._camera, self._start = camera, time.monotonic()
        self._changed, self._stopped = threading.Condition(), threading.Event()
        self._frame: DecodedFrame | None = None
        self._last: float | None = None
        """When the last frame came, if one has."""
        self._dropped: str | None = None
        self._live, self._ended = True, False
        self.failure: str | None = None

    def take(self) -> Frame | None:
        """The next frame, or else a fault once it has lasted. None at the end."""
        with self._changed:
            while not self._ended:
                self._changed.wait_for(lambda: self._frame or self._ended, SECONDS_APART)
                # Also if a frame is waiting: a slow caller may come long after the camera died.
                if self._is_overdue():
                    fault = self._dropped or cameras.NO_FRAMES
                    return Frame(time.monotonic() - self._start, None, fault, live=True)
                if self._frame:
                    break
            frame, self._frame = self._frame, None
            self._changed.notify_all()
        if frame is None:
            return None
        if self._live:
            # A piped file plays faster than the clock.
            return Frame(max(time.monotonic() - self._start, frame.time), frame, live=True)
        return Frame(frame.time, frame, lasts=frame.lasts)

    def stop(self) -> None:
        with self._changed:
            self._stopped.set()
            self._changed.notify_all()

    def run(self) -> None:
        wait = FIRST_WAIT
        try:
            while not self._stopped.is_set():
                before, fault = self._last, self._read()
                # A wrong address must not be retried in silence.
                if self._last is None or not (self._live and self._camera.reconnects):
                    self.failure = fault or (None if self._last else "it gave no frames")
                    return
                self._dropped = fault or "the stream has ended"
                wait = FIRST_WAIT if self._last != before else min(2 * wait, LONGEST_WAIT)
                if not self._stopped.is_set():
                    name = self._camera.name
                    log.warning("Lost %s: %s. Trying again in %g s.", name, self._dropped, wait)
                self._stopped.wait(wait)
        except Exception as error:  # or it would pass for an ordinary end. Its text may be secret
            self.failure = f"reading it failed with {type(error).__name__}"
        finally:
            with self._changed:
                self._ended = True
                self._changed.notify_all()

    def _is_overdue(self) -> bool:
        if self._ended or not self._live:
            return False
        if self._last is None:  # a source may open and never give a frame
            return time.monotonic() > self._start + cameras.first_frame_seconds()
        patience = GRACE_SECONDS if self._dropped else cameras.SILENT_SECONDS
        return time.monotonic() > self._last + patience

    def _read(self) -> str | None:
        """Until the stream ends. Gives the fault, if one ended it."""
        try:
            with closing(self._camera.frames()) as frames:
                for frame, live in frames:
                    if self._last is None:
                        _require_picture(frame)
                        self._live = live
                    self._offer(frame)
                    if self._stopped.is_set():
                        break
        except VideoFault as fault:
            return str(fault)
        return None

    def _offer(self, frame: DecodedFrame) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._live or not self._frame or self._stopped.is_set())
            self._frame, self._last, self._dropped = frame, time.monotonic(), None
            self._changed.notify_all()
