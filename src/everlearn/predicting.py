"""Predicting and evaluating, alike for a learner and for an exported model."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Protocol

from everlearn.errors import EverlearnError
from everlearn.images.checking import report_skipped
from everlearn.images.find import Data, Images, Labels, find_images, find_labelled
from everlearn.images.sources import Source, path_of
from everlearn.names import require_no_twins
from everlearn.results import Answer, Evaluation, OnProgress, Prediction, Skipped, no_progress


class Scorer(Protocol):
    """A model that never changes."""

    @property
    def classes(self) -> list[str]: ...

    def answer(
        self, images: Sequence[Source], skipped: dict[int, Skipped], take: Callable[[Answer], None]
    ) -> None:
        """Each image that can be read, in order. The others go in `skipped`, by their place."""


class Predicting:
    _model: Scorer
    """Each call takes it once, since another thread may put a new one in its place."""

    @property
    def classes(self) -> list[str]:
        """The known classes, in the order that they were first taught."""
        return list(self._model.classes)

    def predict(self, images: Images, *, progress: OnProgress = no_progress) -> list[Prediction]:
        """A prediction for each path, bytes, PIL image, array or tensor, and each file in a folder.

        An image that cannot be read keeps its place, with `error` set and no label.
        """
        _require_taught(model := self._model)
        return _predictions(model, find_images(images), progress)

    def evaluate(
        self,
        data: Data,
        labels: Labels | None = None,
        *,
        strict: bool = False,
        progress: OnProgress = no_progress,
    ) -> Evaluation:
        """Accuracy on labelled images, given as to `learn`. Classes are matched by name."""
        given, model = find_labelled(data, labels), self._model
        known = class_numbers(model, given.labels)
        taught = [at for at in zip(given.images, given.labels, strict=True) if at[1] in known]
        predictions = _predictions(model, [image for image, _ in taught], progress)
        pairs = zip(taught, predictions, strict=True)
        answers = [(truth, each.label) for (_, truth), each in pairs if each.label is not None]
        skipped = [Skipped(at.path, at.error) for at in predictions if at.error] + given.skipped
        report_skipped(skipped, len(answers) + len(skipped), strict=strict)
        unknown = sum(each.unknown for each in predictions)
        return Evaluation.of(answers, unknown, sorted(set(given.labels) - known.keys()), skipped)


def class_numbers(model: Scorer, labels: Sequence[str]) -> dict[str, int]:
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


def _predictions(model: Scorer, images: Sequence[Source], progress: OnProgress) -> list[Prediction]:
    skipped: dict[int, Skipped] = {}
    answers = deque[Answer]()

    def take(answer: Answer) -> None:
        answers.append(answer)
        progress("predicting", len(answers) + len(skipped), len(images))

    def prediction(place: int, path: str | None) -> Prediction:
        if place in skipped:
            return Prediction(path, None, None, error=skipped[place].reason)
        number, score, unknown = answers.popleft()
        return Prediction(path, model.classes[number], score, unknown)

    if images:
        model.answer(images, skipped, take)
    return [prediction(place, path_of(image)) for place, image in enumerate(images)]


def _require_taught(model: Scorer) -> None:
    if not model.classes:
        raise EverlearnError("This model knows no classes yet. Call `learn` first.")
