"""Opening what is not a file: a stream's address, a local camera, or standard input."""

import logging
import threading
import time
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, replace
from typing import Any

from everlearn.errors import EverlearnError
from everlearn.video.decoding import (
    SECONDS_APART,
    DecodedFrame,
    VideoFault,
    live_frames,
    recorded_frames,
)
from everlearn.video.frames import Frame, require_picture

OPEN_SECONDS, SILENT_SECONDS, POLL_SECONDS = 10, 5, 0.5
LONGEST_RECORDING_SECONDS, LARGEST_RECORDING_BYTES = 7 * 24 * 3600, 2 * 10**9
# Times the true speed. HLS comes in segments, and a pipe may hold a whole file.
HLS_SPEED, PIPE_SPEED = 1.1, 3
NO_FRAMES = "the camera sends no frames"
GRACE_SECONDS = 1
FIRST_WAIT, LONGEST_WAIT = 0.5, 30

log = logging.getLogger(__name__)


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


def camera_frames(camera: Camera) -> Generator[Frame, None, None]:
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


class _Reader(threading.Thread):
    """Decodes every frame as it comes, and keeps only the last. A recording's wait their turn."""

    def __init__(self, camera: Camera) -> None:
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
                    fault = self._dropped or NO_FRAMES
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
            return time.monotonic() > self._start + first_frame_seconds()
        patience = GRACE_SECONDS if self._dropped else SILENT_SECONDS
        return time.monotonic() > self._last + patience

    def _read(self) -> str | None:
        """Until the stream ends. Gives the fault, if one ended it."""
        try:
            with closing(self._camera.frames()) as frames:
                for frame, live in frames:
                    if self._last is None:
                        require_picture(frame)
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
