"""Predicting and evaluating, alike for a learner and for an exported model."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Protocol

from everlearn.errors import EverlearnError
from everlearn.images.checking import report_skipped
from everlearn.images.find import Data, Images, Labels, find_images, find_labelled
from everlearn.images.sources import Labelled, Source, path_of
from everlearn.names import require_no_twins
from everlearn.results import Answers, Evaluation, OnProgress, Prediction, Skipped, no_progress
from everlearn.runtime.runtime import computing


class Answering(Protocol):
    """A model that never changes."""

    @property
    def classes(self) -> list[str]: ...

    def answers(self, images: Sequence[Source], skipped: dict[int, Skipped]) -> Iterator[Answers]:
        """For the images that can be read, in order. The others go in `skipped`, by their place."""


class Predicting:
    _loaded: Answering
    """Each call takes it once, since another thread may put a new one in its place."""

    @property
    def classes(self) -> list[str]:
        """The known classes, in the order that they were first taught."""
        return list(self._loaded.classes)

    def predict(self, images: Images, *, progress: OnProgress = no_progress) -> list[Prediction]:
        """A prediction for each path, bytes, PIL image, array or tensor, and each file in a folder.

        An image that cannot be read keeps its place, with `error` set and no label.
        """
        return predict(self._loaded, find_images(images), progress)

    def evaluate(
        self,
        data: Data,
        labels: Labels | None = None,
        *,
        strict: bool = False,
        progress: OnProgress = no_progress,
    ) -> Evaluation:
        """Accuracy on labelled images, given as to `learn`. Classes are matched by name."""
        return evaluate(self._loaded, find_labelled(data, labels), strict=strict, progress=progress)


@computing()
def predict(
    model: Answering, images: Sequence[Source], progress: OnProgress = no_progress
) -> list[Prediction]:
    _require_taught(model)
    skipped: dict[int, Skipped] = {}
    found = deque[Prediction]()
    for answers in model.answers(images, skipped) if images else ():
        found += predictions_of(answers, model.classes)
        progress("predicting", len(found) + len(skipped), len(images))

    def prediction(place: int, path: str | None) -> Prediction:
        if place in skipped:
            return Prediction(path, None, None, error=skipped[place].reason)
        return replace(found.popleft(), path=path)

    return [prediction(place, path_of(image)) for place, image in enumerate(images)]


def predictions_of(answers: Answers, classes: Sequence[str]) -> list[Prediction]:
    """Without their paths."""
    rows = zip(answers.label, answers.scores, answers.unknown, strict=True)
    return [
        Prediction(None, classes[at], float(scores[at]), bool(unknown))
        for at, scores, unknown in rows
    ]


def evaluate(
    model: Answering, given: Labelled, *, strict: bool, progress: OnProgress
) -> Evaluation:
    known = class_numbers(model, given.labels)
    taught = [at for at in zip(given.images, given.labels, strict=True) if at[1] in known]
    predictions = predict(model, [image for image, _ in taught], progress)
    pairs = zip(taught, predictions, strict=True)
    answers = [(truth, each.label) for (_, truth), each in pairs if each.label is not None]
    skipped = [Skipped(at.path, at.error) for at in predictions if at.error] + given.skipped
    report_skipped(skipped, len(answers) + len(skipped), strict=strict)
    unknown = sum(each.unknown for each in predictions)
    return Evaluation.of(answers, unknown, sorted(set(given.labels) - known.keys()), skipped)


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
