"""The default method: a statistics head on a frozen encoder. Learning a task is one pass."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from everlearn.encoders.encoder import Encoder
from everlearn.methods.base import Classifier, Fit, FitResult
from everlearn.methods.scenes import SceneFinder, scene_bytes
from everlearn.model.arrays import HEAD, Arrays, Floats
from everlearn.model.model import Model
from everlearn.model.parts import FEW_PHOTOS, Summary
from everlearn.model.places import MOST_CLASSES, Places
from everlearn.model.reduction import MOST_ROWS
from everlearn.recipes.recipe import Recipe
from everlearn.recipes.task import Task, Work
from everlearn.runtime.iterators import chunks
from everlearn.runtime.runtime import FLOAT, Plan
from everlearn.stats.calibration import HeldOutScores
from everlearn.stats.cross_validation import CrossValidation, fitting_bytes, split_of
from everlearn.stats.evidence import Evidence
from everlearn.stats.head import StatisticsHead
from everlearn.stats.summarising import Summariser

PLAIN = "plain"
"""The `encoder_id` of a backbone without prompts."""


@dataclass(frozen=True)
class Frozen:
    """A `Method` that trains nothing: a task's features become new parts of the model."""

    model: Model
    classifier: Classifier[StatisticsHead]

    @property
    def calibrated(self) -> Mapping[str, Classifier[StatisticsHead]]:
        return {HEAD: self.classifier}

    def arrays(self) -> Arrays:
        return {}

    def keep(self, classes: list[int]) -> Arrays:
        return {}

    def plan(self, recipe: Recipe, task: Task, reading_bytes: int) -> Fit:
        encoder = self.classifier.encoder
        fitting = HeadFitting(self.model, HEAD, self.classifier.head, task, encoder.places)
        plan = encoder.plan(fitting.passes, reading_bytes + fitting.bytes)

        def fit(work: Work) -> FitResult:
            features = fitting.read(work, encoder, plan)
            return features.result(features.held_out.scores())

        return fit


class TaskFeatures(NamedTuple):
    """What one head made of a task's images."""

    head: str
    held_out: CrossValidation
    summaries: Mapping[int, Summary]

    @property
    def places(self) -> dict[int, Places]:
        return {label: scene.places for label, scene in self.held_out.scenes.items()}

    def result(self, scores: HeldOutScores) -> FitResult:
        """With what those scores of held-out images showed."""
        held_out = self.held_out
        pairs = zip(
            scores.labels[scores.known].tolist(), scores.answers[scores.known].tolist(), strict=True
        )
        has_rivals = len({*self.summaries, *range(len(held_out.head.discriminant.counts))}) > 1
        return FitResult(
            summaries={self.head: self.summaries},
            places=self.places,
            drift={self.head: held_out.drift} if held_out.drift else {},
            held_out=list(pairs) if has_rivals else [],
            unfamiliar_classes=held_out.unfamiliar_classes(),
        )


class HeadFitting:
    """What a statistics head needs of a task: its folds, its memory, and its features."""

    def __init__(
        self, model: Model, name: str, head: StatisticsHead, task: Task, places: int = 0
    ) -> None:
        """`places` is how many the encoder gives, if the head may learn them."""
        images = len(task.labels)
        self.name = name
        self.head = head
        self.task = task
        self.evidence = Evidence(model, name, head.count)
        self.split = split_of(task.labels, task.originals, task.known, task.key.rng("sample"))
        earlier_images = sum(model.card.images.values())
        self.views = head.design.views_for(images, len(task.classes), earlier_images=earlier_images)
        # A correction should be quick, and a large class would have no use for its crops.
        is_correction = (
            images == 1 and task.labels[0] < task.known and not head.design.settings.views
        )
        if is_correction and head.discriminant.counts[task.labels[0]] >= FEW_PHOTOS:
            self.views = 1
        self.passes = self.views * images
        is_default = name == HEAD and model.card.is_frozen and not head.design.is_exact
        self.learns_places = is_default and task.known + task.new_classes <= MOST_CLASSES

        rows = FLOAT * self.passes if head.design.is_exact else min(self.passes, MOST_ROWS)
        new_parts = (rows + FLOAT * len(task.classes)) * head.count
        # Saving joins all parts into a few arrays.
        old_parts = sum(each.nbytes for part in model.parts for each in part.summaries.values())
        self.bytes = (
            old_parts
            + 2 * new_parts
            + self.learns_places * scene_bytes(images, places, head.design.width)
            + fitting_bytes(
                classes=task.known + task.new_classes,
                features=head.count,
                images=images,
                views=self.views,
            )
        )

    def read(
        self,
        work: Work,
        encoder: Encoder,
        plan: Plan,
        *,
        views: int | None = None,
        activity: str = "features",
        after_training: bool = False,
    ) -> TaskFeatures:
        """Encode every view of every image. Under torchrun, each process encodes its share."""
        views = views or self.views
        count = len(work.sources)
        # Class by class, so that each class's features can be summed up and let go.
        order = np.lexsort((self.split.photos, np.array(self.task.labels)))
        labels = [self.task.labels[image] for image in order]
        split = (self.split.with_unseen_probes() if after_training else self.split).of(order)
        digests = [self.task.digests[image] for image in order]
        summariser = Summariser(self.head.design, labels, split, digests)

        draws = (
            (work.sources[image], self._rng(image)) for image in work.group.share(order.tolist())
        )
        finder = SceneFinder(self.head, self.evidence, labels, split, looking=self.learns_places)
        own_images = work.group.share(range(count))

        def own_rows(batches: Iterator[Floats]) -> Iterator[tuple[Floats, Floats | None]]:
            """Each image's features [V, F], and its places if they are wanted."""
            by_view = (tokens for batch in batches for tokens in batch)
            for image, own in zip(own_images, chunks(by_view, views), strict=True):
                tokens = np.stack(own)
                places = self.head.design.places_in(tokens)[0]
                yield self.head.read(tokens), places.copy() if finder.wants(image) else None

        def features_of(rows: Iterator[tuple[Floats, Floats | None]]) -> Iterator[Floats]:
            for image, (features, places) in enumerate(rows):
                if places is not None:
                    finder.offer(image, places)
                yield features

        with (
            closing(work.reader.varied_views(draws, views)) as pixels,
            closing(encoder.encode(plan, pixels)) as tokens,
        ):
            rows = work.group.joined(own_rows(tokens), count)
            features = summariser.passing(work.counted(activity, features_of(rows)))
            held_out = CrossValidation(
                self.head, self.evidence, features, labels=labels, split=split
            )
        sources = [work.sources[image] for image in order]
        held_out.add_scenes(finder.samples(work, encoder, plan, sources, digests))
        return TaskFeatures(self.name, held_out, summariser.summaries)

    def _rng(self, image: int) -> np.random.Generator:
        """The draws for this image's crops."""
        if self.head.design.settings.views:
            return self.task.key.rng("views", image=image)
        # By its pixels, so that an image adds the same in any task, on any device.
        return replace(self.task.key, task=0).rng("views", image=self.task.digests[image] % 2**32)
