"""Answering `/predict`: in batches, within the memory cap, and with where the model looked."""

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

import numpy as np
from fastapi import HTTPException
from PIL import Image

from everlearn.core.loaded_model import LoadedModel
from everlearn.core.predict import ClassSelector, predict
from everlearn.errors import EverlearnError
from everlearn.images.decode import decode, decoding_bytes
from everlearn.images.formats import UnreadableImage, is_still
from everlearn.images.views import Crop, Region, Views, view_of_region
from everlearn.results import Prediction
from everlearn.runtime.memory import ShortOfMemory
from everlearn.runtime.runtime import computing
from everlearn.runtime.units import MIB, format_bytes
from everlearn.serve.served import ServedModel
from everlearn.stats.head import StatisticsHead

MOST_DECODING_BYTES = 512 * MIB
MOST_IMAGE_BYTES = 32 * 10**6
# Waiting requests are taken until they have this many images.
BATCH_IMAGES = 16
# How far ahead room is found for a body that does not declare its length.
STEP_BYTES = MIB

log = logging.getLogger(__name__)

UploadedImages = list[tuple[str | None, bytes]]
"""The client's name for each image, and its file's bytes."""


# These three names are part of /openapi.json, and their docstrings would be too.
@dataclass(frozen=True)
class Attention:
    box: list[float]
    """Left, top, right and bottom of what the model sees, as shares of the upright image."""
    patches: list[list[float]]
    """How much each patch of the box counted in the answer, row by row, from 0 to 1."""


@dataclass(frozen=True)
class Seen(Prediction):
    attention: Attention | None = None


@dataclass(frozen=True)
class Predictions:
    predictions: list[Seen]
    version: str
    """The version of the model that gave them all."""


class PredictOptions(NamedTuple):
    """A request's options. Only requests with the same ones can share a batch."""

    top: int | None
    among: tuple[str, ...] | None
    region: Region | None
    attention: bool


class _Request(NamedTuple):
    images: UploadedImages
    question: PredictOptions
    future: "Future[Predictions]"


class PredictionBatcher:
    """Answers requests on one thread. Those that wait go together, which uses the cores better."""

    def __init__(self, served: ServedModel) -> None:
        self._served = served
        # One thread, since each that has run a pass keeps buffers of its own.
        self._worker = ThreadPoolExecutor(1, "everlearn-predict")
        self._waiting: deque[_Request] = deque()
        self._promised: dict[object, int] = {}
        """For each body on its way, the bytes that were allowed and have not come yet."""
        self._problem: str | None = None

    async def check(self) -> None:
        """Find out whether there is the memory to answer at all."""
        await self._between_passes(self._check_memory)

    async def problem(self) -> str | None:
        """Why no image at all can be answered. It is found at the start, or by a refusal."""
        if self._problem:
            await self.check()
        return self._problem

    async def within_cap(
        self, chunks: AsyncIterator[bytes], declared: int
    ) -> AsyncGenerator[bytes, None]:
        """A body's chunks, which are refused before they would take the process over its cap."""
        key = object()
        received = allowed = 0
        try:
            async for chunk in chunks:
                received += len(chunk)
                if received > allowed:
                    allowed = declared or received + STEP_BYTES
                    self._promised[key] = allowed - received
                    await self._between_passes(partial(self._require_room, allowed))
                self._promised[key] = allowed - received
                yield chunk
        finally:
            self._promised.pop(key, None)

    def submit(self, images: UploadedImages, question: PredictOptions) -> "Future[Predictions]":
        request = _Request(images, question, Future())
        self._waiting.append(request)
        self._worker.submit(self._answer_waiting)
        return request.future

    async def _between_passes(self, work: Callable[[], None]) -> None:
        """Run it on the worker, where no pass of the model distorts the memory in use."""
        await asyncio.wrap_future(self._worker.submit(work))

    def _check_memory(self) -> None:
        loaded = self._served.current()
        try:
            with computing():
                loaded.method.classifier.encoder.plan(1, loaded.reader.waiting_bytes)
            self._problem = None
        except EverlearnError as error:
            if not self._problem:
                log.warning("This server cannot answer. %s", error)
            self._problem = f"The server cannot answer. {error}"

    def _require_room(self, body_bytes: int, decoder_bytes: int = 0) -> None:
        """Refuse with 413 what could never fit the cap, and with 429 what does not fit now."""
        runtime = self._served.current().runtime
        if runtime.memory.cap is None:
            return
        needed = body_bytes + decoder_bytes
        room = runtime.memory.idle_room()
        if needed > room:
            self._check_memory()
            if self._problem:
                raise EverlearnError(self._problem)
            raise HTTPException(
                413,
                f"That needs {format_bytes(needed)} or more, and the server's --memory leaves "
                f"{format_bytes(room)}. Send smaller or fewer images, or raise the cap.",
            )
        promised = sum(self._promised.copy().values())  # a copy, as the event loop changes it
        try:
            runtime.memory.require_room(decoder_bytes + promised)
        except EverlearnError as error:
            self._check_memory()
            raise ShortOfMemory(
                self._problem or "The server is short of memory for now. Try again."
            ) from error

    def _answer_waiting(self) -> None:
        batches: defaultdict[PredictOptions, list[_Request]] = defaultdict(list)
        image_count = 0
        while self._waiting and image_count < BATCH_IMAGES:
            request = self._waiting.popleft()
            if request.future.set_running_or_notify_cancel():
                batches[request.question].append(request)
                image_count += len(request.images)
        for question, requests in batches.items():
            self._answer_batch(requests, question)

    def _answer_batch(self, requests: list[_Request], question: PredictOptions) -> None:
        try:
            loaded = self._served.current().within(question.region)
            predictions = iter(self._predict(loaded, requests, question))
        except Exception as error:
            if len(requests) > 1:
                for request in requests:  # each alone, so that one's fault is not the others'
                    self._answer_batch([request], question)
                return
            if isinstance(error, ShortOfMemory):
                self._check_memory()
            requests[0].future.set_exception(error)
            return
        for request in requests:
            named = [replace(next(predictions), path=name) for name, _ in request.images]
            request.future.set_result(Predictions(named, loaded.version))

    def _predict(
        self, loaded: LoadedModel, requests: list[_Request], question: PredictOptions
    ) -> list[Seen]:
        images = [image for request in requests for image in request.images]
        for name, data in images:
            require_decodable(name, data)
        if not loaded.classes:
            raise EverlearnError("The model knows no classes yet. Teach it one first.")
        files = [data for _, data in images]
        if loaded.runtime.memory.cap is not None:
            self._require_room(sum(map(len, files)), loaded.reader.memory(files, training=False))
        if question.attention:
            choice = ClassSelector(loaded.classes, top=question.top, among=question.among)
            return [_predict_with_attention(loaded, data, choice) for data in files]
        predictions = predict(loaded, files, top=question.top, among=question.among)
        return [Seen(**vars(prediction)) for prediction in predictions]


def require_decodable(name: str | None, source: bytes | Path) -> None:
    """Refuse an image that would take too much memory to decode, as a small file may."""
    too_large = HTTPException(413, f"{name or 'That'} is too large a picture. Make it smaller.")
    # Some decoders read an image's file whole. A clip is read a frame at a time.
    if isinstance(source, Path) and source.stat().st_size > MOST_IMAGE_BYTES and is_still(source):
        raise too_large
    try:
        needed = decoding_bytes(source, Views(), 224, training=True)
    except UnreadableImage:
        return  # which is reported in its turn
    if needed > MOST_DECODING_BYTES:
        raise too_large


@computing()
def _predict_with_attention(loaded: LoadedModel, data: bytes, choice: ClassSelector) -> Seen:
    classifier = loaded.method.classifier
    reader = loaded.reader
    test_view = view_of_region(reader.region, partial(reader.views.for_testing, reader.size))
    box: list[float] = []

    def view(width: int, height: int) -> Crop:
        """The test view. Its box is noted here, as only the decoder knows the upright size."""
        crop = test_view(width, height)
        left, top, right, bottom = crop.box
        box.extend([left / width, top / height, right / width, bottom / height])
        return crop

    classifier.plan(1, reader.memory([data], training=False))  # refuses what would not fit
    try:
        pixels = decode(data, view, reader.size, reader.levels)
        tokens, scores = classifier.encoder.attend(pixels)
    except UnreadableImage as error:
        return Seen(path=None, label=None, score=None, error=error.reason)
    answers = classifier.head.answer(tokens)
    [prediction] = choice.predictions(answers)
    if scores is None:  # patches that were merged have no one place in the image
        return Seen(**vars(prediction))
    side = math.isqrt(len(scores))
    grid = scores.reshape(side, side)
    if isinstance(head := classifier.head, StatisticsHead):
        ranked = choice.ranked(answers.logits[0])[:2]
        places = head.deciding_places(tokens, ranked[0], ranked[-1], unknown=prediction.unknown)
        if places is not None:
            coarse = Image.fromarray(places.reshape(math.isqrt(len(places)), -1))
            grid = np.asarray(coarse.resize((side, side), Image.Resampling.BILINEAR))
    shares = grid / max(grid.max(), 1e-30)
    return Seen(**vars(prediction), attention=Attention(box, shares.tolist()))
