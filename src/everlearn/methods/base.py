"""What every method is to the layers above: a classifier, and a way to learn a task."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

from everlearn.encoders.checkpoint import Floats
from everlearn.encoders.encoder import Encoder
from everlearn.images.sources import Pixels
from everlearn.model.model import Arrays
from everlearn.recipes.recipe import Recipe
from everlearn.recipes.task import Task, Work
from everlearn.results import Answers, Verdict
from everlearn.runtime.runtime import Plan
from everlearn.stats.head import StatisticsHead


class Head(Protocol):
    def read(self, tokens: Floats) -> Floats:
        """The features [B, F] that it takes from the pooled tokens [B, P, D]."""

    def answer(self, tokens: Floats) -> Answers:
        """From the pooled tokens [B, P, D]."""


SomeHead = TypeVar("SomeHead", bound=Head, covariant=True)


@dataclass(frozen=True)
class Classifier(Generic[SomeHead]):
    """An encoder, from pixels to features, and a head, from features to answers."""

    encoder: Encoder
    head: SomeHead
    _one_image: list[tuple[int, Plan]] = field(default_factory=list)
    """The most bytes that reading one image was allowed, and its plan."""

    def plan(self, images: int, reading_bytes: int) -> Plan:
        """How to answer for this many images. Raises if there is no way."""
        if images > 1:
            return self.encoder.plan(images, reading_bytes)
        # A camera asks for one at a time, and planning would be a twentieth of each answer.
        if not self._one_image or reading_bytes > self._one_image[0][0]:
            self._one_image[:] = [(reading_bytes, self.encoder.plan(1, reading_bytes))]
        return self._one_image[0][1]

    def answers(self, plan: Plan, views: Iterable[Pixels]) -> Iterator[Answers]:
        """For a few images at a time."""
        return map(self.head.answer, self.encoder.encode(plan, views))


@dataclass(frozen=True)
class FitResult:
    """What learning a task gave, in class numbers."""

    arrays: Arrays
    epochs: int = 0
    held_out: Sequence[tuple[int, int]] = ()
    """The true and the best class of each image that was held out."""
    lookalikes: Sequence[tuple[int, int]] = ()
    """Each of the task's classes that lies very near another; and that one."""
    unfamiliar_classes: Sequence[int] = ()
    """Known classes whose new images looked unknown."""
    prompts: Verdict | None = None


Fit = Callable[[Work], FitResult]


class Method(Protocol):
    """A model's arrays, ready to run. It never changes: a task or `keep` gives new arrays."""

    @property
    def classifier(self) -> Classifier[Head]:
        """The one that answers."""

    @property
    def calibrated(self) -> Mapping[str, Classifier[StatisticsHead]]:
        """Those with a statistics head, by its name in the arrays. One that answers is first."""

    def arrays(self) -> Arrays: ...

    def keep(self, classes: list[int]) -> Arrays:
        """Its arrays with all other classes forgotten."""

    def plan(self, recipe: Recipe, task: Task, reading_bytes: int) -> Fit:
        """How it will learn a task. Raises before any image is read if that cannot be done."""
