"""Prompts on trial: a second encoder and head beside the frozen pair, kept only while they lead.

The first task trains one prefix for all images. Every task is then learned both ways, and adds up
the log-loss that the prompts save on its held-out images. Only training them needs torch.

Such a model has more arrays than a frozen one, and only this file knows them by name.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from everlearn.methods.backbone import Backbone
from everlearn.methods.base import Classifier, Fit, FitResult
from everlearn.methods.frozen import PLAIN, Frozen, HeadFitting, result_of
from everlearn.model.model import Arrays, Floats, digest_of
from everlearn.recipes.parts import Shared
from everlearn.recipes.recipe import Recipe
from everlearn.recipes.task import Task, Work
from everlearn.results import Verdict
from everlearn.runtime.runtime import Plan
from everlearn.stats.cross_validation import FOLDS, UNSEEN
from everlearn.stats.head import (
    HEAD,
    StatisticsHead,
    keep_classes,
)

if TYPE_CHECKING:
    from everlearn.methods.gradient import PromptTraining

TRIAL_HEAD = "trial.head"
PREFIXES = "trial.prefixes"
LEAD = "trial.lead"

FEWEST_TO_JUDGE = 10
# Features under trained prompts were seen to need less whitening than plain ones, until there are
# a few images for each feature.
PROMPTED_SHRINKAGE = 0.5
IMAGES_A_FEATURE = 3


class PromptedHead(StatisticsHead):
    """The head on the features under the prompts."""

    @classmethod
    def beside(cls, plain: StatisticsHead) -> "PromptedHead":
        """An empty head that reads the class token and one pool. Later pools add nothing here."""
        empty = cls.empty(plain.settings, plain.pools, plain.width)
        return replace(empty, moments=empty.moments.leading(2 * plain.width))

    @property
    def shrinkage(self) -> float:
        plenty = self.moments.images / (IMAGES_A_FEATURE * self.count)
        return max(self.settings.shrinkage, PROMPTED_SHRINKAGE / max(plenty, 1))


class Trial(NamedTuple):
    """The trained prompts, with their head."""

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
        prefixes = arrays[PREFIXES]
        if prefixes.shape != shape or prefixes.dtype != np.float32 or arrays[LEAD].ndim:
            raise ValueError(f"tensor {PREFIXES} is not float32 of shape {shape}")
        classes = len(plain.head.moments.counts)
        classifier = Classifier(
            plain.encoder.with_prefixes(prefixes),
            PromptedHead.beside(plain.head).restored(arrays, classes, TRIAL_HEAD),
            encoder_id=prompts_digest(arrays),
        )
        return cls(classifier, prefixes, lead_of(arrays))


@dataclass(frozen=True)
class OnTrial:
    """A `Method` that answers with the prompts while they lead, and otherwise without."""

    plain: Classifier[StatisticsHead]
    trial: Trial | None
    """None before the first task. A model that has dropped its prompts is simply `Frozen`."""
    backbone: Backbone

    @property
    def classifier(self) -> Classifier[StatisticsHead]:
        return self.trial.classifier if self.trial and self.trial.lead > 0 else self.plain

    @property
    def calibrated(self) -> Mapping[str, Classifier[StatisticsHead]]:
        if self.trial is None:
            return {HEAD: self.plain}
        if self.trial.lead > 0:
            return {TRIAL_HEAD: self.trial.classifier, HEAD: self.plain}
        return {HEAD: self.plain, TRIAL_HEAD: self.trial.classifier}

    def arrays(self) -> Arrays:
        arrays = self.plain.head.arrays()
        if self.trial:
            arrays |= self.trial.classifier.head.arrays(TRIAL_HEAD)
            arrays |= _prompt_arrays(self.trial.prefixes, self.trial.lead)
        return arrays

    def keep(self, classes: list[int]) -> Arrays:
        return keep_classes_in_all_heads(self.arrays(), classes)

    def plan(self, recipe: Recipe, task: Task, reading_bytes: int) -> Fit:
        fitting = HeadFitting(self.plain.head, task)
        host_bytes = reading_bytes + 2 * fitting.bytes  # for two heads
        if not self._trains_prompts(recipe, fitting):
            plan = self.plain.encoder.plan(fitting.passes, host_bytes)
            return lambda work: self._fit(work, fitting, plan, training=None)
        encoder = self.backbone.torch_encoder(recipe)
        from everlearn.methods.gradient import PromptTraining

        if self.trial:
            encoder = encoder.with_prefixes(self.trial.prefixes)
        # Only the class token: with patches dropped, their means are a poor thing to train on.
        features = self.plain.head.width
        training = PromptTraining(encoder.grown(task), recipe, fitting, host_bytes, features)
        return lambda work: self._fit(work, fitting, training.features_plan, training)

    def _trains_prompts(self, recipe: Recipe, fitting: HeadFitting) -> bool:
        assert isinstance(recipe.prompts, Shared)
        split = fitting.split
        if (split.folds[split.scored] == UNSEEN).sum() < FEWEST_TO_JUDGE:
            return False
        if self.trial:
            return recipe.prompts.later_share > 0
        return len(fitting.task.classes) > 1

    def _fit(
        self, work: Work, fitting: HeadFitting, plan: Plan, training: "PromptTraining | None"
    ) -> FitResult:
        """Learn the task without the prompts and with them, and judge between the two."""
        trial = self.trial
        plain = fitting.read(
            work,
            self.plain.encoder,
            plan,
            views=1 if trial else None,  # the pass with prompts takes the time of further views
            activity="features without prompts",
        )
        plain_scores = plain.scores()
        plain_head = plain.fitted(plain_scores)

        def plain_result(verdict: Verdict) -> FitResult:
            return replace(result_of(plain_head, plain_scores, plain), prompts=verdict)

        if trial:
            prompted = HeadFitting(trial.classifier.head, fitting.task)
            features = prompted.read(work, trial.classifier.encoder, plan, views=1)
            prefixes = trial.prefixes
        elif training is None:
            return plain_result("too few images")
        elif (plain_scores.answers == plain_scores.labels)[plain_scores.known].all():
            return plain_result("not needed")
        else:
            prompted = HeadFitting(PromptedHead.beside(self.plain.head), fitting.task)
            features = plain

        if training:
            features, epochs = training.run(work, before=features, after=prompted, views=1)
            prefixes = training.encoder.network.arrays()["prompts.prefixes"]
            # Only the fold that the prompts did not train on is a fair test.
            scores, rival_scores = features.scores([UNSEEN]), plain.scores([UNSEEN])
        else:
            epochs = 0
            scores, rival_scores = features.scores(FOLDS), plain_scores
        head = features.fitted(scores)
        lead = trial.lead if trial else 0
        lead += plain_head.calibration.loss_of(rival_scores) - head.calibration.loss_of(scores)

        # The first verdict rests on a quarter of one task, so the prompts get one more to try.
        if lead <= 0 and trial:
            return replace(plain_result("dropped"), epochs=epochs)
        if lead > 0:
            result = replace(result_of(head, scores, features), prompts="kept")
        else:
            result = plain_result("set aside")
        arrays = plain_head.arrays() | head.arrays(TRIAL_HEAD) | _prompt_arrays(prefixes, lead)
        return replace(result, arrays=arrays, epochs=epochs)


def on_trial_or_frozen(
    head: StatisticsHead, recipe: Recipe, arrays: Arrays, backbone: Backbone, *, tasks: int
) -> OnTrial | Frozen:
    """The method of a model with shared prompts, after so many tasks. `head` is its plain one."""
    prompts = recipe.prompts
    assert isinstance(prompts, Shared)
    has_prompts = PREFIXES in arrays
    if tasks and not has_prompts:  # the trial is over
        return Frozen(Classifier(backbone.frozen_encoder(recipe), head, PLAIN))
    may_train = not has_prompts or prompts.later_share > 0
    plain = Classifier(backbone.frozen_encoder(recipe, may_train=may_train), head, PLAIN)
    shape = backbone.prefix_shape(prompts)
    return OnTrial(plain, Trial.restored(plain, arrays, shape) if has_prompts else None, backbone)


# What follows works on the arrays of any frozen model, on trial or not, and needs no backbone.


def head_names(arrays: Arrays) -> list[str]:
    return [HEAD, TRIAL_HEAD] if PREFIXES in arrays else [HEAD]


def keep_classes_in_all_heads(arrays: Arrays, classes: list[int]) -> Arrays:
    for head in head_names(arrays):
        arrays = keep_classes(arrays, classes, head)
    return arrays


def prompts_digest(arrays: Arrays) -> str | None:
    """A hash of the prompts on trial, if there are any."""
    return digest_of({PREFIXES: arrays[PREFIXES]}) if PREFIXES in arrays else None


def lead_of(arrays: Arrays) -> float:
    return float(arrays.get(LEAD, 0))


def prompts_with_lead(arrays: Arrays, lead: float) -> dict[str, Floats]:
    """The arrays of the same prompts, with another lead."""
    return _prompt_arrays(arrays[PREFIXES], lead)


def _prompt_arrays(prefixes: Floats, lead: float) -> dict[str, Floats]:
    return {PREFIXES: prefixes, LEAD: np.array(lead, np.float32)}
