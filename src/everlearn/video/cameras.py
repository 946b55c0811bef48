"""Reading a camera: a thread decodes all that it sends, keeps the newest frame, and reconnects.

A camera here is anything that FFmpeg opens but a file. `sources.py` has the kinds.
"""

import logging
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, replace
from typing import Any

from everlearn.errors import EverlearnError
from everlearn.video.decoding import (
    FRAME_INTERVAL,
    DecodedFrame,
    VideoFault,
    live_frames,
    recorded_frames,
)
from everlearn.video.frames import Frame, require_convertible

OPEN_SECONDS = 10
# How long a camera may send no frame before that is a fault: while connected, and after a drop.
SILENT_SECONDS = 5
GRACE_SECONDS = 1
# Between requests to a camera that gives one snapshot for each.
POLL_SECONDS = 0.5
# Before connecting again. The wait doubles with each try that gives no frame.
FIRST_RETRY_SECONDS = 0.5
LONGEST_RETRY_SECONDS = 30
# Some live streams state a vast length or size, so a recording's must be below these.
LONGEST_RECORDING_SECONDS = 7 * 24 * 3600
LARGEST_RECORDING_BYTES = 2 * 10**9
# Times the true speed. HLS comes in segments, and a pipe may hold a whole file.
HLS_SPEED = 1.1
PIPE_SPEED = 3
# The endings of FFmpeg's names for a picture, or a row of them.
PICTURE_FORMATS = ("_pipe", "image2", "mjpeg", "mpjpeg")
NO_FRAMES = "the camera sends no frames"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Camera:
    """How to open a camera, and what to tell the user if that fails."""

    name: str
    """For messages, so it must hold no password."""
    connect: Callable[[], AbstractContextManager[Any]]
    """Opens PyAV's container."""
    piped: bool = False
    """A pipe cannot be opened again, so its end is the end of the watch."""
    polled: bool = False
    """Whether it may give one snapshot for each request."""
    advice: str = (
        "Check the camera and its address. In a password, write #, / and ? as %23, %2F and %3F."
    )


def camera_frames(camera: Camera) -> Generator[Frame, None, None]:
    """A live camera's newest frame at each interval, or every frame if it plays a recording."""
    thread = _CameraThread(camera)
    thread.start()
    try:
        while frame := thread.take():
            due = time.monotonic() + FRAME_INTERVAL
            yield frame
            if frame.live:
                _sleep_until(due)
    finally:
        thread.stop()
    if thread.failure:
        raise EverlearnError(f"Cannot watch {camera.name}: {thread.failure}. {camera.advice}")


class _CameraThread(threading.Thread):
    """Holds one frame for `take`. A live frame replaces it, and a recorded one waits its turn."""

    def __init__(self, camera: Camera) -> None:
        super().__init__(name="everlearn-camera", daemon=True)
        self._camera = camera
        self._start_time = time.monotonic()
        self._changed = threading.Condition()
        self._stopping = threading.Event()
        self._held: Frame | None = None
        self._last_arrival: float | None = None
        self._drop_reason: str | None = None
        """Why the connection was lost, until a frame comes again."""
        self._live = True
        self._ended = False
        self.failure: str | None = None
        """Why it ended, if that was not the source's proper end."""

    def take(self) -> Frame | None:
        """Wait for the next frame, or for a fault to have lasted. None at the end."""
        with self._changed:
            while not self._ended:
                self._changed.wait_for(lambda: self._held or self._ended, FRAME_INTERVAL)
                # Also if a frame is held: a slow caller may come long after the camera died.
                if self._is_overdue():
                    fault = self._drop_reason or NO_FRAMES
                    return Frame(self._elapsed(), None, fault=fault, live=True)
                if self._held:
                    break
            frame, self._held = self._held, None
            self._changed.notify_all()
        if frame is None:
            return None
        if self._live:
            # A piped file plays faster than the clock, and then its own time counts.
            return Frame(max(self._elapsed(), frame.time), frame.image, live=True)
        return frame

    def stop(self) -> None:
        with self._changed:
            self._stopping.set()
            self._changed.notify_all()

    def run(self) -> None:
        try:
            self.failure = self._read_and_reconnect()
        except Exception as error:
            # It must not pass for an ordinary end. Its text may hold a password.
            self.failure = f"reading it failed with {type(error).__name__}"
        finally:
            with self._changed:
                self._ended = True
                self._changed.notify_all()

    def _read_and_reconnect(self) -> str | None:
        """Read for as long as there may be more frames. Returns the fault that ended it, if any."""
        wait = FIRST_RETRY_SECONDS
        while not self._stopping.is_set():
            earlier_arrival = self._last_arrival
            fault = self._read()
            if self._last_arrival is None:  # a wrong address must not be retried in silence
                return fault or "it gave no frames"
            if self._camera.piped or not self._live:
                return fault
            self._drop_reason = fault or "the stream has ended"
            gave_frames = self._last_arrival != earlier_arrival
            wait = FIRST_RETRY_SECONDS if gave_frames else min(2 * wait, LONGEST_RETRY_SECONDS)
            if not self._stopping.is_set():
                name = self._camera.name
                log.warning("Lost %s: %s. Trying again in %g s.", name, self._drop_reason, wait)
            self._stopping.wait(wait)
        return None

    def _read(self) -> str | None:
        """Read until the stream ends. Returns the fault that ended it, if any."""
        try:
            with closing(_polled_frames(self._camera)) as frames:
                for frame in frames:
                    if self._last_arrival is None:
                        require_convertible(frame.image)
                        self._live = frame.live
                    self._hold(frame)
                    if self._stopping.is_set():
                        break
        except VideoFault as fault:
            return str(fault)
        return None

    def _hold(self, frame: Frame) -> None:
        with self._changed:
            if not self._live:
                self._changed.wait_for(lambda: self._held is None or self._stopping.is_set())
            self._held = frame
            self._last_arrival = time.monotonic()
            self._drop_reason = None
            self._changed.notify_all()

    def _is_overdue(self) -> bool:
        if self._ended or not self._live:
            return False
        if self._last_arrival is None:  # a source may open and never give a frame
            return self._elapsed() > _first_frame_seconds()
        patience = GRACE_SECONDS if self._drop_reason else SILENT_SECONDS
        return time.monotonic() > self._last_arrival + patience

    def _elapsed(self) -> float:
        return time.monotonic() - self._start_time


def _polled_frames(camera: Camera) -> Generator[Frame, None, None]:
    """The frames of one connection, or of one after another while each gives a single snapshot."""
    while True:
        next_poll = time.monotonic() + POLL_SECONDS
        live_count = 0
        try:
            with closing(_connection_frames(camera)) as frames:
                for frame in frames:
                    if frame.live:
                        live_count += 1
                    yield frame
        except VideoFault:
            # A snapshot of no stated size may end with a fault, though it is whole.
            if not (camera.polled and live_count == 1):
                raise
        if not (camera.polled and live_count == 1):
            return
        _sleep_until(next_poll)


def _connection_frames(camera: Camera) -> Generator[Frame, None, None]:
    with camera.connect() as container:
        playback = _playback_of(container, camera)
        if not playback.live:
            for decoded in recorded_frames(container):
                yield Frame(decoded.time, decoded, duration=decoded.duration)
            return
        with closing(live_frames(container)) as arrivals:
            frames = filter(None, arrivals) if camera.piped else _until_silent(arrivals)
            if playback.top_speed:
                frames = _paced(frames, playback.top_speed)
            for decoded in frames:
                yield Frame(decoded.time, decoded, live=True)


@dataclass(frozen=True)
class _Playback:
    """How to play what a camera sends."""

    live: bool
    top_speed: float | None = None
    """For a live source that gives many seconds at once, of which only the end would be seen."""


def _playback_of(container: Any, camera: Camera) -> _Playback:
    """A source that states its size or its length is a recording, and any other is live."""
    if container.format.name.endswith(PICTURE_FORMATS):  # whose length and times FFmpeg makes up
        return _Playback(live=True)
    if container.format.name == "hls":  # whose size is only its playlist's
        return _Playback(live=not _states_length(container), top_speed=HLS_SPEED)
    if 0 < (container.size or 0) < LARGEST_RECORDING_BYTES or _states_length(container):
        return _Playback(live=False)
    return _Playback(live=True, top_speed=PIPE_SPEED if camera.piped else None)


def _states_length(container: Any) -> bool:
    # A live MP4 has no index of frames, and states only the length of its fragments so far.
    if container.format.name.startswith("mov") and not container.streams.best("video").frames:
        return False
    return 0 < (container.duration or 0) / 1e6 < LONGEST_RECORDING_SECONDS


def _until_silent(arrivals: Iterable[DecodedFrame | None]) -> Iterator[DecodedFrame]:
    """The frames among `arrivals`, with a fault once none has come for too long.

    FFmpeg's own timeout never comes while the sound goes on. When it does come, FFmpeg first hands
    over a frame that it had held back, which is by then seconds old.
    """
    deadline = time.monotonic() + _first_frame_seconds()
    for decoded in arrivals:
        if time.monotonic() > deadline:
            raise VideoFault(NO_FRAMES)
        if decoded:
            yield decoded
            deadline = time.monotonic() + SILENT_SECONDS


def _paced(frames: Iterable[DecodedFrame], speed: float) -> Iterator[DecodedFrame]:
    """The frames at no more than `speed` times their true rate, each with its time in the video."""
    played = due = 0.0
    for decoded in frames:
        _sleep_until(due)
        # A stall earns no burst afterwards: it catches up by one frame at most.
        due = max(due, time.monotonic() - decoded.duration) + decoded.duration / speed
        yield replace(decoded, time=played)
        played += decoded.duration


def _first_frame_seconds() -> float:
    """Opening and studying a stream may each take their time, and then a keyframe must come."""
    return 2 * OPEN_SECONDS + SILENT_SECONDS


def _sleep_until(due: float) -> None:
    time.sleep(max(0, due - time.monotonic()))
