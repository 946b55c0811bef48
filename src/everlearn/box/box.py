"""Running a box's sensors: a thread for each source, and one that takes up changed models."""

import logging
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from everlearn.box.config import BoxSettings, SensorSettings
from everlearn.box.sensor import Sensor
from everlearn.core.model_file import RETRY_SECONDS, FollowedFile
from everlearn.errors import EverlearnError, cause_of
from everlearn.video import cameras
from everlearn.video.decoding import FRAME_INTERVAL
from everlearn.video.frames import Frame
from everlearn.video.mqtt import Publisher, reserved
from everlearn.video.saving import UnsureFrames
from everlearn.video.sources import STANDARD_INPUT, is_camera, open_source

FOLLOW_SECONDS = 0.25
# A thread that is waiting for a camera may take far longer, and is left to end by itself.
STOP_SECONDS = 2

log = logging.getLogger(__name__)


class Box:
    def __init__(
        self,
        settings: BoxSettings,
        open_model: Callable[[Path], FollowedFile[Any]],
        *,
        endless: bool = False,
    ) -> None:
        """Sensors that name one file share its model.

        An `endless` box plays a recording at its true speed, again and again.
        """
        self.settings = settings
        self._endless = endless
        # With nothing else to keep going, a source that cannot be opened is more likely a mistake.
        self._outlasts_faults = endless or settings.file is not None
        self._stopping = threading.Event()
        self._faults: dict[Sensor, str] = {}
        """The last of each that was logged."""
        # One thread, as a pass takes all the cores, and each that has run one keeps its buffers.
        self._passes = ThreadPoolExecutor(1, "everlearn-sensors")
        self._files: dict[str, FollowedFile[Any]] = {}
        self.sensors = [self._sensor(each, open_model) for each in settings.sensors]

    @contextmanager
    def watching(self) -> Iterator[Callable[[], None]]:
        """Gives what waits until every source has ended, and raises if one of them failed."""
        with ExitStack() as stack:
            if url := self.settings.mqtt:
                for sensor in self.sensors:
                    entity = self.settings.entity_of(sensor.settings)
                    stack.enter_context(reserved(url, entity))
                    publisher = Publisher(
                        url, entity, sensor.model.classes, patient=self._outlasts_faults
                    )
                    sensor.publisher = stack.enter_context(closing(publisher))
            by_source = defaultdict[str, list[Sensor]](list)
            for sensor in self.sensors:
                by_source[_identity_of(sensor.settings.source)].append(sensor)
            feeds = [_in_thread(self._feed, sensors) for sensors in by_source.values()]
            following = _in_thread(self._follow_models)

            def until_ended() -> None:
                # In short waits, since on Windows Ctrl-C does not end a long one.
                while wait(feeds, FOLLOW_SECONDS).not_done and not self._stopping.is_set():
                    pass
                for feed in filter(Future.done, feeds):
                    feed.result()

            try:
                yield until_ended
            finally:
                self._stopping.set()
                wait([*feeds, following], STOP_SECONDS)

    def _sensor(
        self, settings: SensorSettings, open_model: Callable[[Path], FollowedFile[Any]]
    ) -> Sensor:
        open_source(settings.source, settings.trust)  # so that a wrong one fails at once
        with self.settings.blaming(settings, "model"):
            if (path := os.path.realpath(settings.model)) not in self._files:
                self._files[path] = open_model(settings.model)
        unsure = None
        if settings.save_unsure:
            with self.settings.blaming(settings, "save_unsure"):
                unsure = UnsureFrames(settings.save_unsure, settings.keep)
        return Sensor(settings, self._files[path], self._passes, unsure)

    def _follow_models(self) -> None:
        """On a thread of its own, so that opening a large model holds up no camera."""
        while not self._stopping.wait(FOLLOW_SECONDS):
            for file in self._files.values():
                if file.refresh(retry_after=RETRY_SECONDS):
                    log.info("Took up the changed %s.", file.path)

    def _feed(self, sensors: list[Sensor]) -> None:
        """Show one source's frames to the sensors that share it."""
        try:
            with closing(self._frames(sensors)) as frames:
                for frame in frames:
                    if self._stopping.is_set():
                        return
                    for sensor in sensors:
                        self._show(sensor, frame)
            if not self._stopping.is_set():
                for sensor in sensors:
                    sensor.finish()
        except BrokenPipeError:  # the output is closed, so there is nobody to watch for
            self._stopping.set()
            raise

    def _show(self, sensor: Sensor, frame: Frame) -> None:
        """No fault may end the thread unseen, or its sensors' answers would stand for ever."""
        try:
            sensor.see(frame)
        except Exception as error:  # such as a lack of memory during a task
            if not self._outlasts_faults or isinstance(error, BrokenPipeError):
                raise
            if (reason := _reason_of(error)) != self._faults.get(sensor):
                log.warning("%s has no answer. %s.", sensor.name, reason)
                self._faults[sensor] = reason
            with suppress(Exception):  # an observer's, which comes after the fault is published
                sensor.fail(frame, reason)

    def _frames(self, sensors: list[Sensor]) -> Generator[Frame, None, None]:
        """The source's frames, on one clock however often it is opened."""
        source = sensors[0].settings.source
        trust = next(filter(None, (sensor.settings.trust for sensor in sensors)), None)
        can_reopen = source != STANDARD_INPUT and (self._endless or is_camera(source))
        start, offset = time.monotonic(), 0.0
        pause, last_fault = cameras.FIRST_RETRY_SECONDS, None
        while not self._stopping.is_set():
            try:
                with closing(open_source(source, trust)) as frames:
                    for frame in self._in_time(frames) if self._endless else frames:
                        yield replace(frame, time=offset + frame.time)
                if not self._endless:
                    return
                if not can_reopen:
                    raise EverlearnError("Standard input has ended.")
                pause, last_fault = FRAME_INTERVAL, None
            except Exception as error:
                if not self._outlasts_faults:
                    raise
                fault = _reason_of(error)
                yield Frame(time.monotonic() - start, None, fault=fault, live=True)
                if not can_reopen:
                    raise
                if fault != last_fault:
                    log.warning("%s. Trying again.", last_fault := fault)
                pause = min(2 * pause, cameras.LONGEST_RETRY_SECONDS)
            self._stopping.wait(pause)
            offset = time.monotonic() - start

    def _in_time(self, frames: Iterator[Frame]) -> Iterator[Frame]:
        """A recording no faster than it was filmed. On a slow machine it plays slower."""
        shown_at, shown_time = time.monotonic(), 0.0
        for frame in frames:
            if not frame.live:
                self._stopping.wait(shown_at + frame.time - shown_time - time.monotonic())
                shown_at, shown_time = time.monotonic(), frame.time
            yield frame


def _reason_of(error: Exception) -> str:
    """Only our own errors are sure to quote no password."""
    is_ours = isinstance(error, EverlearnError)
    return cause_of(error) if is_ours else f"Watching failed with {type(error).__name__}"


def _identity_of(source: str) -> str:
    """What is the same for two ways to name one source. A USB camera opens only once."""
    if source.isdecimal():
        return f"/dev/video{source}"
    return os.path.realpath(source) if os.path.exists(source) else source  # noqa: PTH110


def _in_thread(work: Callable[..., None], *given: object) -> "Future[None]":
    """Unlike a pool's, this thread does not keep the process from ending."""
    future: Future[None] = Future()

    def run() -> None:
        try:
            work(*given)
        except Exception as error:
            future.set_exception(error)
        else:
            future.set_result(None)

    threading.Thread(target=run, name="everlearn-box", daemon=True).start()
    return future
