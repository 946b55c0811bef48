"""The methods on torch: a trained head, a solved one, or statistics under trained prompts."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property

from everlearn.errors import EverlearnError
from everlearn.methods.base import Classifier, Fit, FitResult
from everlearn.methods.frozen import HeadFitting, TaskFeatures
from everlearn.model.arrays import HEAD, Arrays
from everlearn.model.model import Model
from everlearn.recipes.parts import Linear, MaskedLinear, Projection
from everlearn.recipes.recipe import Recipe
from everlearn.recipes.task import Task, Work
from everlearn.runtime.iterators import stacked
from everlearn.stats.cross_validation import FOLDS, UNSEEN
from everlearn.stats.head import StatisticsHead
from everlearn.stats.moments import Moments
from everlearn.train.encoder import NetworkHead, TorchEncoder
from everlearn.train.heads import FixedHead, ProjectionHead
from everlearn.train.loop import Trainer
from everlearn.train.planning import FEATURES_PASS, plan_task


@dataclass(frozen=True)
class Trained:
    """Prompts or the backbone train together with a linear head, as in the papers."""

    encoder: TorchEncoder

    @cached_property
    def classifier(self) -> Classifier[NetworkHead]:
        return Classifier(self.encoder, NetworkHead(self.encoder))

    @property
    def calibrated(self) -> Mapping[str, Classifier[StatisticsHead]]:
        return {}

    def arrays(self) -> Arrays:
        return self.encoder.network.arrays()

    def keep(self, classes: list[int]) -> Arrays:
        return _network_keeping(self.encoder, classes)

    def plan(self, recipe: Recipe, task: Task, reading_bytes: int) -> Fit:
        trainer = Trainer(recipe, _grown(self.encoder, recipe, task), task)
        plans = plan_task(trainer, host_bytes=reading_bytes)

        def fit(work: Work) -> FitResult:
            epochs = trainer.run(work, plans)
            return FitResult(trainer.network.arrays(), epochs=epochs)

        return fit


class Solved(Trained):
    """Any prompts train against a head that is thrown away. RanPAC's is then solved for."""

    def plan(self, recipe: Recipe, task: Task, reading_bytes: int) -> Fit:
        count = len(task.labels)
        encoder = _grown(self.encoder, recipe, task)
        trainer = Trainer(recipe, encoder, task)
        head = encoder.network.head
        assert isinstance(head, ProjectionHead)
        plans = plan_task(
            trainer, host_bytes=reading_bytes, views=count, tensor_bytes=head.fitting_bytes(count)
        )

        def fit(work: Work) -> FitResult:
            epochs = trainer.run(work, plans)
            with closing(work.reader.plain_views(work.group.share(work.sources))) as views:
                batches = encoder.encode(plans[FEATURES_PASS], views)
                class_tokens = (pooled[0] for batch in batches for pooled in batch)
                of_all_processes = work.group.joined(class_tokens, count)
                features = stacked(work.counted("features", of_all_processes), count)
            head.add_task(features, task)
            return FitResult(encoder.network.arrays(), epochs=epochs)

        return fit


@dataclass(frozen=True)
class PromptedStatistics:
    """A pool of prompts that each task trains, under a statistics head."""

    model: Model
    encoder: TorchEncoder
    head: StatisticsHead

    @cached_property
    def classifier(self) -> Classifier[StatisticsHead]:
        return Classifier(self.encoder, self.head)

    @property
    def calibrated(self) -> Mapping[str, Classifier[StatisticsHead]]:
        return {HEAD: self.classifier}

    def arrays(self) -> Arrays:
        return self.encoder.network.arrays()

    def keep(self, classes: list[int]) -> Arrays:
        return _network_keeping(self.encoder, classes)

    def plan(self, recipe: Recipe, task: Task, reading_bytes: int) -> Fit:
        encoder = _grown(self.encoder, recipe, task)
        fitting = HeadFitting(self.model, HEAD, self.head, task)
        host_bytes = reading_bytes + fitting.bytes
        training = PromptTraining(encoder, recipe, fitting, host_bytes, self.head.count)

        def fit(work: Work) -> FitResult:
            plan = training.features_plan
            if encoder.network.prompts.trained():
                # Untrained prompts are noise, but later tasks must meet the old classes' features.
                start = encoder if task.key.task > 1 else encoder.with_prefixes(None)
                before = fitting.read(work, start, plan, views=1)
                features, epochs = training.run(work, before=before, after=fitting)
                scores = features.held_out.scores([UNSEEN])
            else:
                epochs = 0
                features = fitting.read(work, encoder, plan)
                scores = features.held_out.scores(FOLDS)
            return replace(features.result(scores), arrays=encoder.network.arrays(), epochs=epochs)

        return fit


class PromptTraining:
    """Training prompts against a statistics head, on all of a task's images but one fold."""

    def __init__(
        self,
        encoder: TorchEncoder,
        recipe: Recipe,
        fitting: HeadFitting,
        host_bytes: int,
        features: int,
    ) -> None:
        """The encoder has been grown for the task. The head reads so many leading `features`."""
        self.encoder = encoder
        self._design = fitting.head.design
        self._features = features
        task = fitting.task
        self._seen = [image for image, fold in enumerate(fitting.split.folds) if fold != UNSEEN]
        # Planning needs its shape.
        self._fix_head_on(Moments.zeros(classes=task.known + task.new_classes, features=features))
        seen = replace(task, labels=[task.labels[image] for image in self._seen])
        self.trainer = Trainer(recipe, encoder, seen)
        self._plans = plan_task(self.trainer, host_bytes=host_bytes, views=fitting.passes)
        self.features_plan = self._plans[FEATURES_PASS]

    def run(
        self, work: Work, *, before: TaskFeatures, after: HeadFitting, views: int | None = None
    ) -> tuple[TaskFeatures, int]:
        """Train on a head of the features from before. Gives the new features, and the epochs."""
        self._fix_head_on(before.held_out.moments(without=UNSEEN))
        sources = [work.sources[image] for image in self._seen]
        epochs = self.trainer.run(replace(work, sources=sources), self._plans)
        features = after.read(
            work, self.encoder, self.features_plan, views=views, after_training=True
        )
        if after.evidence.classes and self.encoder.network.prompts.drifts:
            features.held_out.follow_drift(before.held_out)
        return features, epochs

    def _fix_head_on(self, moments: Moments) -> None:
        head = self.encoder.network.head
        assert isinstance(head, FixedHead)
        target = self._design.fitted(moments.leading(self._features))
        head.fix_on(target, self.encoder.engine.upload)


def _grown(encoder: TorchEncoder, recipe: Recipe, task: Task) -> TorchEncoder:
    """A copy of the encoder, ready for the task. Raises if it would have nothing to learn."""
    grown = encoder.grown(task)
    masked = isinstance(recipe.head, MaskedLinear | Projection)
    rivals = len(task.classes) if masked else task.known + task.new_classes
    if rivals < 2 and (isinstance(recipe.head, Linear) or grown.network.prompts.trained()):
        raise EverlearnError(
            "This task has one class, and this method learns only by telling classes apart. Add "
            "images of another class, or use the method auto."
        )
    return grown


def _network_keeping(encoder: TorchEncoder, classes: list[int]) -> Arrays:
    network = encoder.network.copy()
    network.keep(classes)
    return network.arrays()
