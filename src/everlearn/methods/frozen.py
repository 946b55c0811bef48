"""The default method: a statistics head on a frozen encoder. Learning a task is one pass."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np

from everlearn.encoders.encoder import Encoder
from everlearn.methods.base import Classifier, Fit, FitResult
from everlearn.model.model import Arrays
from everlearn.recipes.recipe import Recipe
from everlearn.recipes.task import Task, Work
from everlearn.runtime.iterators import chunks
from everlearn.runtime.runtime import Plan
from everlearn.stats.calibration import HeldOutScores
from everlearn.stats.cross_validation import CrossValidation, fitting_bytes, split_of
from everlearn.stats.head import HEAD, StatisticsHead, keep_classes

PLAIN = "plain"
"""The `encoder_id` of a backbone without prompts."""


@dataclass(frozen=True)
class Frozen:
    """A `Method` that trains nothing: a task's features are added to the head's statistics."""

    classifier: Classifier[StatisticsHead]

    @property
    def calibrated(self) -> Mapping[str, Classifier[StatisticsHead]]:
        return {HEAD: self.classifier}

    def arrays(self) -> Arrays:
        return self.classifier.head.arrays()

    def keep(self, classes: list[int]) -> Arrays:
        return keep_classes(self.arrays(), classes)

    def plan(self, recipe: Recipe, task: Task, reading_bytes: int) -> Fit:
        encoder = self.classifier.encoder
        fitting = HeadFitting(self.classifier.head, task)
        plan = encoder.plan(fitting.passes, reading_bytes + fitting.bytes)

        def fit(work: Work) -> FitResult:
            features = fitting.read(work, encoder, plan)
            held_out = features.scores()
            return result_of(features.fitted(held_out), held_out, features)

        return fit


class HeadFitting:
    """What a statistics head needs of a task: its folds, its memory, and its features."""

    def __init__(self, head: StatisticsHead, task: Task) -> None:
        images = len(task.labels)
        self.head = head
        self.task = task
        self.split = split_of(task.labels, task.originals, task.known, task.key.rng("sample"))
        self.views = head.views_for(images, len(task.classes))
        self.passes = self.views * images
        self.bytes = fitting_bytes(
            classes=task.known + task.new_classes,
            features=head.count,
            images=images,
            views=self.views,
        )

    def read(
        self,
        work: Work,
        encoder: Encoder,
        plan: Plan,
        *,
        views: int | None = None,
        activity: str = "features",
    ) -> CrossValidation:
        """Encode every view of every image. Under torchrun, each process encodes its share."""
        views = views or self.views
        count = len(work.sources)
        head = self.head.grown(self.task.new_classes)
        own_images = work.group.share(range(count))
        draws = ((work.sources[image], self._rng(image)) for image in own_images)
        with closing(work.reader.varied_views(draws, views)) as pixels:
            rows = (row for tokens in encoder.encode(plan, pixels) for row in head.read(tokens))
            by_image = work.group.joined(map(np.stack, chunks(rows, views)), count)
            features = work.counted(activity, by_image)
            return CrossValidation(head, features, labels=self.task.labels, split=self.split)

    def _rng(self, image: int) -> np.random.Generator:
        """The draws for this image's crops."""
        if self.head.settings.views:
            return self.task.key.rng("views", image=image)
        # By its pixels, so that an image adds the same in any task, on any device.
        return replace(self.task.key, task=0).rng("views", image=self.task.digests[image] % 2**32)


def result_of(head: StatisticsHead, scores: HeldOutScores, features: CrossValidation) -> FitResult:
    """The fitted head's arrays, with what the held-out images showed."""
    result = FitResult(head.arrays(), unfamiliar_classes=features.unfamiliar_classes())
    if len(head.moments.counts) < 2:
        return result
    truths = scores.labels[scores.known].tolist()
    answers = scores.answers[scores.known].tolist()
    # A copy of the head does the comparing, so that its large fitted arrays are freed with it.
    lookalikes = replace(head).lookalikes(features.classes)
    return replace(result, held_out=list(zip(truths, answers, strict=True)), lookalikes=lookalikes)
