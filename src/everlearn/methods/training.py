"""The one training loop."""

import logging
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, cycle, islice

import numpy as np
import torch
from torch import Tensor

from everlearn.backbone.vit import ViT
from everlearn.engine.lanes import in_lanes
from everlearn.engine.optimisers import Optimiser
from everlearn.engine.plans import FLOAT, Plan, Workload
from everlearn.engine.recompute import recomputing
from everlearn.errors import EverlearnError
from everlearn.heads.statistics import StatisticsHead
from everlearn.images.reader import Reader
from everlearn.images.sources import Pixels, Source
from everlearn.keyed import Key
from everlearn.losses.base import Examples
from everlearn.meters.memory import release_freed_memory
from everlearn.meters.tensors import saved_bytes
from everlearn.methods.findings import Findings
from everlearn.methods.recipe import FEATURES, Recipe, Stage, Training
from everlearn.methods.work import LastEpoch, Work
from everlearn.network.classifier import Classifier, stacked
from everlearn.network.network import is_finite
from everlearn.streams import chunks
from everlearn.task import Task

GENTLE_RATE = 5e-6

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Batch:
    epoch: int
    images: Sequence[int]
    """Places in the task's list of images, which stored images follow."""


def batches_of(
    images: int, training: Training, epoch: int, key: Key, stored: int = 0
) -> list[Batch]:
    """An epoch's shuffled batches, each joined by as many stored images as it has new ones.

    A partial one is never dropped if it is the only one.
    """
    order, size = key.rng("order", epoch).permutation(images).tolist(), training.batch
    replayed = cycle((images + key.rng("replay", epoch).permutation(stored)).tolist())
    images = min(images, training.epoch_images or images)
    if training.partial_batch == "drop" and images > size:
        images -= images % size
    return [
        Batch(epoch, [*new, *islice(replayed, len(new))]) for new in chunks(order[:images], size)
    ]


class Trainer:
    """Trains a classifier that was grown for the task."""

    def __init__(self, recipe: Recipe, classifier: Classifier, task: Task) -> None:
        self.recipe, self.classifier, self.task, self.key = recipe, classifier, task, task.key
        self.network, self.vit, self.engine = classifier.network, classifier.vit, classifier.engine
        replay = self.network.replay
        self.stored: list[Pixels] = [] if replay is None else list(replay.images.numpy())
        self.labels = [*task.labels, *([] if replay is None else replay.labels.tolist())]
        self.objective = recipe.loss.build(classifier, task)
        self.optimiser = Optimiser(recipe.optimiser, recipe.training.clip)
        self._reused: dict[int, Tensor] = {}
        self._loss_sum = torch.zeros((), device=self.engine.device)  # read once an epoch
        parts = self.network.trained()
        self.stages = [
            stage for stage in recipe.stages() if any(parts[name] for name in stage.trained)
        ]

    def plan(self, reading_bytes: int, *, views: int = 0, head_bytes: int = 0) -> dict[Stage, Plan]:
        """How each stage will run. Raises if one cannot.

        A head that is worked out afterwards takes `head_bytes`, and the features of so many views.
        """
        workloads, replay = self._workloads(), self.network.replay
        if views:
            workloads[FEATURES] = self.classifier.workload(views)

        def rehearse(vit: ViT) -> None:
            self._rehearse(vit)
            if views:
                self.classifier.rehearse(vit)

        plans = self.engine.plan(
            self.vit,
            list(workloads.values()),
            rehearse=rehearse,
            tensor_bytes=self._reserved_bytes() + head_bytes,
            host_bytes=reading_bytes + (replay.bytes_with(len(self.task.labels)) if replay else 0),
        )
        return dict(zip(workloads, plans, strict=True))

    def _workloads(self) -> dict[Stage, Workload]:
        batch = min(self.recipe.training.batch, len(self.task.labels)) * (2 if self.stored else 1)
        plain = self.classifier.workload(batch)

        def workload(stage: Stage) -> Workload:
            trained = sum(weight.nbytes for weight in self._weights(stage))
            return Workload(
                batch=batch,
                saved_bytes=self._saved_bytes(lambda: self._blank_loss(self.vit, stage)),
                # Temporaries of the parts, and gradients: growing, and waiting to be summed.
                lane_bytes=plain.lane_bytes + 2 * trained,
                stretch=plain.stretch * self.objective.passes,
                other_bytes=max(plain.other_bytes, self.objective.other_bytes),
            )

        return {stage: workload(stage) for stage in self.stages}

    def _reserved_bytes(self) -> int:
        """For the penalty's backward pass, the trained weights' copies, and reused features."""
        trained = sum(weight.nbytes for stage in self.stages[:1] for weight in self._weights(stage))
        penalty = self._saved_bytes(self.network.prompts.penalty)
        copies = (2 + self.recipe.optimiser.moments) * trained + self.network.nbytes
        views = sum(stage.reused_views for stage in self.stages)
        return 4 * penalty + copies + views * len(self.labels) * self.vit.shape.width * FLOAT

    def _rehearse(self, vit: ViT) -> None:
        for stage in self.stages[:1]:
            # Gradients of a whole backbone would break the very cap that is being planned for.
            weights = self._weights(stage)
            if self.network.backbone is not None:
                self.network.backbone.blocks.requires_grad_(False)
            wanted = [weight for weight in weights if weight.requires_grad]
            torch.autograd.grad(self._blank_loss(vit, stage), wanted, allow_unused=True)

    def run(self, work: Work, against: StatisticsHead | None = None) -> Findings:
        """`against` is a fixed head to train on, in place of the network's own."""
        self.objective.head = against or self.objective.head
        epochs = [(stage, epoch) for stage in self.stages for epoch in stage.epochs]
        self._warn_of_harsh_rate()
        self._warn_of_untrained_parts()
        finished = self._resume(work.last_epoch) if epochs else 0
        if finished:
            log.info("Resuming after epoch %d of %d.", finished, len(epochs))
        for number, (stage, epoch) in enumerate(epochs[finished:], finished):
            if epoch == stage.epochs[0]:
                release_freed_memory()  # another plan may not reuse what the last one freed
            training, stored = self.recipe.training, len(self.stored)
            batches = batches_of(len(work.sources), training, epoch, self.key, stored)
            images = sum(len(batch.images) for batch in batches)
            activity, done = f"epoch {epoch + 1}/{len(epochs)}, {stage.name}", number * images
            steps = self._reusing_steps if stage.reused_views else self._fresh_steps
            for batch in steps(work, stage, batches):
                done += len(batch.images)
                work.progress(activity, done, images * len(epochs))
            self._require_finite(epoch)
            if work.last_epoch is not None:
                state = self.optimiser.arrays(self._all_weights())
                work.last_epoch.write({**state, "epochs": np.array(number + 1)})
        self.network.train_only(())
        self._store(work.sources, work.reader)
        return Findings(len(epochs))

    def step(self, stage: Stage, plan: Plan, batch: Batch, views: Iterator[Pixels]) -> None:
        self.accumulate(stage, plan, batch, views)
        self.optimiser.step(self._weights(stage), self.recipe.training.rate_in(batch.epoch))

    def accumulate(self, stage: Stage, plan: Plan, batch: Batch, views: Iterator[Pixels]) -> None:
        """Work out the whole batch's gradient, from the views of this process's share."""
        weights = self._weights(stage)
        vit = recomputing(self.vit) if plan.recompute else self.vit

        def gradients(micro_batch: list[tuple[int, Pixels]]) -> tuple[Tensor, ...]:
            images, decoded = zip(*micro_batch, strict=True)
            loss = self._loss(vit, stage, batch, images, decoded)
            share = len(images) / len(batch.images)
            found = torch.autograd.grad(loss * share, weights, materialize_grads=True)
            return loss.detach(), *found

        own = self.engine.team.share(batch.images)
        micro_batches = chunks(zip(own, views, strict=False), plan.micro_batch)
        for loss, *parts in in_lanes(plan.lanes, gradients, micro_batches):
            self._loss_sum += loss
            for weight, part in zip(weights, parts, strict=True):
                weight.grad = part.contiguous() if weight.grad is None else weight.grad.add_(part)
        self.engine.team.sum_gradients(weights)
        if "prompts" in stage.trained and (penalty := self.network.prompts.penalty()) is not None:
            penalty.backward()

    def _resume(self, last_epoch: LastEpoch | None) -> int:
        """Take up the epochs that an interrupted run finished, and return how many."""
        if (arrays := self.engine.team.leaders(last_epoch.read() if last_epoch else None)) is None:
            return 0
        self.optimiser.restore(self._all_weights(), arrays)
        return int(arrays["epochs"])

    def _fresh_steps(self, work: Work, stage: Stage, batches: list[Batch]) -> Iterator[Batch]:
        order = (image for batch in batches for image in self.engine.team.share(batch.images))
        with closing(self._views(work, batches[0].epoch, order)) as views:
            for batch in batches:
                self.step(stage, work.plans[stage], batch, views)
                yield batch

    def _reusing_steps(self, work: Work, stage: Stage, batches: list[Batch]) -> Iterator[Batch]:
        """Of the head alone, on the features of one of the stage's first epochs."""
        epoch, weights = batches[0].epoch, self._weights(stage)
        earlier = stage.epochs[stage.epochs.index(epoch) % stage.reused_views]
        if earlier not in self._reused:
            team, count = self.engine.team, len(self.labels)
            with closing(self._views(work, earlier, team.share(range(count)))) as views:
                features = self.classifier.features(work.plans[stage], views)
                self._reused[earlier] = stacked(team.joined(features, count), count)
        for batch in batches:
            rows = self._reused[earlier][self.engine.upload(np.array(batch.images))]
            labels = self._labels_of(batch.images)
            loss = self.objective.head.loss(rows, labels, self.objective.classes)
            loss.backward()
            self._loss_sum += loss.detach()
            self.optimiser.step(weights, self.recipe.training.rate_in(epoch))
            yield batch

    def _views(self, work: Work, epoch: int, order: Iterable[int]) -> Generator[Pixels, None, None]:
        images = [*work.sources, *self.stored]
        draws = ((images[image], self.key.rng("crop", epoch, image)) for image in order)
        return work.reader.training_views(draws)

    def _all_weights(self) -> list[Tensor]:
        """Those that any stage trains, in an order that every run of the task agrees on."""
        return [*chain(*self.network.trained().values()), *self.objective.weights]

    def _weights(self, stage: Stage) -> list[Tensor]:
        """Those that the stage trains. All others are frozen."""
        return self.network.train_only(stage.trained) + self.objective.weights

    def _loss(
        self, vit: ViT, stage: Stage, batch: Batch, images: Sequence[int], views: Sequence[Pixels]
    ) -> Tensor:
        pixels, labels, whole = (
            self.classifier.pixels(views),
            self._labels_of(images),
            len(batch.images),
        )
        examples = Examples(pixels, labels, whole, stage.tokens, self.key, batch.epoch, images)
        return self.objective(vit, examples)

    def _labels_of(self, images: Sequence[int]) -> Tensor:
        return self.engine.upload(np.array([self.labels[image] for image in images], np.int64))

    def _blank_loss(self, vit: ViT, stage: Stage) -> Tensor:
        return self._loss(vit, stage, Batch(0, [0]), [0], [self.classifier.blank_view()])

    def _store(self, sources: Sequence[Source], reader: Reader) -> None:
        def read(images: Iterable[int]) -> Iterator[Pixels]:
            return reader.plain_views(sources[image] for image in images)

        if (replay := self.network.replay) is not None:
            replay.add(self.task.labels, read, self.key.rng("reservoir"))
            log.warning(
                "This model keeps %d of your images in its file, and in its undo copy any that "
                "this task pushed out.",
                len(replay.labels),
            )

    def _warn_of_harsh_rate(self) -> None:
        training = self.recipe.training
        if self.vit.shape.layer_scale and training.rate > 2 * GENTLE_RATE:
            log.warning(
                "A rate of %g was seen to destroy the features of DINOv2, which this backbone "
                "resembles. If accuracy is poor, make the model with --set training.rate=%g.",
                *(training.rate, GENTLE_RATE),
            )

    def _warn_of_untrained_parts(self) -> None:
        training, trained = self.recipe.training, self.network.trained()
        for part in ("prompts", "backbone"):
            wanted = training.prompt_share and trained[part]
            if wanted and not any(part in stage.trained for stage in self.stages):
                log.warning(
                    "With %d epoch(s), none is left to train the %s.", training.epochs, part
                )

    def _saved_bytes(self, forward: Callable[[], object]) -> int:
        return saved_bytes(forward, [*self.vit.parameters(), *self.network.parameters()])

    def _require_finite(self, epoch: int) -> None:
        finite = all(map(is_finite, [self._loss_sum, *self.optimiser.states]))
        if not all(self.engine.team.gathered(finite)):
            raise EverlearnError(
                f"Training broke down in epoch {epoch + 1}: the loss or weights are not finite. "
                "Nothing was changed. Check the backbone's weights and the learning rate."
            )
