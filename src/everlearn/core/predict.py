"""Predicting and evaluating, alike for a learner and for an exported model."""

import logging
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Protocol

import numpy as np

from everlearn.errors import EverlearnError, require, whole_number
from everlearn.images.checking import report_skipped
from everlearn.images.find import Data, Images, Labels, find_images, find_labelled
from everlearn.images.reader import Reader
from everlearn.images.sources import ImageSource, LabelledImages, path_of
from everlearn.images.views import Region
from everlearn.model.model import Floats
from everlearn.names import MOST_CLASSES, known_names, require_no_twins
from everlearn.results import (
    Answers,
    Candidate,
    Evaluation,
    Event,
    OnProgress,
    Prediction,
    Skipped,
    no_progress,
)
from everlearn.runtime.files import stamp_of
from everlearn.runtime.iterators import stacked
from everlearn.runtime.runtime import computing
from everlearn.video.clips import with_frames
from everlearn.video.saving import MOST_KEPT, UnsureFrames
from everlearn.video.sources import Watchable
from everlearn.video.watching import FrameModel, watch

log = logging.getLogger(__name__)


class Answering(Protocol):
    """A model that never changes."""

    @property
    def classes(self) -> list[str]: ...

    @property
    def version(self) -> str | None: ...

    @property
    def reader(self) -> Reader: ...

    def within(self, region: object) -> "Answering":
        """The same, looking at that region if one is given."""

    def reopened(self, path: Path) -> "Answering":
        """What that file now holds."""

    def answers(
        self, images: Sequence[ImageSource], skipped: dict[int, Skipped]
    ) -> Iterator[Answers]:
        """For the images that can be read, in order. The others go in `skipped`, by their place."""

    def features(
        self, images: Sequence[ImageSource], skipped: dict[int, Skipped]
    ) -> Iterator[Floats]:
        """Likewise, what its head reads [B, F]."""


class Predicting:
    _loaded: Answering
    """Each call takes it once, since another thread may put a new one in its place."""
    _path: Path | None = None
    """The file that it was opened from."""
    _stamp: tuple[int, ...] = ()
    """Of that file, when it was last read or written here."""

    @property
    def classes(self) -> list[str]:
        """The known classes, in the order that they were first taught."""
        return list(self._loaded.classes)

    @property
    def version(self) -> str | None:
        """Names the model's state. Only an export of format 1 has none."""
        return self._loaded.version

    def predict(
        self,
        images: Images,
        *,
        top: int | None = None,
        among: Labels | None = None,
        region: Region | None = None,
        progress: OnProgress = no_progress,
    ) -> list[Prediction]:
        """A prediction for each path, bytes, PIL image, array or tensor, and each file in a folder.

        `top` adds that many of the best classes. `among` names the only classes to answer with.
        An image that cannot be read keeps its place, with `error` set and no label.
        """
        return predict(
            self._loaded.within(region),
            find_images(images),
            top=top,
            among=among,
            progress=progress,
        )

    @computing()
    def scores(self, images: Images, *, region: Region | None = None) -> Floats:
        """An array with a row for each image, and a column for each of `classes`."""
        model, sources, skipped = (
            self._loaded.within(region),
            find_images(images),
            dict[int, Skipped](),
        )
        _require_taught(model)
        return _whole((each.scores for each in model.answers(sources, skipped)), sources, skipped)

    @computing()
    def embed(self, images: Images, *, region: Region | None = None) -> Floats:
        """An array with a row for each image: the features that the model's head reads."""
        sources, skipped = find_images(images), dict[int, Skipped]()
        return _whole(self._loaded.within(region).features(sources, skipped), sources, skipped)

    def evaluate(
        self,
        data: Data,
        labels: Labels | None = None,
        *,
        top: int | None = None,
        region: Region | None = None,
        strict: bool = False,
        progress: OnProgress = no_progress,
    ) -> Evaluation:
        """Accuracy on labelled images, given as to `learn`. Classes are matched by name."""
        given = find_labelled(data, labels)
        return evaluate(
            self._loaded.within(region), given, top=top, strict=strict, progress=progress
        )

    def watch(
        self,
        source: Watchable,
        *,
        region: Region | None = None,
        among: Labels | None = None,
        save_unsure: str | os.PathLike[str] | None = None,
        keep: int = MOST_KEPT,
        trust: str | os.PathLike[str] | None = None,
    ) -> Generator[Event, None, None]:
        """An event for each change of the answer, in a clip, a stream, a camera or any frames.

        It takes up a change to the model, or to the file that it was opened from. `save_unsure` is
        a folder for the latest `keep` frames that were unknown or unsure. `trust` is a PEM file
        with the certificate of a camera that no authority has signed.
        """
        model = Followed(lambda: self._loaded, self._path, self._stamp, region=region, among=among)
        unsure = None if save_unsure is None else UnsureFrames(Path(save_unsure), keep)
        return watch(source, model.current, unsure, None if trust is None else Path(trust))


class Followed:
    """The latest of a program's own model and its file's, for a watch."""

    def __init__(
        self,
        own: Callable[[], Answering],
        path: Path | None,
        stamp: tuple[int, ...],
        *,
        region: object,
        among: object,
    ) -> None:
        """`stamp` is the file's from before it was read, so that no change goes unseen."""
        self._own, self._path, self._region = own, path, region
        self._among = list(among) if isinstance(among, Iterator) else among
        self._stamp, self._seen = stamp, own()
        latest = self._seen
        if path and stamp_of(path) != stamp:
            # Before `among` is checked, since it may name a class that only the file has.
            with suppress(EverlearnError):  # which the first look warns of
                self._stamp, latest = stamp_of(path), latest.reopened(path)
        self._adopt(latest)

    def current(self) -> FrameModel:
        try:
            if (own := self._own()) is not self._seen:
                self._seen = own
                self._adopt(own)
            elif self._path and (stamp := stamp_of(self._path)) != self._stamp:
                self._stamp = stamp
                self._adopt(self._model.reopened(self._path))
                log.info("Took up the changed %s.", self._path)
        except EverlearnError as error:
            log.warning("Watching with the model as it was. %s", error)
        return self._answerer

    def _adopt(self, whole: Answering) -> None:
        model, among = whole.within(self._region), self._among
        predict(model, [], among=among)  # which raises if it has no classes, or not those
        self._model = whole
        self._answerer = FrameModel(
            model.reader,
            lambda image: predict(model, [image], top=2, among=among)[0],
        )


class Choice:
    """Which classes may be the answer, and how many of the best to list."""

    def __init__(self, classes: Sequence[str], *, top: int | None, among: object) -> None:
        self._top = top if top is None else whole_number("top", top, 1, MOST_CLASSES)
        self._classes, self._among = classes, None
        if among is not None:
            allowed = known_names(among, classes)
            require(bool(allowed), "`among` names no class. Name at least one, or leave it out.")
            self._among = np.flatnonzero([name in allowed for name in classes])

    def predictions(self, answers: Answers) -> Iterator[Prediction]:
        """Without their paths."""
        for logits, scores, unlike in zip(
            answers.logits, answers.scores, answers.unlike, strict=True
        ):
            places = np.arange(len(logits)) if self._among is None else self._among
            logits, scores = logits[places], scores[places]
            if self._among is not None:
                # All of them round to 0 where the image is plainly of another class.
                scores = scores if scores.max() > 1e-20 else np.exp(logits - logits.max())
                scores = scores / scores.sum()
            order = (
                np.argsort(-logits, kind="stable")[: self._top] if self._top else [logits.argmax()]
            )
            top = [Candidate(self._classes[places[at]], float(scores[at])) for at in order]
            yield Prediction(
                path=None,
                label=top[0].label,
                score=top[0].score,
                unknown=bool(unlike[places[order[0]]]),
                top=top if self._top else None,
            )


@computing()
def predict(
    model: Answering,
    images: Sequence[ImageSource],
    *,
    top: int | None = None,
    among: object = None,
    progress: OnProgress = no_progress,
) -> list[Prediction]:
    _require_taught(model)
    choice, skipped = Choice(model.classes, top=top, among=among), dict[int, Skipped]()
    found = deque[Prediction]()
    for answers in model.answers(images, skipped) if images else ():
        found += choice.predictions(answers)
        progress("predicting", len(found) + len(skipped), len(images))

    def prediction(place: int, path: str | None) -> Prediction:
        if place in skipped:
            return Prediction(path, None, None, error=skipped[place].reason)
        return replace(found.popleft(), path=path)

    return [prediction(place, path_of(image)) for place, image in enumerate(images)]


def evaluate(
    model: Answering,
    given: LabelledImages,
    *,
    top: int | None = None,
    strict: bool,
    progress: OnProgress,
) -> Evaluation:
    known = class_numbers(model, given.labels)
    untaught = sorted(set(given.labels) - known.keys())
    given = with_frames(given.only(known), model.reader, progress, every_class=False)
    predictions = predict(model, given.images, top=top, progress=progress)
    pairs = zip(given.labels, predictions, strict=True)
    answers = [(truth, each) for truth, each in pairs if each.label is not None]
    skipped = [Skipped(at.path, at.error) for at in predictions if at.error] + given.skipped
    report_skipped(skipped, len(answers) + len(skipped), strict=strict)
    return Evaluation.of(answers, untaught, skipped)


def _whole(
    batches: Iterable[Floats], images: Sequence[ImageSource], skipped: dict[int, Skipped]
) -> Floats:
    """An array has no place for an error, so here an image that cannot be read is one."""
    require(bool(images), "There are no images. Give at least one.")
    rows = (row for batch in takewhile(lambda _: not skipped, batches) for row in batch)
    with suppress(StopIteration):
        array = stacked(rows, len(images))
    for place, each in skipped.items():
        raise EverlearnError(
            f"{each.path or f'Image {place}'} cannot be read: {each.reason}. Replace or remove it."
        )
    return array


def class_numbers(model: Answering, labels: Sequence[str]) -> dict[str, int]:
    """The numbers of the known classes, which must include one of these."""
    _require_taught(model)
    numbers = {name: number for number, name in enumerate(model.classes)}
    require_no_twins(sorted(set(labels) - numbers.keys()), numbers)
    if numbers.keys().isdisjoint(labels):
        raise EverlearnError(
            f"The model knows none of these classes: it has {model.classes[0]!r} and the like, "
            f"and the data has {labels[0]!r}. Use the names that it was taught."
        )
    return numbers


def _require_taught(model: Answering) -> None:
    if not model.classes:
        raise EverlearnError("This model knows no classes yet. Call `learn` first.")
