"""Watching a source: an event for each change in the answer, from as few passes as will do.

While things move, the model runs about twice a second, which no answer that makes an event can slip
between. The frames that were passed over are looked at only if they decide whether one lasted long
enough. So the events are those that every frame would give, at most half a second later.
"""

from bisect import bisect_left
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from everlearn.images.formats import UnreadableImage
from everlearn.results import Event, Prediction
from everlearn.video.classifying import FrameClassifier, FrameModel, FrameView
from everlearn.video.debouncing import DEBOUNCE_SECONDS, Debouncer, same_answer
from everlearn.video.decoding import FRAME_INTERVAL, VideoFault
from everlearn.video.frames import Frame
from everlearn.video.saving import UnsureFrames
from everlearn.video.sources import Watchable, open_source

# Frames may be passed over for this long after one was looked at. Times are rounded.
PASSING_SECONDS = DEBOUNCE_SECONDS + FRAME_INTERVAL - 1e-3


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
    watcher = Watcher(FrameClassifier(current_model), Debouncer(hold), unsure)

    def events() -> Generator[Event, None, None]:
        with closing(frames):
            for frame in frames:
                if (sight := watcher.see(frame)) and sight.event:
                    yield sight.event

    return events()


class Sight(NamedTuple):
    """What was made of a frame that was looked at."""

    frame: Frame
    answer: Prediction
    """The latest prediction that agrees with the last event."""
    agrees: bool
    """Whether it is this frame's own."""
    event: Event | None


class _Look(NamedTuple):
    time: float
    model: FrameModel
    prediction: Prediction


class Watcher:
    """Chooses the frames to look at, and tells the debouncer of them and of those in between."""

    def __init__(
        self, classifier: FrameClassifier, debouncer: Debouncer, unsure: UnsureFrames | None
    ) -> None:
        self._classifier = classifier
        self._debouncer = debouncer
        self._unsure = unsure
        self._last: _Look | None = None
        self._passed: list[FrameView] = []
        """Those since the last look."""
        self._lead_in: list[FrameView] = []
        """Those among which the shown answer was last seen. They are taken to have it."""

    def see(self, frame: Frame) -> Sight | None:
        """Take in each frame. Gives None for one that is passed over."""
        try:
            view = self._classifier.view_of(frame)
            if self._last and self._last.model is not view.model:
                self._forget_frames()
            prediction = self._classifier.reused(view)
            if prediction is None and self._may_pass_over(frame):
                self._passed.append(view.reduced())
                return None
            return self._look(view, prediction or self._classifier.predict(view))
        except VideoFault as fault:
            return self.fail(frame, str(fault))
        except UnreadableImage as error:
            return self.fail(frame, error.reason)

    def fail(self, frame: Frame, reason: str) -> Sight:
        """Take in a frame that can have no answer."""
        self._forget_frames()
        prediction = Prediction(path=None, label=None, score=None, error=reason)
        return Sight(frame, prediction, True, self._debouncer.update(frame, prediction))

    def start_anew(self) -> None:
        """The next answer is shown at once."""
        self._forget_frames()
        self._debouncer.clear()

    def _forget_frames(self) -> None:
        self._last, self._passed, self._lead_in = None, [], []

    def _may_pass_over(self, frame: Frame) -> bool:
        """Frames that are only counted may be any time apart, so each of those is looked at."""
        if not frame.timed or self._last is None or frame.duration >= PASSING_SECONDS:
            return False
        is_due = self._debouncer.would_win(later=[*_frames_of(self._passed), frame])
        return frame.time - self._last.time < PASSING_SECONDS and not is_due

    def _look(self, view: FrameView, prediction: Prediction) -> Sight:
        frame, debouncer = view.frame, self._debouncer
        passed, self._passed = self._passed, []
        event = self._count(passed, self._last.prediction, prediction) if self._last else None
        if event:
            debouncer.count([frame], prediction)
        else:
            event = debouncer.update(frame, prediction)
        if (agrees := debouncer.shows(prediction)) or event:
            self._lead_in = []
        self._last = _Look(frame.time, view.model, prediction)
        # A still scene is offered again, as it may have settled too soon after the last save.
        if self._unsure:
            self._unsure.offer(lambda: view.image, prediction, frame.time)
        return Sight(frame, debouncer.shown, agrees, event)

    def _count(self, passed: list[FrameView], before: Prediction, now: Prediction) -> Event | None:
        """Tell the debouncer of the frames between two looks. The first's answer may yet win."""
        debouncer = self._debouncer
        if same_answer(before, now):
            debouncer.count(_frames_of(passed), before)
            return None
        event = None
        if debouncer.would_win(earlier=_frames_of(self._lead_in), later=_frames_of(passed)):
            lead_in, self._lead_in = self._lead_in, []
            begun = _first(lead_in, lambda view: not debouncer.shows(self._prediction_of(view)))
            ended = _first(passed, lambda view: not same_answer(self._prediction_of(view), before))
            earlier, later = _frames_of(lead_in[begun:]), _frames_of(passed[:ended])
            event = debouncer.lengthen(earlier=earlier, later=later)
        else:
            # Where the scene changed in one step, its frames are known without the model.
            ended = _first(passed, lambda view: self._classifier.reused(view) is now)
            debouncer.count(_frames_of(passed[:ended]), before)
            if debouncer.shows(before):
                self._lead_in = passed[:ended]
        debouncer.count(_frames_of(passed[ended:]), now)
        return event

    def _prediction_of(self, view: FrameView) -> Prediction:
        return self._classifier.reused(view) or self._classifier.predict(view)


def _first(views: Sequence[FrameView], holds: Callable[[FrameView], bool]) -> int:
    """Where that begins to hold, found by halving. It is the length if it never does."""
    return bisect_left(views, True, key=holds)


def _frames_of(views: Sequence[FrameView]) -> list[Frame]:
    return [view.frame for view in views]
