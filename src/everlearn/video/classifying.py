"""Giving each frame a prediction, with as few passes of the model as will do."""

import math
import zlib
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from everlearn.images.checking import is_blank
from everlearn.images.formats import UnreadableImage
from everlearn.images.reader import Reader
from everlearn.images.sources import Pixels
from everlearn.images.views import WHOLE_FRAME, Region
from everlearn.results import Prediction
from everlearn.video.decoding import FRAME_INTERVAL, DecodedFrame, VideoFault
from everlearn.video.frames import Frame, frame_pixels, thumbnail
from everlearn.video.motion import SIDE, ChangeDetector, is_same
from everlearn.video.saving import UnsureFrames

# The least time between passes while things move. No answer that is shorter becomes an event.
MOVING_SECONDS = 0.4
# A change that passes for light or flutter is looked at after this long, in case it is more.
REUSED_SECONDS = 5
MOST_REUSED = 4
# A real sensor's noise changes some pixel within this time.
FROZEN_SECONDS = 60
FROZEN = "the picture has frozen"


@dataclass(frozen=True)
class FrameModel:
    """What a watch needs of a model."""

    reader: Reader
    predict: Callable[[Any], Prediction]
    """Predicts one image, with its best classes as `top`."""


class _Pass(NamedTuple):
    time: float
    thumbnail: Pixels
    prediction: Prediction


class FrameClassifier:
    """Runs the model when the scene has changed, and not for every frame while it goes on so."""

    def __init__(
        self,
        current_model: Callable[[], FrameModel],
        unsure: UnsureFrames | None,
        runner: Executor | None = None,
    ) -> None:
        """With a `runner`, the model runs there."""
        self._current_model = current_model
        self._unsure = unsure
        self._runner = runner
        self._freeze = _FreezeDetector()
        self._model: FrameModel | None = None
        self._changes = ChangeDetector()
        self._passes = deque[_Pass](maxlen=MOST_REUSED)
        """Comparing with these, and not with the frame before, catches a slow change too."""
        self._latest: Prediction | None = None
        self._time = 0.0

    def classify(self, frame: Frame, is_decisive: Callable[[Prediction], bool]) -> Prediction:
        """`is_decisive` says whether a prediction for this frame would change the answer."""
        if frame.fault:
            return no_answer(frame.fault)
        if (model := self._current_model()) is not self._model:
            self._model = model
            self._passes.clear()
        try:
            return self._classify(frame, model, is_decisive)
        except VideoFault as fault:
            return no_answer(str(fault))
        except UnreadableImage as error:
            return no_answer(error.reason)

    def _classify(
        self, frame: Frame, model: FrameModel, is_decisive: Callable[[Prediction], bool]
    ) -> Prediction:
        reader = model.reader
        image = cache(partial(_image_of, frame, reader.size, reader.region))  # most never need it
        small = thumbnail(_subsampled(_image_of(frame, SIDE, reader.region), reader), reader, SIDE)
        is_streamed = frame.live and isinstance(frame.image, DecodedFrame)
        if is_streamed and self._freeze.is_frozen(frame, small, image):
            return no_answer(FROZEN)
        self._changes.follow(small)

        # Frames that are only counted stand for an interval each, however fast they are given.
        self._time = frame.time if frame.timed else self._time + FRAME_INTERVAL
        prediction = self._reused(small)
        if prediction is None:
            if self._latest and self._is_too_soon(frame) and not is_decisive(self._latest):
                return self._latest
            prediction = self._predict(model, image())
            self._passes.append(_Pass(self._time, small, prediction))
        self._latest = prediction
        # A still scene is offered again, as it may have settled too soon after the last save.
        if self._unsure:
            self._unsure.offer(image, prediction, frame.time)
        return prediction

    def _is_too_soon(self, frame: Frame) -> bool:
        """Frames that are only counted may be any time apart, so none of those is passed over."""
        last_time = self._passes[-1].time if self._passes else -math.inf
        return frame.timed and frame.time - last_time < MOVING_SECONDS

    def _reused(self, small: Pixels) -> Prediction | None:
        """That of a recent frame which showed the same."""
        for earlier in reversed(self._passes):
            is_recent = self._time - earlier.time < REUSED_SECONDS
            is_alike = self._changes.is_alike if is_recent else is_same
            if is_alike(earlier.thumbnail, small):
                return earlier.prediction
        return None

    def _predict(self, model: FrameModel, image: Any) -> Prediction:
        if self._runner:
            return self._runner.submit(model.predict, image).result()
        return model.predict(image)


class _FreezeDetector:
    """Notices a camera that keeps sending the very same picture, without a sensor's noise."""

    def __init__(self) -> None:
        self._checksums = 0, 0
        self._same_since = 0.0

    def is_frozen(self, frame: Frame, small: Pixels, pixels: Callable[[], Pixels]) -> bool:
        coarse, fine = zlib.crc32(small.tobytes()), 0
        # Noise shows only with some light, and only in frames that are each coded whole. Between
        # its keyframes, H.264 gives a still scene the very same pixels as a frozen one.
        may_be = frame.image.av_frame.key_frame and not is_blank(small)
        if may_be and coarse == self._checksums[0]:
            fine = zlib.crc32(pixels().data)
        if not may_be or (coarse, fine) != self._checksums:
            self._checksums = coarse, fine
            self._same_since = frame.time
        return frame.time - self._same_since > FROZEN_SECONDS


def no_answer(reason: str) -> Prediction:
    return Prediction(path=None, label=None, score=None, error=reason)


def _image_of(frame: Frame, size: int, region: Region | None) -> Any:
    """In a form that a model takes, and large enough for a view of that size."""
    image = frame.image
    return frame_pixels(image, size, region) if isinstance(image, DecodedFrame) else image


def _subsampled(image: Any, reader: Reader) -> Any:
    """A large image with most pixels left out, as reading them all would cost a tenth of a pass."""
    if isinstance(image, np.ndarray):
        height, width = image.shape[:2]
    elif isinstance(image, Image.Image) and not image.format:  # a file's may have yet to be turned
        width, height = image.size
    else:
        return image
    left, top, right, bottom = reader.region or WHOLE_FRAME
    shorter_side = min(width * (right - left), height * (bottom - top))
    # Four by four pixels are left for each of the thumbnail's, to average out their noise.
    step = math.floor(shorter_side / (4 * SIDE))
    if step < 2:
        return image
    if isinstance(image, np.ndarray):
        return image[::step, ::step]
    return image.resize((width // step, height // step), Image.Resampling.NEAREST)
