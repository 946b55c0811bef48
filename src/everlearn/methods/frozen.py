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
from everlearn.stats.head import StatisticsHead, keep_classes


@dataclass(frozen=True)
class Frozen:
    classifier: Classifier[StatisticsHead]

    @property
    def calibrated(self) -> Mapping[str, Classifier[StatisticsHead]]:
        return {"head": self.classifier}

    def arrays(self) -> Arrays:
        return self.classifier.head.arrays()

    def keep(self, classes: list[int]) -> Arrays:
        return keep_classes(self.arrays(), classes)

    def plan(self, recipe: Recipe, task: Task, reading_bytes: int) -> Fit:
        encoder, fitting = self.classifier.encoder, HeadFitting(self.classifier.head, task)
        plan = encoder.plan(fitting.passes, reading_bytes + fitting.bytes)

        def fit(work: Work) -> FitResult:
            features = fitting.read(work, encoder, plan)
            head = features.fitted(scores := features.scores())
            return result_of(head, scores, features)

        return fit


class HeadFitting:
    """What a statistics head needs of a task: its folds, its memory, and its features."""

    def __init__(self, head: StatisticsHead, task: Task) -> None:
        self.head, self.task, images = head, task, len(task.labels)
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
        """One pass over the task. Under torchrun, each process encodes its share."""
        views, count = views or self.views, len(work.sources)
        head, own = self.head.grown(self.task.new_classes), work.group.share(range(count))
        draws = ((work.sources[image], self._rng(image)) for image in own)
        with closing(work.reader.varied_views(draws, views)) as pixels:
            rows = (row for tokens in encoder.encode(plan, pixels) for row in head.read(tokens))
            by_image = work.group.joined(map(np.stack, chunks(rows, views)), count)
            features = work.counted(activity, by_image)
            return CrossValidation(head, features, labels=self.task.labels, split=self.split)

    def _rng(self, image: int) -> np.random.Generator:
        if self.head.settings.views:
            return self.task.key.rng("views", image=image)
        # By its pixels, so that an image adds the same in any task, on any device.
        return replace(self.task.key, task=0).rng("views", image=self.task.digests[image] % 2**32)


def result_of(head: StatisticsHead, scores: HeldOutScores, task: CrossValidation) -> FitResult:
    result = FitResult(head.arrays(), unfamiliar_classes=task.unfamiliar_classes())
    if len(head.moments.counts) < 2:
        return result
    held_out = zip(
        scores.labels[scores.known].tolist(), scores.answers[scores.known].tolist(), strict=True
    )
    # On a copy, which is dropped with its fitted arrays.
    return replace(
        result, held_out=list(held_out), lookalikes=replace(head).lookalikes(task.classes)
    )
