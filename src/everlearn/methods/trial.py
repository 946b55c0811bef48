"""Prompts on trial: a second encoder and head beside the frozen pair, kept only while they lead.

The first task trains one prefix for all images. Every task is then learned both ways, and adds up
the log-loss that the prompts save on its held-out images. Only training them needs torch.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from everlearn.encoders.checkpoint import Floats
from everlearn.methods.backbone import Backbone
from everlearn.methods.base import Classifier, Fit, FitResult
from everlearn.methods.frozen import HeadFitting, result_of
from everlearn.model.model import Arrays
from everlearn.recipes.parts import Shared
from everlearn.recipes.recipe import Recipe
from everlearn.recipes.task import Task, Work
from everlearn.results import Verdict
from everlearn.runtime.runtime import Plan
from everlearn.stats.cross_validation import FOLDS, UNSEEN
from everlearn.stats.head import (
    LEAD,
    PLAIN_HEAD,
    PREFIXES,
    TRIAL_HEAD,
    StatisticsHead,
    keep_classes,
)

if TYPE_CHECKING:
    from everlearn.methods.gradient import PromptTraining

FEWEST_TO_JUDGE = 10
# Features under trained prompts were seen to need less whitening than plain ones, until there are
# a few images for each feature.
PROMPTED_SHRINKAGE, IMAGES_A_FEATURE = 0.5, 3


class PromptedHead(StatisticsHead):
    @classmethod
    def beside(cls, plain: StatisticsHead) -> "PromptedHead":
        """An empty one. Prompts leave the later pools nothing to add."""
        empty = cls.empty(plain.settings, plain.pools, plain.width)
        return replace(empty, moments=empty.moments.leading(2 * plain.width))

    @property
    def shrinkage(self) -> float:
        plenty = self.moments.images / (IMAGES_A_FEATURE * self.count)
        return max(self.settings.shrinkage, PROMPTED_SHRINKAGE / max(plenty, 1))


class Trial(NamedTuple):
    classifier: Classifier[StatisticsHead]
    prefixes: Floats
    """[blocks, L, D]"""
    lead: float
    """The log-loss saved over plain features, summed over all images held out so far."""

    @classmethod
    def restored(
        cls, plain: Classifier[StatisticsHead], arrays: Arrays, shape: tuple[int, int, int]
    ) -> "Trial":
        """Raises ValueError or KeyError unless the arrays hold one with prefixes of this shape."""
        prefixes, lead = arrays[PREFIXES], arrays[LEAD]
        if prefixes.shape != shape or prefixes.dtype != np.float32 or lead.ndim:
            raise ValueError(f"tensor {PREFIXES} is not float32 of shape {shape}")
        empty = PromptedHead.beside(plain.head)
        head = empty.restored(arrays, len(plain.head.moments.counts), TRIAL_HEAD)
        return cls(Classifier(plain.encoder.with_prefixes(prefixes), head), prefixes, float(lead))


@dataclass(frozen=True)
class OnTrial:
    plain: Classifier[StatisticsHead]
    trial: Trial | None
    """None before the first task. A model that has dropped its prompts is simply `Frozen`."""
    backbone: Backbone

    @property
    def classifier(self) -> Classifier[StatisticsHead]:
        return self.trial.classifier if self.trial and self.trial.lead > 0 else self.plain

    @property
    def calibrated(self) -> Mapping[str, Classifier[StatisticsHead]]:
        both = {PLAIN_HEAD: self.plain} | (
            {TRIAL_HEAD: self.trial.classifier} if self.trial else {}
        )
        return dict(sorted(both.items(), key=lambda pair: pair[1] is not self.classifier))

    def arrays(self) -> Arrays:
        trial, arrays = self.trial, self.plain.head.arrays()
        return arrays | (
            _arrays(trial.classifier.head, trial.prefixes, trial.lead) if trial else {}
        )

    def keep(self, classes: list[int]) -> Arrays:
        return keep_classes(self.arrays(), classes)

    def plan(self, recipe: Recipe, task: Task, reading_bytes: int) -> Fit:
        assert isinstance(recipe.prompts, Shared)
        fitting = HeadFitting(self.plain.head, task)
        host_bytes = reading_bytes + 2 * fitting.bytes
        enough = (fitting.split.folds[fitting.split.scored] == UNSEEN).sum() >= FEWEST_TO_JUDGE
        if not (enough and (recipe.prompts.later_share if self.trial else len(task.classes) > 1)):
            plan = self.plain.encoder.plan(fitting.passes, host_bytes)
            return lambda work: self._fit(work, fitting, plan, training=None)
        encoder = self.backbone.torch_encoder(recipe)
        from everlearn.methods.gradient import PromptTraining

        encoder = encoder.with_prefixes(self.trial.prefixes) if self.trial else encoder
        # With patches dropped, their means are a poor thing to train on.
        features = self.backbone.shape.width
        training = PromptTraining(encoder.grown(task), recipe, fitting, host_bytes, features)
        return lambda work: self._fit(work, fitting, training.features_plan, training)

    def _fit(
        self, work: Work, fitting: HeadFitting, plan: Plan, training: "PromptTraining | None"
    ) -> FitResult:
        trial, task = self.trial, fitting.task
        # The pass with prompts takes the time that further views would.
        views, activity = 1 if trial else None, "features without prompts"
        plain = fitting.read(work, self.plain.encoder, plan, views=views, activity=activity)
        plain_head = plain.fitted(plain_scores := plain.scores())

        def plain_result(verdict: Verdict) -> FitResult:
            return replace(result_of(plain_head, plain_scores, plain), prompts=verdict)

        if trial is not None:
            prompted = HeadFitting(trial.classifier.head, task)
            features = prompted.read(work, trial.classifier.encoder, plan, views=1)
            prefixes, lead = trial.prefixes, trial.lead
        elif training is None:
            return plain_result("too few images")
        elif (plain_scores.answers == plain_scores.labels)[plain_scores.known].all():
            return plain_result("not needed")
        else:
            empty = PromptedHead.beside(self.plain.head)
            prompted, features, lead = HeadFitting(empty, task), plain, 0
        epochs, folds = 0, [UNSEEN] if training else list(FOLDS)
        if training is not None:
            features, epochs = training.run(work, before=features, after=prompted, views=1)
            prefixes = training.encoder.network.arrays()["prompts.prefixes"]
        head = features.fitted(scores := features.scores(folds))
        rival = plain.scores(folds) if training else plain_scores
        lead += plain_head.calibration.loss_of(rival) - head.calibration.loss_of(scores)
        # The first verdict rests on a quarter of one task, and the next on all of another.
        if lead <= 0 and trial is not None:
            return replace(plain_result("dropped"), epochs=epochs)
        kept = replace(result_of(head, scores, features), prompts="kept")
        arrays = plain_head.arrays() | _arrays(head, prefixes, lead)
        return replace(
            kept if lead > 0 else plain_result("set aside"), arrays=arrays, epochs=epochs
        )


def _arrays(head: StatisticsHead, prefixes: Floats, lead: float) -> dict[str, Floats]:
    return head.arrays(TRIAL_HEAD) | {PREFIXES: prefixes, LEAD: np.array(lead, np.float32)}
