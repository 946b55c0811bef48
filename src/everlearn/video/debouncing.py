"""Deciding when the answer has really changed, so that it does not flicker."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from typing import NamedTuple

import numpy as np

from everlearn.errors import SettingError
from everlearn.results import Event, Prediction
from everlearn.video.decoding import FRAME_INTERVAL
from everlearn.video.frames import Frame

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

Answered = tuple[Frame, Prediction]


class _Answer(NamedTuple):
    """The part of a prediction whose change is an event. All unknowns are one answer."""

    unknown: bool
    label: str | None

    @classmethod
    def of(cls, prediction: Prediction) -> "_Answer":
        return cls(prediction.unknown, None if prediction.unknown else prediction.label)


def same_answer(one: Prediction, other: Prediction) -> bool:
    return _Answer.of(one) == _Answer.of(other)


class _Vote(NamedTuple):
    """A frame whose answer is not the shown one."""

    frame: Frame
    """Without its image."""
    prediction: Prediction
    lead: float
    """Its score less the shown answer's, if that was a close second, and otherwise 1."""

    @property
    def answer(self) -> _Answer:
        return _Answer.of(self.prediction)

    @property
    def seconds(self) -> float:
        """How much time the frame stands for."""
        return max(self.frame.duration, FRAME_INTERVAL)

    def repeated(self, frames: Sequence[Frame]) -> list["_Vote"]:
        return [self._replace(frame=replace(frame, image=None)) for frame in frames]


class Debouncer:
    """Holds the shown answer until others have taken its place for a while."""

    def __init__(self, hold: float = 0) -> None:
        """The shown answer must also have been gone for `hold` seconds."""
        self._hold = checked_hold(hold)
        self._shown: Prediction | None = None
        self._votes: list[_Vote] = []
        """One for each frame since the shown answer was last seen."""

    @property
    def shown(self) -> Prediction:
        """The latest prediction that had the shown answer."""
        assert self._shown is not None
        return self._shown

    def update(self, frame: Frame, prediction: Prediction) -> Event | None:
        """Take in a frame's prediction. Returns an event if that becomes the shown answer."""
        shown = self._shown
        # A fault, and the end of one, are told at once.
        if shown is None or ((prediction.error or shown.error) and not self.shows(prediction)):
            return self._show(prediction, frame.time)
        self.count([frame], prediction)
        return self._event_if_won()

    def count(self, frames: Sequence[Frame], prediction: Prediction) -> None:
        """Take in frames that have one prediction, and leave any event to the next `update`."""
        for frame in frames:
            if self.shows(prediction):
                self._shown = prediction
                self._votes.clear()
            else:
                lead = _lead(prediction, self.shown)
                self._votes.append(_Vote(replace(frame, image=None), prediction, lead))

    def would_win(self, *, earlier: Sequence[Frame] = (), later: Sequence[Frame]) -> bool:
        """Whether the answers since the shown one would give an event, with those frames too."""
        return bool(self._votes) and self._have_won(self._extended(earlier, later))

    def could_win(self, *, earlier: Sequence[Frame], later: Sequence[Frame]) -> bool:
        """Likewise, if those frames had the answer that wins soonest."""
        if not self._votes:
            return False
        slowdown = UNKNOWN_SLOWDOWN if self.shown.unknown else 1
        return self._have_lasted(self._extended(earlier, later), slowdown)

    def recount(self, *, earlier: Sequence[Answered], later: Sequence[Answered]) -> Event | None:
        """Take in frames from before the first vote and after the last, which may give an event."""
        counted = [(vote.frame, vote.prediction) for vote in self._votes]
        self._votes = []
        event = None
        for frame, prediction in [*earlier, *counted, *later]:
            self.count([frame], prediction)
            event = event or self._event_if_won()
        return event

    def clear(self) -> None:
        self._shown = None
        self._votes.clear()

    def shows(self, prediction: Prediction) -> bool:
        """Whether the prediction gives the answer that is shown."""
        return self._shown is not None and same_answer(prediction, self._shown)

    def _extended(self, earlier: Sequence[Frame], later: Sequence[Frame]) -> list[_Vote]:
        votes = self._votes
        return votes[0].repeated(earlier) + votes + votes[-1].repeated(later)

    def _event_if_won(self) -> Event | None:
        if self._votes and self._have_won(self._votes):
            return self._show(self._votes[-1].prediction, _start_of_last_answer(self._votes))
        return None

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

    def _have_won(self, votes: Sequence[_Vote]) -> bool:
        """Whether the last vote's answer takes the shown one's place."""
        answer = votes[-1].answer
        slowdown = UNKNOWN_SLOWDOWN if answer.unknown or self.shown.unknown else 1
        # The commonest answer may be over already, as "unknown" is once a thing has come into view.
        return self._have_lasted(votes, slowdown) and _commonest_answer(votes) == answer

    def _have_lasted(self, votes: Sequence[_Vote], slowdown: float) -> bool:
        last = votes[-1].frame
        seconds = last.time - votes[0].frame.time
        if seconds + last.duration < self._hold:
            return False
        if sum(vote.lead * vote.seconds for vote in votes) < LEAD_SECONDS:
            return False
        enough_frames = len(votes) >= DEBOUNCE_FRAMES * slowdown
        if not last.timed:
            return enough_frames
        if enough_frames and seconds >= DEBOUNCE_SECONDS * slowdown:
            return True
        return seconds + last.duration >= SPARSE_DEBOUNCE_SECONDS * slowdown


def checked_hold(hold: object) -> float:
    if isinstance(hold, Real) and not isinstance(hold, bool) and 0 <= float(hold) <= LONGEST_HOLD:
        return float(hold)
    raise SettingError(f"hold must be a number of seconds from 0 to {LONGEST_HOLD}.")


def _start_of_last_answer(votes: Sequence[_Vote]) -> float:
    """The time since which that answer leads the others by most. A glimpse is no start."""
    answer, latest_first = votes[-1].answer, votes[::-1]
    gains = [vote.seconds if vote.answer == answer else -vote.seconds for vote in latest_first]
    return latest_first[int(np.cumsum(gains).argmax())].frame.time


def _commonest_answer(votes: Sequence[_Vote]) -> _Answer:
    seconds: defaultdict[_Answer, float] = defaultdict(float)
    for vote in votes:
        seconds[vote.answer] += vote.seconds
    return max(seconds, key=lambda answer: seconds[answer])


def _lead(prediction: Prediction, shown: Prediction) -> float:
    if prediction.unknown or shown.unknown or not prediction.top:
        return 1
    best, second = prediction.top[0], prediction.top[:2][-1]
    if second.label == shown.label and second.score >= STILL_LIKELY:
        return best.score - second.score
    return 1
