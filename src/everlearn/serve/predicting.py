"""Predictions for uploaded images, with where the model looked."""

import asyncio
import logging
import math
from collections import defaultdict, deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from fastapi import HTTPException

from everlearn.core.loaded_model import LoadedModel
from everlearn.core.predict import Choice, predict
from everlearn.errors import EverlearnError
from everlearn.images.decode import decode, decoding_bytes
from everlearn.images.formats import UnreadableImage, is_still
from everlearn.images.views import Crop, Region, Views, view_of_region
from everlearn.results import Prediction
from everlearn.runtime.memory import ShortOfMemory
from everlearn.runtime.runtime import computing
from everlearn.runtime.units import MIB, format_bytes
from everlearn.serve.served import Served

MOST_DECODING_BYTES = 512 * MIB
MOST_IMAGE_BYTES = 32 * 10**6
MOST_TOGETHER = 16
# How far ahead room is found for a body that does not declare its length.
STEP_BYTES = MIB

log = logging.getLogger(__name__)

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


class PredictionBatcher:
    """Requests that wait with one question are answered together, which uses the cores better."""

    def __init__(self, served: Served) -> None:
        # One thread, since each that has run a pass keeps buffers of its own.
        self._served, self._worker = served, ThreadPoolExecutor(1, "everlearn-predict")
        self._waiting = deque[_Request]()
        self._promised: dict[object, int] = {}
        """For each body on its way, the bytes that were allowed and have not come yet."""
        self._problem: str | None = None

    async def check(self) -> None:
        """Find out whether there is the memory to answer at all."""
        await self._between_passes(self._check)

    async def problem(self) -> str | None:
        """Why it cannot answer for any image. It is found at the start, and by a refusal."""
        if self._problem:
            await self.check()
        return self._problem

    async def within_cap(
        self, chunks: AsyncIterator[bytes], declared: int
    ) -> AsyncGenerator[bytes, None]:
        """A body, which is refused before it would take the process over its cap."""
        key, received, allowed = object(), 0, 0
        try:
            async for chunk in chunks:
                received += len(chunk)
                if received > allowed:
                    allowed = declared or received + STEP_BYTES
                    self._promised[key] = allowed - received
                    await self._between_passes(partial(self._require_room, allowed, 0))
                self._promised[key] = allowed - received
                yield chunk
        finally:
            self._promised.pop(key, None)

    def submit(self, images: Images, question: Question) -> "Future[Predictions]":
        self._waiting.append(request := _Request(images, question, Future()))
        self._worker.submit(self._answer_waiting)
        return request.future

    async def _between_passes(self, work: Callable[[], None]) -> None:
        await asyncio.wrap_future(self._worker.submit(work))

    def _check(self) -> None:
        loaded = self._served.current()
        try:
            with computing():
                loaded.method.classifier.encoder.plan(1, loaded.reader.waiting_bytes)
            self._problem = None
        except EverlearnError as error:
            if not self._problem:
                log.warning("This server cannot answer. %s", error)
            self._problem = f"The server cannot answer. {error}"

    def _require_room(self, bodies: int, decoding: int) -> None:
        """For bodies that are held or promised, and to decode their images."""
        runtime = self._served.current().runtime
        if runtime.memory.cap is None:
            return
        if (needed := bodies + decoding) > (room := runtime.memory.idle_room()):
            self._check()
            if self._problem:
                raise EverlearnError(self._problem)
            raise HTTPException(
                413,
                f"That needs {format_bytes(needed)} or more, and the server's --memory leaves "
                f"{format_bytes(room)}. Send smaller or fewer images, or raise the cap.",
            )
        try:
            runtime.memory.require_room(decoding + sum(self._promised.copy().values()))
        except EverlearnError as error:
            self._check()
            raise ShortOfMemory(
                self._problem or "The server is short of memory for now. Try again."
            ) from error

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
            found = iter(
                self._seen(loaded, [at for each in requests for at in each.images], question)
            )
        except Exception as error:
            if len(requests) == 1:
                if isinstance(error, ShortOfMemory):
                    self._check()
                requests[0].future.set_exception(error)
                return
            for each in requests:  # so that one's fault is not the others'
                self._answer([each], question)
            return
        for each in requests:
            seen = [replace(next(found), path=name) for name, _ in each.images]
            each.future.set_result(Predictions(seen, loaded.version))

    def _seen(self, loaded: LoadedModel, images: Images, question: Question) -> list[Seen]:
        for name, data in images:
            require_decodable(name, data)
        if not loaded.classes:
            raise EverlearnError("The model knows no classes yet. Teach it one first.")
        files, (top, among, _, attention) = [data for _, data in images], question
        if loaded.runtime.memory.cap is not None:
            self._require_room(sum(map(len, files)), loaded.reader.memory(files, training=False))
        if attention:
            choice = Choice(loaded.classes, top=top, among=among)
            return [_attending(loaded, data, choice) for data in files]
        return [Seen(**vars(each)) for each in predict(loaded, files, top=top, among=among)]


def require_decodable(name: str | None, source: bytes | Path) -> None:
    """A small file can hold a vast picture. One that cannot be read is reported in its turn."""
    too_large = HTTPException(413, f"{name or 'That'} is too large a picture. Make it smaller.")
    # Some decoders read an image's file whole. A clip is read a frame at a time.
    if isinstance(source, Path) and source.stat().st_size > MOST_IMAGE_BYTES and is_still(source):
        raise too_large
    try:
        needed = decoding_bytes(source, Views(), 224, training=True)
    except UnreadableImage:
        needed = 0
    if needed > MOST_DECODING_BYTES:
        raise too_large


@computing()
def _attending(loaded: LoadedModel, data: bytes, choice: Choice) -> Seen:
    classifier, reader, box = loaded.method.classifier, loaded.reader, list[float]()

    def view(width: int, height: int) -> Crop:
        crop = view_of_region(reader.region, partial(reader.views.for_testing, reader.size))(
            width, height
        )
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
