"""Steady answers from a camera: one event for each change."""

import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from everlearn.images.checking import is_blank
from everlearn.images.formats import UnreadableImage
from everlearn.images.reader import Reader
from everlearn.images.sources import Pixels
from everlearn.images.views import WHOLE_FRAME
from everlearn.results import Event, Prediction
from everlearn.video.decoding import SECONDS_APART, DecodedFrame, VideoFault
from everlearn.video.frames import SIDE, Frame, picture, thumbnail
from everlearn.video.saving import UnsureFrames
from everlearn.video.sources import Watchable, open_source

# The scene has changed once any pixel of its thumbnail is this many levels off.
CHANGED = 6
# Another answer must last so many looks and seconds. A thing that is only half in view looks
# unknown, so a change to or from "unknown" takes longer.
LOOKS, SECONDS, UNKNOWN_SLOWER = 3, 0.4, 2.5
# Where frames are few, as when a phone records only what changes, this long is enough alone.
LONG_SECONDS = 1
# While the shown answer still scores this much, the other's lead in score, times the seconds that
# it lasts, must add up as well. So a near tie does not flicker, and a steady lead wins in the end.
STILL_LIKELY, LEAD_SECONDS = 0.3, 0.25
# A real sensor's noise changes some pixel within this time.
FROZEN_SECONDS = 60
FROZEN = "the picture has frozen"

State = tuple[bool, str | None]
"""Whether an answer is unknown, and otherwise its label."""


@dataclass(frozen=True)
class FrameModel:
    """What a watch needs of a model."""

    reader: Reader
    predict: Callable[[Any], Prediction]
    """Predicts one image, with its two best classes as `top`."""


def watch(
    source: Watchable,
    current_model: Callable[[], FrameModel],
    unsure: UnsureFrames | None = None,
    trust: Path | None = None,
) -> Generator[Event, None, None]:
    """`current_model` gives the very same object for as long as the model has not changed."""
    return _events(open_source(source, trust), FrameClassifier(current_model, unsure))


def _events(
    feed: Generator[Frame, None, None], eye: "FrameClassifier"
) -> Generator[Event, None, None]:
    steady = Debouncer()
    with closing(feed):
        for look in feed:
            if event := steady.after(look, eye.answer(look)):
                yield event


class FrameClassifier:
    """Answers for each look, running the backbone only if the scene or the model has changed."""

    def __init__(self, current: Callable[[], FrameModel], unsure: UnsureFrames | None) -> None:
        self._current, self._unsure = current, unsure
        self._last: tuple[FrameModel, Pixels, Prediction] | None = None
        """Of the last frame that was answered. Comparing with that one catches a slow change."""
        self._checksum, self._since = 0, 0.0

    def answer(self, look: Frame) -> Prediction:
        if look.fault:
            return _fault(look.fault)
        model = self._current()
        reader = model.reader
        image = look.frame
        try:
            if isinstance(image, DecodedFrame):
                image = picture(image, reader.size, reader.region)
            if look.live and self._is_frozen(look, image):
                return _fault(FROZEN)
            small = thumbnail(_thinned(image, reader), reader)
        except VideoFault as fault:
            return _fault(str(fault))
        except UnreadableImage as error:
            return _fault(error.reason)
        last = self._last
        if not last or last[0] is not model or abs(small.astype(int) - last[1]).max() >= CHANGED:
            self._last = last = model, small, model.predict(image)
        found = last[2]
        if self._unsure:  # a still scene too, as it may have settled too soon after the last save
            self._unsure.consider(image, found, look.time)
        return found

    def _is_frozen(self, look: Frame, pixels: Pixels) -> bool:
        """Only frames that are each coded whole keep a sensor's noise, and only with some light.

        Between its keyframes, H.264 gives a still scene the very same pixels as a frozen one.
        """
        checksum = zlib.crc32(pixels.data)
        if checksum != self._checksum or not look.frame.decoded.key_frame or is_blank(pixels):
            self._checksum, self._since = checksum, look.time
        return look.time - self._since > FROZEN_SECONDS


class _Sighting(NamedTuple):
    time: float
    seconds: float
    """How much of the time it speaks for."""
    state: State
    lead: float


class Debouncer:
    """Holds an answer until others have taken its place for a while."""

    def __init__(self) -> None:
        self._shown: Prediction | None = None
        self._others: list[_Sighting] = []
        """The looks since the shown answer was last seen."""

    def after(self, look: Frame, found: Prediction) -> Event | None:
        shown = self._shown
        if shown and _state(shown) == _state(found):
            self._others.clear()
            return None
        seconds = max(look.lasts, SECONDS_APART)
        self._others.append(_Sighting(look.time, seconds, _state(found), _lead(found, shown)))
        start = look.time
        # The first answer, and a fault or the end of one, are told at once.
        if shown and not (found.error or shown.error):
            slower = UNKNOWN_SLOWER if found.unknown or shown.unknown else 1
            # The commonest may already be over, as "unknown" is once a thing has come into view.
            if not self._have_lasted(look, slower) or self._commonest() != _state(found):
                return None
            start = self._start_of(_state(found))
        self._shown, self._others = found, []
        return Event(round(start, 3), found.label, found.score, found.unknown, found.error)

    def _have_lasted(self, look: Frame, slower: float) -> bool:
        if sum(each.lead * each.seconds for each in self._others) < LEAD_SECONDS:
            return False
        often, seconds = len(self._others) >= LOOKS * slower, look.time - self._others[0].time
        if not look.timed:
            return often
        return (often and seconds >= SECONDS * slower) or (
            seconds + look.lasts >= LONG_SECONDS * slower
        )

    def _commonest(self) -> State:
        seconds = defaultdict[State, float](float)
        for each in self._others:
            seconds[each.state] += each.seconds
        return max(seconds, key=seconds.__getitem__)

    def _start_of(self, state: State) -> float:
        """The time from which it leads the rest by most, so that an early glimpse is not it."""
        latest_first = self._others[::-1]
        leads = accumulate(at.seconds if at.state == state else -at.seconds for at in latest_first)
        return latest_first[int(np.argmax(list(leads)))].time


def _state(found: Prediction) -> State:
    return found.unknown, None if found.unknown else found.label


def _lead(found: Prediction, shown: Prediction | None) -> float:
    """Over the shown answer, if that is a close second, and otherwise 1."""
    if shown and not (shown.unknown or found.unknown) and found.top:
        best, second = found.top[0], found.top[-1]
        if second.label == shown.label and second.score >= STILL_LIKELY:
            return best.score - second.score
    return 1


def _fault(reason: str) -> Prediction:
    return Prediction(None, None, None, error=reason)


def _thinned(image: Any, reader: Reader) -> Any:
    """A large frame with most pixels left out, as reading it all would cost a tenth of a pass."""
    if not isinstance(image, np.ndarray | Image.Image):
        return image
    left, top, right, bottom = reader.region or WHOLE_FRAME
    height, width = np.shape(image)[:2] if isinstance(image, np.ndarray) else image.size[::-1]
    step = math.floor(min(width * (right - left), height * (bottom - top)) / (6 * SIDE))
    if step < 2 or getattr(image, "format", None):  # one from a file may have yet to be turned
        return image
    if isinstance(image, np.ndarray):
        return image[::step, ::step]
    return image.resize((width // step, height // step), Image.Resampling.NEAREST)
