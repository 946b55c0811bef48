"""Prompts on trial: a second encoder and head beside the frozen pair, kept only while they lead.

The first task trains one prefix for all images. Every task is then learned both ways, and adds up
the log-loss that the prompts save on its held-out images. Only training them needs torch.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from everlearn.methods.backbone import Backbone
from everlearn.methods.base import Classifier, Fit, FitResult
from everlearn.methods.frozen import PLAIN, Frozen, HeadFitting
from everlearn.model.arrays import HEAD, Arrays, Floats, require_array
from everlearn.model.model import Model
from everlearn.model.trial import LEAD, PREFIXES, TRIAL_HEAD, head_names, prompts_digest
from everlearn.recipes.parts import Shared
from everlearn.recipes.recipe import Recipe
from everlearn.recipes.task import Task, Work
from everlearn.results import Verdict
from everlearn.runtime.runtime import Plan
from everlearn.stats.calibration import HeldOutScores, best_factor
from everlearn.stats.cross_validation import FOLDS, UNSEEN
from everlearn.stats.fitting import head_in
from everlearn.stats.head import StatisticsHead

if TYPE_CHECKING:
    from everlearn.methods.gradient import PromptTraining

FEWEST_TO_JUDGE = 10


class Trial(NamedTuple):
    """The trained prompts, with their head."""

    classifier: Classifier[StatisticsHead]
    prefixes: Floats
    """[blocks, L, D]"""
    lead: float
    """The log-loss saved over plain features, summed over all images held out so far."""

    @classmethod
    def restored(
        cls, plain: Classifier[StatisticsHead], model: Model, shape: tuple[int, int, int]
    ) -> "Trial":
        """Raises ValueError or KeyError unless the model has one with prefixes of this shape."""
        prefixes = require_array(model.arrays, PREFIXES, shape)
        classifier = Classifier(
            plain.encoder.with_prefixes(prefixes),
            head_in(model, TRIAL_HEAD, replace(plain.head.design, is_prompted=True)),
            encoder_id=prompts_digest(model.arrays),
        )
        return cls(classifier, prefixes, float(require_array(model.arrays, LEAD, ())))


@dataclass(frozen=True)
class OnTrial:
    """A `Method` that answers with the prompts while they lead, and otherwise without."""

    model: Model
    plain: Classifier[StatisticsHead]
    trial: Trial | None
    """None before the first task. A model that has dropped its prompts is simply `Frozen`."""
    backbone: Backbone

    @property
    def classifier(self) -> Classifier[StatisticsHead]:
        return self.trial.classifier if self.trial and self.trial.lead > 0 else self.plain

    @property
    def calibrated(self) -> Mapping[str, Classifier[StatisticsHead]]:
        classifiers = {HEAD: self.plain}
        if self.trial:
            classifiers[TRIAL_HEAD] = self.trial.classifier
        return {name: classifiers[name] for name in head_names(self.model)}

    def arrays(self) -> Arrays:
        if self.trial is None:
            return {}
        return {PREFIXES: self.trial.prefixes, LEAD: np.array(self.trial.lead, np.float32)}

    def keep(self, classes: list[int]) -> Arrays:
        return self.arrays()

    def plan(self, recipe: Recipe, task: Task, reading_bytes: int) -> Fit:
        fitting = HeadFitting(self.model, HEAD, self.plain.head, task, self.plain.encoder.places)
        host_bytes = reading_bytes + 2 * fitting.bytes  # for two heads
        if not self._trains_prompts(recipe, fitting):
            plan = self.plain.encoder.plan(fitting.passes, host_bytes)
            return lambda work: self._fit(work, fitting, plan, training=None)
        encoder = self.backbone.torch_encoder(recipe)
        from everlearn.methods.gradient import PromptTraining

        if self.trial:
            encoder = encoder.with_prefixes(self.trial.prefixes)
        # Only the class token: with patches dropped, their means are a poor thing to train on.
        features = self.plain.head.design.width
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
        plain_scores = plain.held_out.scores()

        def plain_result(verdict: Verdict) -> FitResult:
            return replace(plain.result(plain_scores), prompts=verdict)

        if trial:
            prompted = HeadFitting(self.model, TRIAL_HEAD, trial.classifier.head, fitting.task)
            features = prompted.read(work, trial.classifier.encoder, plan, views=1)
            prefixes = trial.prefixes
        elif training is None:
            return plain_result("too few images")
        elif (plain_scores.answers == plain_scores.labels)[plain_scores.known].all():
            return plain_result("not needed")
        else:
            blank = replace(self.plain.head.design, is_prompted=True).blank(classes=0)
            prompted = HeadFitting(self.model, TRIAL_HEAD, blank, fitting.task)
            features = plain

        if training:
            features, epochs = training.run(work, before=features, after=prompted, views=1)
            prefixes = training.encoder.network.arrays()["prompts.prefixes"]
            features.held_out.scored = plain.held_out.scored
            # Only the fold that the prompts did not train on is a fair test.
            scores = features.held_out.scores([UNSEEN])
            rival_scores = plain.held_out.scores([UNSEEN])
        else:
            epochs = 0
            features.held_out.scored = plain.held_out.scored
            scores, rival_scores = features.held_out.scores(FOLDS), plain_scores
        saved = _loss_of(self.plain.head, rival_scores) - _loss_of(prompted.head, scores)
        lead = saved + (trial.lead if trial else 0)

        # The first verdict rests on a quarter of one task, so the prompts get one more to try.
        if lead <= 0 and trial:
            return replace(plain_result("dropped"), epochs=epochs)
        with_prompts = replace(features.result(scores), prompts="kept")
        return replace(
            with_prompts if lead > 0 else plain_result("set aside"),
            arrays={PREFIXES: prefixes},
            summaries={HEAD: plain.summaries, TRIAL_HEAD: features.summaries},
            places=plain.places,
            drift=with_prompts.drift,
            epochs=epochs,
            lead=saved,
        )


def on_trial_or_frozen(
    model: Model, head: StatisticsHead, recipe: Recipe, backbone: Backbone
) -> OnTrial | Frozen:
    """The method of a model with shared prompts. `head` is its plain one."""
    prompts = recipe.prompts
    assert isinstance(prompts, Shared)
    has_prompts = PREFIXES in model.arrays
    if model.card.tasks and not has_prompts:  # the trial is over
        return Frozen(model, Classifier(backbone.frozen_encoder(recipe), head, PLAIN))
    may_train = not has_prompts or prompts.later_share > 0
    plain = Classifier(backbone.frozen_encoder(recipe, may_train=may_train), head, PLAIN)
    trial = Trial.restored(plain, model, backbone.prefix_shape(prompts)) if has_prompts else None
    return OnTrial(model, plain, trial, backbone)


def _loss_of(head: StatisticsHead, scores: HeldOutScores) -> float:
    """The summed log-loss of these images, at about the scale that the head's scores have."""
    losses = scores.summed_losses
    return float(losses[best_factor(losses, head.tuning.score_factor)])
