"""Predictions for uploaded images, with where the model looked."""

import io
import math
from collections import defaultdict, deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import IO, NamedTuple

from fastapi import HTTPException

from everlearn.errors import EverlearnError
from everlearn.images.decode import decode, decoding_bytes
from everlearn.images.opening import UnreadableImage
from everlearn.images.views import Crop, Region, Views, within
from everlearn.loaded import LoadedModel
from everlearn.predicting import Choice, predict
from everlearn.results import Prediction
from everlearn.runtime.runtime import computing
from everlearn.runtime.units import MIB
from everlearn.serve.served import Served

MOST_DECODING_BYTES = 512 * MIB
MOST_IMAGE_BYTES = 32 * 10**6
MOST_TOGETHER = 16

Images = list[tuple[str | None, bytes]]
"""Each with the client's name for it."""


@dataclass(frozen=True)
class Attention:
    box: list[float]
    """Left, top, right and bottom of what the model sees, as shares of the upright image."""
    patches: list[list[float]]
    """Rows of patches within it, from 0 to 1."""


@dataclass(frozen=True)
class Seen(Prediction):
    attention: Attention | None = None


@dataclass(frozen=True)
class Predictions:
    predictions: list[Seen]
    version: str
    """Of the model that gave them all."""


class Question(NamedTuple):
    top: int | None
    among: tuple[str, ...] | None
    region: Region | None
    attention: bool


class _Request(NamedTuple):
    images: Images
    question: Question
    future: "Future[Predictions]"


class Answerer:
    """Requests that wait with one question are answered together, which uses the cores better."""

    def __init__(self, served: Served) -> None:
        # One thread, since each that has run a pass keeps buffers of its own.
        self._served, self._worker = served, ThreadPoolExecutor(1, "everlearn-predict")
        self._waiting = deque[_Request]()

    def submit(self, images: Images, question: Question) -> "Future[Predictions]":
        self._waiting.append(request := _Request(images, question, Future()))
        self._worker.submit(self._answer_waiting)
        return request.future

    def _answer_waiting(self) -> None:
        alike, images = defaultdict[Question, list[_Request]](list), 0
        while self._waiting and images < MOST_TOGETHER:
            if (request := self._waiting.popleft()).future.set_running_or_notify_cancel():
                alike[request.question].append(request)
                images += len(request.images)
        for question, requests in alike.items():
            self._answer(requests, question)

    def _answer(self, requests: list[_Request], question: Question) -> None:
        try:
            loaded = self._served.current().within(question.region)
            found = iter(_seen(loaded, [at for each in requests for at in each.images], question))
        except Exception as error:
            if len(requests) == 1:
                requests[0].future.set_exception(error)
                return
            for each in requests:  # so that one's fault is not the others'
                self._answer([each], question)
            return
        for each in requests:
            seen = [replace(next(found), path=name) for name, _ in each.images]
            each.future.set_result(Predictions(seen, loaded.version))


def require_decodable(name: str | None, content: IO[bytes]) -> None:
    """A small file can hold a vast picture. One that cannot be read is reported in its turn."""
    data = content.read(MOST_IMAGE_BYTES + 1)
    content.seek(0)
    try:
        needed = decoding_bytes(data, Views(), 224, training=True)
    except UnreadableImage:
        needed = 0
    if len(data) > MOST_IMAGE_BYTES or needed > MOST_DECODING_BYTES:
        raise HTTPException(413, f"{name or 'That'} is too large a picture. Make it smaller.")


def _seen(loaded: LoadedModel, images: Images, question: Question) -> list[Seen]:
    for name, data in images:
        require_decodable(name, io.BytesIO(data))
    if not loaded.classes:
        raise EverlearnError("The model knows no classes yet. Teach it one first.")
    files, (top, among, _, attention) = [data for _, data in images], question
    if attention:
        choice = Choice(loaded.classes, top=top, among=among)
        return [_attending(loaded, data, choice) for data in files]
    return [Seen(**vars(each)) for each in predict(loaded, files, top=top, among=among)]


@computing()
def _attending(loaded: LoadedModel, data: bytes, choice: Choice) -> Seen:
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
    [prediction] = choice.predictions(classifier.head.answer(tokens))
    if scores is None:  # merged patches have no place
        return Seen(**vars(prediction))
    shares = (scores / max(scores.max(), 1e-30)).reshape(math.isqrt(len(scores)), -1)
    return Seen(**vars(prediction), attention=Attention(box, shares.tolist()))
