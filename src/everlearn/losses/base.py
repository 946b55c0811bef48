"""The loss that every method starts from: cross-entropy, and the prompts' own key loss."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from everlearn.backbone.vit import ViT
from everlearn.heads.linear import LinearHead
from everlearn.heads.projection import ProjectionHead
from everlearn.heads.statistics import StatisticsHead
from everlearn.keyed import Key
from everlearn.network.classifier import Classifier
from everlearn.network.network import Input, Pass
from everlearn.prompts.base import CURRENT
from everlearn.task import Task
from everlearn.tokens.sampling import Sampler


@dataclass(frozen=True)
class Examples:
    """A micro-batch."""

    pixels: Tensor
    labels: Tensor
    batch: int
    """How many images the whole batch has."""
    sampler: Sampler
    key: Key
    epoch: int
    images: Sequence[int]

    def rngs(self, purpose: str) -> list[np.random.Generator]:
        """One for each image, the same in whichever micro-batch it falls."""
        return [self.key.rng(purpose, self.epoch, image) for image in self.images]


class Objective:
    """A loss for one task. Calling it gives the mean over a micro-batch, and changes nothing."""

    passes = 1
    """How many prompted passes an image takes."""
    other_bytes = 0
    """What one image takes in a network of the loss's own."""

    def __init__(self, classifier: Classifier, task: Task) -> None:
        self.network, self.engine, self.task = classifier.network, classifier.engine, task
        self.device, self.shape = classifier.engine.device, classifier.vit.shape
        self.classes = torch.tensor(task.classes, device=self.device)
        self.weights: list[Tensor] = []
        """Those that train along, and end with the task."""
        head = self.network.head
        # A projection is solved for and has no gradient to give.
        self.head: LinearHead | StatisticsHead = (
            self.throwaway_head() if isinstance(head, ProjectionHead) else head
        )

    def __call__(self, vit: ViT, examples: Examples) -> Tensor:
        return self.usual_loss(self.run(vit, self.input(vit, examples)), examples)

    def input(self, vit: ViT, examples: Examples) -> Input:
        drawn = [rng.gumbel(size=self.shape.patches) for rng in examples.rngs("patches")]
        noise = self.engine.upload(np.array(drawn, np.float32))
        return self.network.input(vit, examples.pixels, examples.sampler, noise)

    def run(self, vit: ViT, given: Input) -> Pass:
        """A pass under the current task's prompts."""
        tasks = torch.full((len(given.tokens),), CURRENT, device=self.device)
        return self.network.prompted(vit, given, tasks)

    def usual_loss(self, seen: Pass, examples: Examples) -> Tensor:
        keys = self.network.prompts.key_loss(seen.queries, examples.labels, examples.batch)
        return self.head.loss(seen.features, examples.labels, self.classes) + keys

    def throwaway_head(self) -> LinearHead:
        head = LinearHead(self.shape.width, masked=True).to(self.device, torch.float32)
        head.begin_task(self.task, "throwaway head")
        self.weights += head.requires_grad_().trained()
        return head


@dataclass(frozen=True)
class CrossEntropy:
    name: ClassVar[str] = "cross-entropy"

    def build(self, classifier: Classifier, task: Task) -> Objective:
        return Objective(classifier, task)
