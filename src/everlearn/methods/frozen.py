"""The default method: a statistics head on a frozen encoder. Learning a task is one pass."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from everlearn.encoders.encoder import Encoder
from everlearn.methods.base import Classifier, Fit, FitResult
from everlearn.model import Arrays
from everlearn.recipes.recipe import Recipe
from everlearn.runtime.runtime import Plan
from everlearn.stats.calibration import HeldOutScores
from everlearn.stats.cross_validation import CrossValidation, fitting_bytes, folds_of
from everlearn.stats.head import StatisticsHead, keep_classes
from everlearn.streams import chunks
from everlearn.task import Task, Work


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
            return result_of(head, scores)

        return fit


class HeadFitting:
    """What a statistics head needs of a task: its folds, its memory, and its features."""

    def __init__(self, head: StatisticsHead, task: Task) -> None:
        self.head, self.task, images = head, task, len(task.labels)
        self.folds = folds_of(task.labels, task.key.rng("sample"))
        self.views = head.views_for(images)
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
        views, count, key = views or self.views, len(work.sources), self.task.key
        head, own = self.head.grown(self.task.new_classes), work.group.share(range(count))
        draws = ((work.sources[image], key.rng("views", image=image)) for image in own)
        with closing(work.reader.varied_views(draws, views)) as pixels:
            rows = (row for tokens in encoder.encode(plan, pixels) for row in head.read(tokens))
            by_image = work.group.joined(map(np.stack, chunks(rows, views)), count)
            features = work.counted(activity, by_image)
            return CrossValidation(head, features, labels=self.task.labels, folds=self.folds)


def result_of(head: StatisticsHead, scores: HeldOutScores) -> FitResult:
    def pairs(chosen: NDArray[np.bool_]) -> list[tuple[int, int]]:
        return list(
            zip(scores.labels[chosen].tolist(), scores.answers[chosen].tolist(), strict=True)
        )

    if len(head.moments.counts) < 2 or not head.calibration.similarities.any():
        return FitResult(head.arrays())
    # As close to another class as half of known images are to their own.
    lookalike = ~scores.known & (scores.similarities >= head.calibration.quantile(0.5))
    return FitResult(head.arrays(), held_out=pairs(scores.known), lookalikes=pairs(lookalike))
