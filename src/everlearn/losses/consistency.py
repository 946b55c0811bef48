"""C-Prompt's losses: earlier heads stay quiet on new images, and any task's prompts will do."""

from dataclasses import dataclass
from typing import Annotated, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from msgspec import Meta
from torch import Tensor

from everlearn.backbone.vit import ViT
from everlearn.heads.linear import LinearHead
from everlearn.losses.base import CrossEntropy, Examples, Objective
from everlearn.network.classifier import Classifier
from everlearn.prompts.consistent import TaskTokens
from everlearn.task import Task


@dataclass(frozen=True)
class Consistency(CrossEntropy):
    name: ClassVar[str] = "consistency"
    weight: Annotated[float, Meta(ge=0)] = 1.0
    temperature: Annotated[float, Meta(ge=1)] = 1.15
    margin: Annotated[float, Meta(ge=0)] = 0.1

    def build(self, classifier: Classifier, task: Task) -> Objective:
        return _Consistent(classifier, task, self)

    def smoothing(self, earlier: Tensor, best_current: Tensor) -> Tensor:
        """One earlier head's term, from its logits [B, C] and the current head's best [B]."""
        beaten = best_current > earlier.amax(dim=-1) + self.margin
        softened = earlier.detach() / torch.where(beaten, 1, self.temperature).to(earlier)[:, None]
        return F.cross_entropy(earlier, softened.softmax(dim=-1))


class _Consistent(Objective):
    """A task's head is its classes' rows of the one linear layer."""

    passes = 2

    def __init__(self, classifier: Classifier, task: Task, settings: Consistency) -> None:
        super().__init__(classifier, task)
        prompts, head = self.network.prompts, self.network.head
        assert isinstance(prompts, TaskTokens)
        assert isinstance(head, LinearHead)
        self.settings, self.tasks = settings, len(prompts.tokens)
        self.kept_head, self.head = head, self.throwaway_head()
        routes = prompts.routes
        absent = ~torch.isin(routes.classes, self.classes)  # one that comes again is current
        rows = (routes.classes[absent & (routes.tasks == old)] for old in range(self.tasks - 1))
        self.earlier_heads = [each for each in rows if len(each)]

    def __call__(self, vit: ViT, examples: Examples) -> Tensor:
        given, head = self.input(vit, examples), self.kept_head
        seen = self.run(vit, given)
        logits = F.linear(seen.features, head.weight.detach(), head.bias.detach())
        best = logits[:, self.classes].amax(dim=-1)
        terms = [self.settings.smoothing(logits[:, rows], best) for rows in self.earlier_heads]

        drawn = [rng.integers(self.tasks) for rng in examples.rngs("task")]
        under_any = self.network.prompted(vit, given, self.engine.upload(np.array(drawn)))
        return (
            self.usual_loss(seen, examples)
            + self.settings.weight * sum(terms) / max(1, len(terms))
            + head.loss(under_any.features, examples.labels, self.classes)
        )
