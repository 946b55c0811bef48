"""Watching a source: an event for each change in the answer, from as few passes as will do.

While things move, the model runs about twice a second, so that any answer which lasts long enough
for an event is seen. The frames in between are skipped, and are looked at later only if they decide
whether an answer did last that long. An answer is taken to hold between two frames that have it.
"""

from bisect import bisect_left
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from everlearn.images.formats import UnreadableImage
from everlearn.results import Event, Prediction
from everlearn.video.classifying import FrameClassifier, FrameModel, FrameView
from everlearn.video.debouncing import DEBOUNCE_SECONDS, Answered, Debouncer, same_answer
from everlearn.video.decoding import FRAME_INTERVAL, VideoFault
from everlearn.video.frames import Frame
from everlearn.video.saving import UnsureFrames
from everlearn.video.sources import Watchable, open_source

# Frames may be skipped for this long after one was classified. Times are rounded.
SKIP_SECONDS = DEBOUNCE_SECONDS + FRAME_INTERVAL - 1e-3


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
        if (sight := watcher.finish()) and sight.event:
            yield sight.event

    return events()


class Sight(NamedTuple):
    """What was made of a frame that was classified."""

    frame: Frame
    answer: Prediction
    """The latest prediction that agrees with the last event."""
    agrees: bool
    """Whether it is this frame's own."""
    event: Event | None


class _Classified(NamedTuple):
    view: FrameView
    prediction: Prediction


class Watcher:
    """Chooses the frames to classify, and tells the debouncer of them and of those in between."""

    def __init__(
        self, classifier: FrameClassifier, debouncer: Debouncer, unsure: UnsureFrames | None
    ) -> None:
        self._classifier = classifier
        self._debouncer = debouncer
        self._unsure = unsure
        self._last: _Classified | None = None
        self._skipped: list[FrameView] = []
        """The frames since that one. All but the newest are reduced."""
        self._lead_in: list[FrameView] = []
        """Those that were skipped just before another answer was found. It may have begun there."""

    def see(self, frame: Frame) -> Sight | None:
        """Take in each frame. Gives None for one that is skipped."""
        try:
            view = self._classifier.view_of(frame)
            if self._skipped:
                self._skipped[-1] = self._skipped[-1].reduced()
            prediction = self._classifier.reused(view)
            if prediction is None and self._may_skip(view):
                self._skipped.append(view)
                return None
            return self._take(view, prediction or self._classifier.predict(view))
        except VideoFault as fault:
            return self.fail(frame, str(fault))
        except UnreadableImage as error:
            return self.fail(frame, error.reason)

    def finish(self) -> Sight | None:
        """At the end of a recording, an answer may have lasted long enough with skipped frames."""
        if self._skipped:
            view = self._skipped.pop()
            if (sight := self._take(view, self._classifier.predict(view))).event:
                return sight
        if self._last and self._debouncer.could_win(earlier=_frames_of(self._lead_in), later=[]):
            event = self._debouncer.recount(earlier=self._answers_of_lead_in(), later=[])
            return self._sight_of_last(event)
        return None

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
        self._last, self._skipped, self._lead_in = None, [], []

    def _may_skip(self, view: FrameView) -> bool:
        """Frames that are only counted may be any time apart, so none of those is skipped."""
        frame, last = view.frame, self._last
        if not frame.timed or last is None or last.view.model is not view.model:
            return False
        if max(frame.time - last.view.frame.time, frame.duration) >= SKIP_SECONDS:
            return False
        return not self._debouncer.would_win(later=[*_frames_of(self._skipped), frame])

    def _take(self, view: FrameView, prediction: Prediction) -> Sight:
        frame, debouncer = view.frame, self._debouncer
        if missed := self._count_skipped(prediction):
            sight = self._sight_of_last(missed)
            debouncer.count([frame], prediction)
        else:
            event = debouncer.update(frame, prediction)
            sight = Sight(frame, debouncer.shown, debouncer.shows(prediction), event)
        if sight.agrees:
            self._lead_in = []
        self._last = _Classified(view, prediction)
        # A still scene is offered again, as it may have settled too soon after the last save.
        if self._unsure:
            self._unsure.offer(lambda: view.image, prediction, frame.time)
        return sight

    def _count_skipped(self, now: Prediction) -> Event | None:
        """Tell the debouncer of those frames. Gives an event if the answer before `now` won."""
        if self._last is None:
            return None
        debouncer, before = self._debouncer, self._last.prediction
        skipped, self._skipped = self._skipped, []
        # Once the shown answer is back, it is the last chance for any that came in between.
        may_win = debouncer.could_win if debouncer.shows(now) else debouncer.would_win
        event = None
        if same_answer(before, now):
            ended = 0
        elif may_win(earlier=_frames_of(self._lead_in), later=_frames_of(skipped)):
            later = self._until_shown(skipped)
            event = debouncer.recount(earlier=self._answers_of_lead_in(), later=later)
            ended = len(later)
        else:
            # Between two rivals, these frames may decide which wins. Otherwise they are worth no
            # pass, though they are known without one where the scene changed in one step.
            are_rivals = not (debouncer.shows(before) or debouncer.shows(now))
            ended = _start_of(now, skipped, self._answer if are_rivals else self._classifier.reused)
            debouncer.count(_frames_of(skipped[:ended]), before)
            if debouncer.shows(before):
                self._lead_in = skipped[:ended]
        debouncer.count(_frames_of(skipped[ended:]), now)
        return event

    def _answers_of_lead_in(self) -> list[Answered]:
        lead_in, self._lead_in = self._lead_in, []
        return self._until_shown(lead_in[::-1])[::-1]

    def _until_shown(self, views: Sequence[FrameView]) -> list[Answered]:
        """Classify these frames in turn, up to the first that has the shown answer."""
        answered = ((view.frame, self._answer(view)) for view in views)
        return list(takewhile(lambda each: not self._debouncer.shows(each[1]), answered))

    def _answer(self, view: FrameView) -> Prediction:
        return self._classifier.reused(view) or self._classifier.predict(view)

    def _sight_of_last(self, event: Event | None) -> Sight:
        """An answer that is over already comes with the last frame that showed it."""
        assert self._last is not None
        return Sight(self._last.view.frame, self._debouncer.shown, event is not None, event)


def _start_of(
    answer: Prediction, views: Sequence[FrameView], find: Callable[[FrameView], Prediction | None]
) -> int:
    """The first of these from which on `find` gives that answer, by halving."""

    def has_begun(view: FrameView) -> bool:
        return (found := find(view)) is not None and same_answer(found, answer)

    return bisect_left(views, True, key=has_begun)


def _frames_of(views: Sequence[FrameView]) -> list[Frame]:
    return [view.frame for view in views]
