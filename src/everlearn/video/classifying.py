"""Giving a frame a prediction: an earlier frame's if the scene is the same, or else a new one."""

import math
import zlib
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from everlearn.images.checking import is_blank
from everlearn.images.reader import Reader
from everlearn.images.sources import Pixels
from everlearn.images.views import WHOLE_FRAME, Region
from everlearn.results import Prediction
from everlearn.video.decoding import FRAME_INTERVAL, DecodedFrame, VideoFault
from everlearn.video.frames import HEADROOM, Frame, frame_pixels, region_pixels, thumbnail
from everlearn.video.motion import SIDE, ChangeDetector, is_same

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
    predict: Callable[[Any, Region | None], Prediction]
    """Predicts one image, with its best classes as `top`. A region replaces the reader's."""


@dataclass(frozen=True)
class FrameView:
    """A frame as one model sees it."""

    frame: Frame
    model: FrameModel
    thumbnail: Pixels
    region: Region | None = None
    """In place of the model's, if the image has been cut to that."""

    @cached_property
    def image(self) -> Any:
        """In a form that the model takes. Most frames never need it."""
        return _image_of(self.frame, self.model.reader.size, self.model.reader.region)

    def reduced(self) -> "FrameView":
        """A form to keep. A decoder's own frame may take many megabytes."""
        image, reader = self.frame.image, self.model.reader
        # A wide region's pixels would take about as much.
        if not isinstance(image, DecodedFrame) or image.nbytes < 6 * (HEADROOM * reader.size) ** 2:
            return self
        pixels = region_pixels(image, reader.size, reader.region)
        return replace(self, frame=replace(self.frame, image=pixels), region=WHOLE_FRAME)


class _Pass(NamedTuple):
    time: float
    thumbnail: Pixels
    prediction: Prediction


class FrameClassifier:
    """Remembers the model's last passes, and knows when a frame shows the same as one of those."""

    def __init__(
        self, current_model: Callable[[], FrameModel], runner: Executor | None = None
    ) -> None:
        """With a `runner`, the model runs there."""
        self._current_model = current_model
        self._runner = runner
        self._freeze = _FreezeDetector()
        self._model: FrameModel | None = None
        self._changes = ChangeDetector()
        self._passes = deque[_Pass](maxlen=MOST_REUSED)
        """Comparing with these, and not with the frame before, catches a slow change too."""
        self._time = 0.0

    def view_of(self, frame: Frame) -> FrameView:
        """Take in each frame. Raises `VideoFault` or `UnreadableImage` if it has no picture."""
        if frame.fault:
            raise VideoFault(frame.fault)
        if (model := self._current_model()) is not self._model:
            self._model = model
            self._passes.clear()
        reader = model.reader
        small = thumbnail(_subsampled(_image_of(frame, SIDE, reader.region), reader), reader, SIDE)
        view = FrameView(frame, model, small)
        if frame.live and isinstance(frame.image, DecodedFrame) and self._freeze.is_frozen(view):
            raise VideoFault(FROZEN)
        self._changes.follow(small)
        # Frames that are only counted stand for an interval each, however fast they are given.
        self._time = frame.time if frame.timed else self._time + FRAME_INTERVAL
        return view

    def reused(self, view: FrameView) -> Prediction | None:
        """The prediction for a recent frame which showed the same."""
        for earlier in reversed(self._passes):
            is_recent = self._time - earlier.time < REUSED_SECONDS
            is_alike = self._changes.is_alike if is_recent else is_same
            if is_alike(earlier.thumbnail, view.thumbnail):
                return earlier.prediction
        return None

    def predict(self, view: FrameView) -> Prediction:
        """Run the model."""
        if self._runner:
            prediction = self._runner.submit(view.model.predict, view.image, view.region).result()
        else:
            prediction = view.model.predict(view.image, view.region)
        if view.model is self._model:  # it may have been kept from before a change
            self._passes.append(_Pass(self._time, view.thumbnail, prediction))
        return prediction


class _FreezeDetector:
    """Notices a camera that keeps sending the very same picture, without a sensor's noise."""

    def __init__(self) -> None:
        self._checksums = 0, 0
        self._same_since = 0.0

    def is_frozen(self, view: FrameView) -> bool:
        frame, small = view.frame, view.thumbnail
        coarse, fine = zlib.crc32(small.tobytes()), 0
        # Noise shows only with some light, and only in frames that are each coded whole. Between
        # its keyframes, H.264 gives a still scene the very same pixels as a frozen one.
        may_be = frame.image.av_frame.key_frame and not is_blank(small)
        if may_be and coarse == self._checksums[0]:
            fine = zlib.crc32(view.image.data)
        if not may_be or (coarse, fine) != self._checksums:
            self._checksums = coarse, fine
            self._same_since = frame.time
        return frame.time - self._same_since > FROZEN_SECONDS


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
