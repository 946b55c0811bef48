"""Predictions for uploaded images, with where the model looked."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import IO

from everlearn.images.decode import decode, decoding_bytes
from everlearn.images.opening import UnreadableImage
from everlearn.images.views import Crop, Views, within
from everlearn.loaded import LoadedModel
from everlearn.predicting import Choice, predict
from everlearn.results import Prediction
from everlearn.runtime.runtime import computing
from everlearn.runtime.units import MIB

MOST_DECODING_BYTES = 512 * MIB
MOST_IMAGE_BYTES = 32 * 10**6


@dataclass(frozen=True)
class Attention:
    box: list[float]
    """Left, top, right and bottom of what the model sees, as shares of the upright image."""
    patches: list[list[float]]
    """Rows of patches within it, from 0 to 1."""


@dataclass(frozen=True)
class Seen(Prediction):
    attention: Attention | None = None


def is_too_large(content: IO[bytes]) -> bool:
    """A small file can hold a vast picture. One that cannot be read is reported in its turn."""
    data = content.read(MOST_IMAGE_BYTES + 1)
    content.seek(0)
    try:
        needed = decoding_bytes(data, Views(), 224, training=True)
    except UnreadableImage:
        needed = 0
    return len(data) > MOST_IMAGE_BYTES or needed > MOST_DECODING_BYTES


def seen(loaded: LoadedModel, name: str | None, data: bytes, *, attention: bool) -> Seen:
    found = _attending(loaded, data) if attention else Seen(**vars(predict(loaded, [data])[0]))
    return replace(found, path=name)


@computing()
def _attending(loaded: LoadedModel, data: bytes) -> Seen:
    classifier, reader, box = loaded.method.classifier, loaded.reader, list[float]()

    def view(width: int, height: int) -> Crop:
        crop = within(reader.region, partial(reader.views.for_testing, reader.size))(width, height)
        box.extend(edge / side for edge, side in zip(crop.box, (width, height) * 2, strict=True))
        return crop

    classifier.plan(1, reader.memory([data], training=False))  # refuses what would not fit
    try:
        tokens, scores = classifier.encoder.attend(decode(data, view, reader.size, reader.levels))
    except UnreadableImage as error:
        return Seen(None, None, None, error=error.reason)
    choice = Choice(loaded.classes, top=None, among=None)
    [prediction] = choice.predictions(classifier.head.answer(tokens))
    if scores is None:  # merged patches have no place
        return Seen(**vars(prediction))
    shares = (scores / max(scores.max(), 1e-30)).reshape(math.isqrt(len(scores)), -1)
    return Seen(**vars(prediction), attention=Attention(box, shares.tolist()))
