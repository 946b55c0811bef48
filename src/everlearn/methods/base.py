"""What every method is to the layers above: a classifier, and a way to learn a task."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

from everlearn.encoders.encoder import Encoder
from everlearn.images.sources import Pixels
from everlearn.model.arrays import Arrays, Floats
from everlearn.model.parts import AffineMaps, Summary
from everlearn.model.places import Places
from everlearn.recipes.recipe import Recipe
from everlearn.recipes.task import Task, Work
from everlearn.results import Answers, Verdict
from everlearn.runtime.runtime import Plan
from everlearn.stats.head import StatisticsHead


class Head(Protocol):
    """It turns an encoder's pooled tokens into answers."""

    def read(self, tokens: Floats) -> Floats:
        """The features [B, F] that it takes from the pooled tokens [B, P, D]."""

    def answer(self, tokens: Floats) -> Answers:
        """The answers for the pooled tokens [B, P, D]."""


SomeHead = TypeVar("SomeHead", bound=Head, covariant=True)


@dataclass
class _LastPlan:
    plan: Plan | None = None
    reading_bytes: int = 0
    """The memory that it set aside for decoding."""


@dataclass(frozen=True)
class Classifier(Generic[SomeHead]):
    """An encoder, from pixels to features, and a head, from features to answers."""

    encoder: Encoder
    head: SomeHead
    encoder_id: str | None = None
    """On one backbone, encoders with the same id give the same features. None promises nothing."""
    _one_image: _LastPlan = field(default_factory=_LastPlan)

    def plan(self, images: int, reading_bytes: int) -> Plan:
        """How to answer for this many images. Raises if there is no way."""
        if images > 1:
            return self.encoder.plan(images, reading_bytes)
        # A camera asks for one at a time, and planning would be a twentieth of each answer.
        last = self._one_image
        if last.plan is None or reading_bytes > last.reading_bytes:
            last.plan = self.encoder.plan(1, reading_bytes)
            last.reading_bytes = reading_bytes
        return last.plan

    def answers(self, plan: Plan, views: Iterable[Pixels]) -> Iterator[Answers]:
        """The answers for a few images at a time."""
        return map(self.head.answer, self.encoder.encode(plan, views))


@dataclass(frozen=True)
class FitResult:
    """What learning a task gave, in class numbers."""

    arrays: Arrays = field(default_factory=dict)
    """All that are trained."""
    summaries: Mapping[str, Mapping[int, Summary]] = field(default_factory=dict)
    """For each statistics head, what it keeps of each of the task's classes."""
    places: Mapping[int, Places] = field(default_factory=dict)
    """For those of the classes that a fixed camera saw."""
    drift: AffineMaps = field(default_factory=dict)
    epochs: int = 0
    held_out: Sequence[tuple[int, int]] = ()
    """The true and the best class of each image that was held out."""
    unfamiliar_classes: Sequence[int] = ()
    """Known classes whose new images looked unknown."""
    prompts: Verdict | None = None
    lead: float = 0.0
    """The log-loss that prompts on trial saved."""

    @property
    def held_out_accuracy(self) -> float | None:
        if not self.held_out:
            return None
        return sum(truth == answer for truth, answer in self.held_out) / len(self.held_out)


Fit = Callable[[Work], FitResult]
"""A planned task. Calling it reads the images and learns them."""


class Method(Protocol):
    """A model's arrays, ready to run. It never changes: a task or `keep` gives new arrays."""

    @property
    def classifier(self) -> Classifier[Head]:
        """The classifier that answers."""

    @property
    def calibrated(self) -> Mapping[str, Classifier[StatisticsHead]]:
        """Its classifiers that have a statistics head, by that head's name.

        The one that answers comes first.
        """

    def arrays(self) -> Arrays:
        """Those that are trained. Its statistics heads are worked out from the model's parts."""

    def keep(self, classes: list[int]) -> Arrays:
        """Those arrays, with all other classes forgotten."""

    def plan(self, recipe: Recipe, task: Task, reading_bytes: int) -> Fit:
        """How it will learn a task. Raises before any image is read if that cannot be done."""
