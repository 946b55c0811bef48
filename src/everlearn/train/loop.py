"""The one training loop."""

import logging
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, cycle, islice

import numpy as np
import torch
from torch import Tensor

from everlearn.errors import EverlearnError
from everlearn.images.reader import Reader
from everlearn.images.sources import ImageSource, Pixels
from everlearn.recipes.recipe import Recipe, Stage, Training
from everlearn.recipes.task import LastEpoch, Task, Work
from everlearn.results import ADVICE, CAVEAT, EPOCH
from everlearn.runtime.device import release_freed_memory
from everlearn.runtime.iterators import chunks, stacked
from everlearn.runtime.random import Key
from everlearn.runtime.runtime import Plan
from everlearn.train.encoder import TorchEncoder
from everlearn.train.engine import in_lanes
from everlearn.train.losses import Examples, build_objective
from everlearn.train.optimisers import Optimiser
from everlearn.train.vit import ViT

# For training a backbone with LayerScale, as DINOv2 has.
HIGHEST_SAFE_RATE = 5e-6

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
    order = key.rng("order", epoch).permutation(images).tolist()
    replayed = cycle((images + key.rng("replay", epoch).permutation(stored)).tolist())
    used = min(images, training.epoch_images or images)
    if training.partial_batch == "drop" and used > training.batch:
        used -= used % training.batch
    return [
        Batch(epoch, [*new, *islice(replayed, len(new))])
        for new in chunks(order[:used], training.batch)
    ]


class Trainer:
    """Trains an encoder's network that was grown for the task."""

    def __init__(self, recipe: Recipe, encoder: TorchEncoder, task: Task) -> None:
        self.recipe = recipe
        self.task = task
        self.key = task.key
        self.encoder = encoder
        self.network = encoder.network
        self.vit = encoder.vit
        self.engine = encoder.engine
        self.group = encoder.engine.runtime.group

        self.stored: list[Pixels] = []
        """Images of earlier tasks to replay. They are numbered after the task's own."""
        self.labels = list(task.labels)
        if self.network.replay is not None:
            self.stored = list(self.network.replay.images.numpy())
            self.labels += self.network.replay.labels.tolist()

        self.objective = build_objective(recipe.loss, encoder, task)
        trained = self.network.trained()
        self.stages = [
            stage for stage in recipe.stages() if any(trained[part] for part in stage.trained)
        ]
        training = recipe.training
        head_factor = training.head_rate / training.rate if training.head_rate else 1
        head_weights = [*trained["head"], *self.objective.weights]
        factors: dict[Tensor, float] = dict.fromkeys(head_weights, head_factor)
        self.optimiser = Optimiser(recipe.optimiser, training.clip, factors)
        self._reused: dict[int, Tensor] = {}
        """All images' class tokens, by the epoch whose views they are of."""
        self._loss_sum = torch.zeros((), device=self.engine.device)  # read once an epoch

    def run(self, work: Work, plans: Mapping[Stage, Plan]) -> int:
        """Train through every stage, from where an earlier run stopped. Gives the epoch count."""
        epochs = [(stage, epoch) for stage in self.stages for epoch in stage.epochs]
        self._warn_of_settings()
        finished = self._resume(work.last_epoch) if epochs else 0
        if finished:
            log.info("Resuming after epoch %d of %d.", finished, len(epochs))
        for number, (stage, epoch) in enumerate(epochs[finished:], finished):
            if epoch == stage.epochs[0]:
                release_freed_memory()  # another plan may not reuse what the last one freed
            batches = batches_of(
                len(work.sources), self.recipe.training, epoch, self.key, len(self.stored)
            )
            images = sum(len(batch.images) for batch in batches)
            activity = f"{EPOCH} {epoch + 1}/{len(epochs)}, {stage.name}"
            done = number * images
            steps = self._reusing_steps if stage.reused_views else self._fresh_steps
            for batch in steps(work, stage, plans[stage], batches):
                done += len(batch.images)
                work.progress(activity, done, images * len(epochs))
            self._require_finite(epoch)
            self._save_epoch(work.last_epoch, finished=number + 1)
        self.network.train_only(())
        self._store_for_replay(work.sources, work.reader)
        return len(epochs)

    def step(self, stage: Stage, plan: Plan, batch: Batch, views: Iterator[Pixels]) -> None:
        """Update the stage's weights by one batch."""
        self.accumulate(stage, plan, batch, views)
        self.optimiser.step(self.train_only(stage), self.recipe.training.rate_in(batch.epoch))

    def accumulate(self, stage: Stage, plan: Plan, batch: Batch, views: Iterator[Pixels]) -> None:
        """Work out the whole batch's gradient, from the views of this process's share."""
        weights = self.train_only(stage)
        vit = self.engine.for_training(self.vit, plan)

        def gradients(micro_batch: list[tuple[int, Pixels]]) -> tuple[Tensor, ...]:
            images, decoded = zip(*micro_batch, strict=True)
            loss = self._loss(vit, stage, batch, images, decoded)
            share = len(images) / len(batch.images)
            found = torch.autograd.grad(loss * share, weights, materialize_grads=True)
            return loss.detach(), *found

        own = self.group.share(batch.images)
        micro_batches = chunks(zip(own, views, strict=False), plan.micro_batch)
        for loss, *parts in in_lanes(plan.lanes, gradients, micro_batches):
            self._loss_sum += loss
            for weight, part in zip(weights, parts, strict=True):
                weight.grad = part.contiguous() if weight.grad is None else weight.grad.add_(part)
        if self.group.size > 1:
            self._sum_over_processes(weights)
        penalty = self.network.prompts.penalty() if "prompts" in stage.trained else None
        if penalty is not None:
            penalty.backward()

    def train_only(self, stage: Stage) -> list[Tensor]:
        """Freeze all but the weights that the stage trains, and return those."""
        return self.network.train_only(stage.trained) + self.objective.weights

    def blank_loss(self, vit: ViT, stage: Stage) -> Tensor:
        """The loss of one blank image, to plan by."""
        return self._loss(vit, stage, Batch(0, [0]), [0], [self.encoder.blank_view()])

    def _sum_over_processes(self, weights: Sequence[Tensor]) -> None:
        for weight in weights:
            if weight.grad is None:  # this process's share of a last batch was empty
                weight.grad = torch.zeros_like(weight)
            self.group.all_reduce(weight.grad)

    def _save_epoch(self, last_epoch: LastEpoch | None, *, finished: int) -> None:
        if last_epoch is not None:
            state = self.optimiser.arrays(self._all_weights())
            last_epoch.write({**state, "epochs": np.array(finished)})

    def _resume(self, last_epoch: LastEpoch | None) -> int:
        """Take up the epochs that an interrupted run finished, and return how many."""
        arrays = self.group.broadcast(last_epoch.read() if last_epoch else None)
        if arrays is None:
            return 0
        self.optimiser.restore(self._all_weights(), arrays)
        return int(arrays["epochs"])

    def _fresh_steps(
        self, work: Work, stage: Stage, plan: Plan, batches: list[Batch]
    ) -> Iterator[Batch]:
        """Step through an epoch on views of its own. Yields each batch when it is done."""
        order = (image for batch in batches for image in self.group.share(batch.images))
        with closing(self._views(work, batches[0].epoch, order)) as views:
            for batch in batches:
                self.step(stage, plan, batch, views)
                yield batch

    def _reusing_steps(
        self, work: Work, stage: Stage, plan: Plan, batches: list[Batch]
    ) -> Iterator[Batch]:
        """Step the head alone through an epoch, on the features of one of the stage's first."""
        epoch = batches[0].epoch
        weights = self.train_only(stage)
        earlier = stage.epochs[stage.epochs.index(epoch) % stage.reused_views]
        if earlier not in self._reused:
            self._reused[earlier] = self._class_tokens(work, plan, earlier)
        for batch in batches:
            rows = self._reused[earlier][self.engine.upload(np.array(batch.images))]
            labels = self._labels_of(batch.images)
            loss = self.objective.head.loss(rows, labels, self.objective.classes)
            loss.backward()
            self._loss_sum += loss.detach()
            self.optimiser.step(weights, self.recipe.training.rate_in(epoch))
            yield batch

    def _class_tokens(self, work: Work, plan: Plan, epoch: int) -> Tensor:
        """[images, D], of every image's view in this epoch."""
        count = len(self.labels)
        with closing(self._views(work, epoch, self.group.share(range(count)))) as views:
            own = (each[0] for tokens in self.encoder.encode(plan, views) for each in tokens)
            class_tokens = stacked(self.group.joined(own, count), count)
        return torch.from_numpy(class_tokens).to(self.engine.device)

    def _views(self, work: Work, epoch: int, order: Iterable[int]) -> Generator[Pixels, None, None]:
        images = [*work.sources, *self.stored]
        draws = ((images[image], self.key.rng("crop", epoch, image)) for image in order)
        return work.reader.training_views(draws)

    def _all_weights(self) -> list[Tensor]:
        """The weights that any stage trains, in an order that every run of the task agrees on."""
        return [*chain(*self.network.trained().values()), *self.objective.weights]

    def _loss(
        self, vit: ViT, stage: Stage, batch: Batch, images: Sequence[int], views: Sequence[Pixels]
    ) -> Tensor:
        examples = Examples(
            pixels=self.encoder.pixels(views),
            labels=self._labels_of(images),
            batch=len(batch.images),
            sampler=stage.tokens,
            key=self.key,
            epoch=batch.epoch,
            images=images,
        )
        return self.objective(vit, examples)

    def _labels_of(self, images: Sequence[int]) -> Tensor:
        return self.engine.upload(np.array([self.labels[image] for image in images], np.int64))

    def _store_for_replay(self, sources: Sequence[ImageSource], reader: Reader) -> None:
        def read(images: Iterable[int]) -> Iterator[Pixels]:
            return reader.plain_views(sources[image] for image in images)

        replay = self.network.replay
        if replay is not None:
            replay.add(self.task.labels, read, self.key.rng("reservoir"))
            log.warning(
                "This model keeps %d of your images in its file, and in its undo copy any that "
                "this task pushed out.",
                len(replay.labels),
                extra=ADVICE,
            )

    def _warn_of_settings(self) -> None:
        training = self.recipe.training
        trained = self.network.trained()
        if self.vit.shape.layer_scale and training.rate > HIGHEST_SAFE_RATE:
            log.warning(
                "A rate of %g may destroy the features of DINOv2, which this backbone resembles. "
                "If accuracy is poor, make the model with --set training.rate=%g, or less.",
                training.rate,
                HIGHEST_SAFE_RATE,
                extra=CAVEAT,
            )
        for part in ("prompts", "backbone"):
            wanted = training.prompt_share > 0 and bool(trained[part])
            if wanted and not any(part in stage.trained for stage in self.stages):
                message = "With %d epoch(s), none is left to train the %s."
                log.warning(message, training.epochs, part, extra=CAVEAT)

    def _require_finite(self, epoch: int) -> None:
        finite = all(map(_is_finite, [self._loss_sum, *self.optimiser.states]))
        if not all(self.group.all_gather(finite)):
            raise EverlearnError(
                f"Training broke down in epoch {epoch + 1}: the loss or weights are not finite. "
                "Nothing was changed. Check the backbone's weights and the learning rate."
            )


def _is_finite(tensor: Tensor) -> bool:
    """Judged by the sum, since `isfinite` makes copies as large as the tensor."""
    return not tensor.is_floating_point() or bool(tensor.sum().isfinite())
