"""The one training loop."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from everlearn.backbone.vit import ViT
from everlearn.engine.adam import Adam
from everlearn.engine.engine import Workload
from everlearn.engine.lanes import in_lanes
from everlearn.engine.plans import Plan
from everlearn.engine.recompute import recomputing
from everlearn.errors import EverlearnError
from everlearn.images.decode import Pixels, Source
from everlearn.images.reader import Reader
from everlearn.keyed import Key
from everlearn.meters.memory import release_freed_memory
from everlearn.meters.tensors import saved_bytes
from everlearn.methods.classifier import Classifier
from everlearn.methods.findings import Findings
from everlearn.methods.recipe import Recipe, Stage, Training
from everlearn.results import OnProgress
from everlearn.streams import chunks

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Batch:
    epoch: int
    images: Sequence[int]
    """Places in the task's list of images."""


def batches_of(images: int, training: Training, epoch: int, key: Key) -> list[Batch]:
    """An epoch's shuffled batches. A partial one is never dropped if it is the only one."""
    order, size = key.rng("order", epoch).permutation(images).tolist(), training.batch
    images = min(images, training.epoch_images or images)
    if training.partial_batch == "drop" and images > size:
        images -= images % size
    return [Batch(epoch, order[at : min(at + size, images)]) for at in range(0, images, size)]


class Trainer:
    """Trains a classifier, grown for its task, on images with these class numbers."""

    def __init__(
        self, recipe: Recipe, classifier: Classifier, labels: Sequence[int], key: Key
    ) -> None:
        self.recipe, self.classifier, self.labels, self.key = recipe, classifier, labels, key
        self.network, self.vit, self.engine = classifier.network, classifier.vit, classifier.engine
        self.classes = torch.tensor(sorted(set(labels)), device=self.engine.device)
        parts = self.network.trained()
        weights = [weight for part in parts.values() for weight in part]
        self.optimiser = Adam(weights, recipe.training.clip)
        self.stages = [
            stage for stage in recipe.stages() if any(parts[name] for name in stage.trained)
        ]

    def plan(self, reading_bytes: int) -> dict[Stage, Plan]:
        """How each stage will run. Raises if one cannot."""
        plans = self.engine.plan(
            self.vit,
            self.workloads(),
            rehearse=self.rehearse,
            tensor_bytes=self.reserved_bytes(),
            host_bytes=reading_bytes,
        )
        return dict(zip(self.stages, plans, strict=True))

    def workloads(self) -> list[Workload]:
        def workload(stage: Stage) -> Workload:
            trained = sum(weight.nbytes for weight in self.network.train_only(stage.trained))
            return Workload(
                batch=min(self.recipe.training.batch, len(self.labels)),
                saved_bytes=self._saved_bytes(lambda: self._blank_loss(self.vit, stage)),
                # Temporaries of the parts, and gradients: growing, and waiting to be summed.
                lane_bytes=self.network.nbytes + 2 * trained,
            )

        return [workload(stage) for stage in self.stages]

    def reserved_bytes(self) -> int:
        """For the penalty's backward pass and the update, then the copies made to save."""
        self.network.train_only(self.stages[0].trained if self.stages else ())
        return 4 * self._saved_bytes(self.network.prompts.penalty) + 2 * self.network.nbytes

    def rehearse(self, vit: ViT) -> None:
        for stage in self.stages[:1]:
            self.network.train_only(stage.trained)
            self._blank_loss(vit, stage).backward()
        self.network.zero_grad()

    def run(
        self,
        plans: dict[Stage, Plan],
        sources: Sequence[Source],
        reader: Reader,
        progress: OnProgress,
    ) -> Findings:
        training, done = self.recipe.training, 0
        epochs = sum(len(stage.epochs) for stage in self.stages)
        wanted = training.prompt_share and self.network.prompts.trained()
        if wanted and not any("prompts" in stage.trained for stage in self.stages):
            log.warning("With %d epoch(s), none is left to train the prompts.", training.epochs)
        for stage in self.stages:
            release_freed_memory()  # another plan may not reuse what the last one freed
            for epoch in stage.epochs:
                batches = batches_of(len(sources), training, epoch, self.key)
                order = [image for batch in batches for image in batch.images]
                draws = ((sources[image], self.key.rng("crop", epoch, image)) for image in order)
                activity = f"epoch {epoch + 1}/{epochs}, {stage.name}"
                with closing(reader.training_views(draws)) as views:
                    for batch in batches:
                        self.step(stage, plans[stage], batch, views)
                        done += len(batch.images)
                        progress(activity, done, len(order) * epochs)
                self._require_finite(epoch)
        self.network.train_only(())
        return Findings(epochs)

    def step(self, stage: Stage, plan: Plan, batch: Batch, views: Iterator[Pixels]) -> None:
        self.accumulate(stage, plan, batch, views)
        self.optimiser.step(self.recipe.training.rate_in(batch.epoch))

    def accumulate(self, stage: Stage, plan: Plan, batch: Batch, views: Iterator[Pixels]) -> None:
        """Work out the whole batch's gradient, a micro-batch at a time."""
        weights = self.network.train_only(stage.trained)
        vit = recomputing(self.vit) if plan.recompute else self.vit

        def gradients(micro_batch: list[tuple[int, Pixels]]) -> Sequence[Tensor]:
            images, decoded = zip(*micro_batch, strict=True)
            loss = self._loss(vit, stage, Batch(batch.epoch, images), decoded)
            return torch.autograd.grad(loss * (len(images) / len(batch.images)), weights)

        micro_batches = chunks(zip(batch.images, views, strict=False), plan.micro_batch)
        for parts in in_lanes(plan.lanes, gradients, micro_batches):
            for weight, part in zip(weights, parts, strict=True):
                weight.grad = part.contiguous() if weight.grad is None else weight.grad.add_(part)
        if "prompts" in stage.trained and (penalty := self.network.prompts.penalty()) is not None:
            penalty.backward()

    def _loss(self, vit: ViT, stage: Stage, batch: Batch, views: Sequence[Pixels]) -> Tensor:
        device, network = self.engine.device, self.network
        rngs = (self.key.rng("patches", batch.epoch, image) for image in batch.images)
        noise = np.array([rng.gumbel(size=vit.shape.patches) for rng in rngs], np.float32)
        labels = torch.tensor([self.labels[image] for image in batch.images], device=device)
        pixels = self.classifier.pixels(views)
        features = network.features(vit, pixels, stage.tokens, torch.from_numpy(noise).to(device))
        return network.head.loss(features, labels, self.classes)

    def _blank_loss(self, vit: ViT, stage: Stage) -> Tensor:
        return self._loss(vit, stage, Batch(0, [0]), [self.classifier.blank_view()])

    def _saved_bytes(self, forward: Callable[[], object]) -> int:
        return saved_bytes(forward, [*self.vit.parameters(), *self.network.parameters()])

    def _require_finite(self, epoch: int) -> None:
        if not all(weight.isfinite().all() for weight in self.optimiser.moments):
            raise EverlearnError(
                f"Training broke down in epoch {epoch + 1}: the weights are no longer finite. "
                "Nothing was changed. Check the backbone's weights and the learning rate."
            )
