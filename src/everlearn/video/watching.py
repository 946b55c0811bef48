"""Watching a source: classify each frame, and give an event when the answer has really changed."""

from collections import defaultdict
from collections.abc import Callable, Generator
from contextlib import closing
from copy import copy
from functools import partial
from numbers import Real
from pathlib import Path
from typing import NamedTuple

import numpy as np

from everlearn.errors import SettingError
from everlearn.results import Event, Prediction
from everlearn.video.classifying import FrameClassifier, FrameModel
from everlearn.video.decoding import FRAME_INTERVAL
from everlearn.video.frames import Frame
from everlearn.video.saving import UnsureFrames
from everlearn.video.sources import Watchable, open_source

# A new answer must last for this many frames, and for this many seconds too.
DEBOUNCE_FRAMES = 3
DEBOUNCE_SECONDS = 0.4
# Where frames are few, as when a phone records only what changes, this long is enough alone.
SPARSE_DEBOUNCE_SECONDS = 1
# A thing that is half in view looks unknown, so a change to or from "unknown" is this much slower.
UNKNOWN_SLOWDOWN = 2.5
# While the shown answer still scores STILL_LIKELY, the new one's lead in score times the seconds
# that it lasts must reach LEAD_SECONDS. So a near tie does not flicker, and a steady lead wins.
STILL_LIKELY = 0.3
LEAD_SECONDS = 0.25
LONGEST_HOLD = 600


def watch(
    source: Watchable,
    current_model: Callable[[], FrameModel],
    unsure: UnsureFrames | None = None,
    trust: Path | None = None,
    hold: float = 0,
) -> Generator[Event, None, None]:
    """An event for each change in what the source shows.

    `current_model` is called for every frame. It must give the very same object for as long as the
    model has not changed.
    """
    frames = open_source(source, trust)  # outside the generator, so that a wrong call fails at once
    classifier = FrameClassifier(current_model, unsure)
    debouncer = Debouncer(hold)

    def events() -> Generator[Event, None, None]:
        with closing(frames):
            for frame in frames:
                prediction = classifier.classify(frame, partial(debouncer.would_change, frame))
                if event := debouncer.update(frame, prediction):
                    yield event

    return events()


class _Answer(NamedTuple):
    """The part of a prediction whose change is an event. All unknowns are one answer."""

    unknown: bool
    label: str | None

    @classmethod
    def of(cls, prediction: Prediction) -> "_Answer":
        return cls(prediction.unknown, None if prediction.unknown else prediction.label)


class _Vote(NamedTuple):
    """A frame whose answer is not the shown one."""

    answer: _Answer
    time: float
    seconds: float
    """How much time the frame stands for."""
    lead: float
    """Its score less the shown answer's, if that was a close second, and otherwise 1."""


class Debouncer:
    """Holds the shown answer until others have taken its place for a while."""

    def __init__(self, hold: float = 0) -> None:
        """The shown answer must also have been gone for `hold` seconds."""
        self._hold = checked_hold(hold)
        self._shown: Prediction | None = None
        self._votes: list[_Vote] = []
        """One for each frame since the shown answer was last seen."""

    def update(self, frame: Frame, prediction: Prediction) -> Event | None:
        """Take in a frame's prediction. Returns an event if that becomes the shown answer."""
        shown = self._shown
        if shown is None:
            return self._show(prediction, frame.time)
        if self.shows(prediction):
            self._votes.clear()
            return None
        if prediction.error or shown.error:  # a fault, and the end of one, are told at once
            return self._show(prediction, frame.time)

        answer = _Answer.of(prediction)
        seconds = max(frame.duration, FRAME_INTERVAL)
        self._votes.append(_Vote(answer, frame.time, seconds, _lead(prediction, shown)))
        slowdown = UNKNOWN_SLOWDOWN if prediction.unknown or shown.unknown else 1
        if not self._votes_have_lasted(frame, slowdown):
            return None
        # The commonest answer may be over already, as "unknown" is once a thing has come into view.
        if self._commonest_answer() != answer:
            return None
        return self._show(prediction, self._start_of(answer))

    def would_change(self, frame: Frame, prediction: Prediction) -> bool:
        """Whether `update` would give an event."""
        trial = copy(self)
        vars(trial)["_votes"] = self._votes.copy()
        return trial.update(frame, prediction) is not None

    def shows(self, prediction: Prediction) -> bool:
        """Whether the prediction gives the answer that is shown."""
        return self._shown is not None and _Answer.of(prediction) == _Answer.of(self._shown)

    def _show(self, prediction: Prediction, start: float) -> Event:
        self._shown = prediction
        self._votes.clear()
        return Event(
            time=round(start, 3),
            label=prediction.label,
            score=prediction.score,
            unknown=prediction.unknown,
            error=prediction.error,
        )

    def _votes_have_lasted(self, frame: Frame, slowdown: float) -> bool:
        if frame.time + frame.duration - self._votes[0].time < self._hold:
            return False
        if sum(vote.lead * vote.seconds for vote in self._votes) < LEAD_SECONDS:
            return False
        enough_frames = len(self._votes) >= DEBOUNCE_FRAMES * slowdown
        if not frame.timed:
            return enough_frames
        seconds = frame.time - self._votes[0].time
        if enough_frames and seconds >= DEBOUNCE_SECONDS * slowdown:
            return True
        return seconds + frame.duration >= SPARSE_DEBOUNCE_SECONDS * slowdown

    def _commonest_answer(self) -> _Answer:
        seconds: defaultdict[_Answer, float] = defaultdict(float)
        for vote in self._votes:
            seconds[vote.answer] += vote.seconds
        return max(seconds, key=lambda answer: seconds[answer])

    def _start_of(self, answer: _Answer) -> float:
        """The time since which this answer leads the others by most. A glimpse is no start."""
        latest_first = self._votes[::-1]
        gains = [vote.seconds if vote.answer == answer else -vote.seconds for vote in latest_first]
        return latest_first[int(np.cumsum(gains).argmax())].time


def checked_hold(hold: object) -> float:
    if isinstance(hold, Real) and not isinstance(hold, bool) and 0 <= float(hold) <= LONGEST_HOLD:
        return float(hold)
    raise SettingError(f"hold must be a number of seconds from 0 to {LONGEST_HOLD}.")


def _lead(prediction: Prediction, shown: Prediction) -> float:
    if prediction.unknown or shown.unknown or not prediction.top:
        return 1
    best, second = prediction.top[0], prediction.top[:2][-1]
    if second.label == shown.label and second.score >= STILL_LIKELY:
        return best.score - second.score
    return 1
