"""Predicting and evaluating, alike for a learner and for an exported model."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from everlearn.errors import EverlearnError, require, whole_number
from everlearn.images.checking import report_skipped
from everlearn.images.reader import Reader
from everlearn.images.sources import ImageSource, LabelledImages, path_of
from everlearn.images.views import RegionLike
from everlearn.model.arrays import Floats
from everlearn.names import MOST_CLASSES, known_names, require_no_twins
from everlearn.results import (
    Answers,
    Candidate,
    Evaluation,
    OnProgress,
    Prediction,
    Skipped,
    no_progress,
)
from everlearn.runtime.iterators import stacked
from everlearn.runtime.runtime import computing
from everlearn.video.clips import with_frames


class PredictingModel(Protocol):
    """A `LoadedModel` or an `ExportedModel`. Neither ever changes."""

    @property
    def classes(self) -> list[str]: ...

    @property
    def version(self) -> str | None: ...

    @property
    def reader(self) -> Reader: ...

    def within(self, region: RegionLike | None) -> "PredictingModel":
        """The same model, looking at that region if one is given."""

    def reopened(self, path: Path) -> "PredictingModel":
        """What that file now holds."""

    def answers(
        self, images: Sequence[ImageSource], skipped: dict[int, Skipped]
    ) -> Iterator[Answers]:
        """The answers for the readable images, in order. The others go in `skipped`, by place."""

    def features(
        self, images: Sequence[ImageSource], skipped: dict[int, Skipped]
    ) -> Iterator[Floats]:
        """Likewise, the features [B, F] that its head reads."""


class ClassSelector:
    """Which classes may be the answer, and how many of the best to list."""

    def __init__(self, classes: Sequence[str], *, top: int | None, among: object) -> None:
        self._classes = classes
        self._top = None if top is None else whole_number("top", top, 1, MOST_CLASSES)
        self._among = None
        if among is not None:
            allowed = known_names(among, classes)
            require(bool(allowed), "`among` names no class. Name at least one, or leave it out.")
            self._among = np.flatnonzero([name in allowed for name in classes])

    def predictions(self, answers: Answers) -> Iterator[Prediction]:
        """One for each image of a batch, without its path."""
        return map(self._prediction, answers.logits, answers.scores, answers.unlike)

    def ranked(self, logits: Floats) -> list[int]:
        """The numbers of the classes that may be one image's answer, the best first."""
        allowed = np.arange(len(logits)) if self._among is None else self._among
        return list(map(int, allowed[np.argsort(-logits[allowed], kind="stable")]))

    def _prediction(self, logits: Floats, scores: Floats, unlike: NDArray[np.bool_]) -> Prediction:
        allowed = np.arange(len(logits)) if self._among is None else self._among
        logits, scores = logits[allowed], scores[allowed]
        if self._among is not None:
            if scores.max() <= 1e-20:  # all round to 0 where the image is plainly of another class
                scores = np.exp(logits - logits.max())
            scores = scores / scores.sum()
        order = np.argsort(-logits, kind="stable")[: self._top] if self._top else [logits.argmax()]
        top = [Candidate(self._classes[allowed[place]], float(scores[place])) for place in order]
        return Prediction(
            path=None,
            label=top[0].label,
            score=top[0].score,
            unknown=bool(unlike[allowed[order[0]]]),
            top=top if self._top else None,
        )


@computing()
def predict(
    model: PredictingModel,
    images: Sequence[ImageSource],
    *,
    top: int | None = None,
    among: object = None,
    progress: OnProgress = no_progress,
) -> list[Prediction]:
    """A prediction for each image. One that cannot be read keeps its place, with its `error`."""
    require_taught(model.classes)
    choice = ClassSelector(model.classes, top=top, among=among)
    if not images:
        return []
    skipped: dict[int, Skipped] = {}
    found = deque[Prediction]()
    for answers in model.answers(images, skipped):
        found += choice.predictions(answers)
        progress("predicting", len(found) + len(skipped), len(images))

    predictions = []
    for place, image in enumerate(images):
        if place in skipped:
            predictions.append(Prediction(path_of(image), None, None, error=skipped[place].reason))
        else:
            predictions.append(replace(found.popleft(), path=path_of(image)))
    return predictions


def evaluate(
    model: PredictingModel,
    given: LabelledImages,
    *,
    top: int | None = None,
    strict: bool,
    progress: OnProgress,
) -> Evaluation:
    """Accuracy on the images of the classes that the model knows."""
    known = class_numbers(model.classes, given.labels)
    untaught = sorted(set(given.labels) - known.keys())
    given = with_frames(given.only(known), model.reader, progress, every_class=False)
    predictions = predict(model, given.images, top=top, progress=progress)
    pairs = zip(given.labels, predictions, strict=True)
    answers = [(truth, each) for truth, each in pairs if each.label is not None]
    skipped = [Skipped(each.path, each.error) for each in predictions if each.error] + given.skipped
    report_skipped(skipped, len(answers) + len(skipped), strict=strict)
    return Evaluation.of(answers, untaught, skipped)


@computing()
def all_scores(model: PredictingModel, images: Sequence[ImageSource]) -> Floats:
    """[images, C]"""
    require_taught(model.classes)
    skipped: dict[int, Skipped] = {}
    return _one_array((each.scores for each in model.answers(images, skipped)), images, skipped)


@computing()
def all_features(model: PredictingModel, images: Sequence[ImageSource]) -> Floats:
    """[images, F]"""
    skipped: dict[int, Skipped] = {}
    return _one_array(model.features(images, skipped), images, skipped)


def _one_array(
    batches: Iterable[Floats], images: Sequence[ImageSource], skipped: dict[int, Skipped]
) -> Floats:
    """An array has no place for an error, so the first image that cannot be read raises one."""
    require(bool(images), "There are no images. Give at least one.")
    rows = (row for batch in takewhile(lambda _: not skipped, batches) for row in batch)
    with suppress(StopIteration):  # the rows end early if an image was skipped
        array = stacked(rows, len(images))
    if skipped:
        place, first = next(iter(skipped.items()))
        name = first.path or f"Image {place}"
        raise EverlearnError(f"{name} cannot be read: {first.reason}. Replace or remove it.")
    return array


def class_numbers(classes: Sequence[str], labels: Sequence[str]) -> dict[str, int]:
    """The number of each known class. Raises unless the labels include at least one of them."""
    require_taught(classes)
    numbers = {name: number for number, name in enumerate(classes)}
    require_no_twins(sorted(set(labels) - numbers.keys()), numbers)
    if numbers.keys().isdisjoint(labels):
        raise EverlearnError(
            f"The model knows none of these classes: it has {classes[0]!r} and the like, "
            f"and the data has {labels[0]!r}. Use the names that it was taught."
        )
    return numbers


def require_taught(classes: Sequence[str]) -> None:
    if not classes:
        raise EverlearnError("This model knows no classes yet. Call `learn` first.")
