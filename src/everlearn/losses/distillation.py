"""Learning without Forgetting (Li and Hoiem, ECCV 2016): old classes' logits are held in place."""

from dataclasses import dataclass
from typing import Annotated, ClassVar

import torch
import torch.nn.functional as F
from msgspec import Meta
from torch import Tensor

from everlearn.backbone.vit import ViT
from everlearn.losses.base import CrossEntropy, Examples, Objective
from everlearn.network.classifier import Classifier
from everlearn.task import Task


@dataclass(frozen=True)
class Distillation(CrossEntropy):
    name: ClassVar[str] = "distillation"
    weight: Annotated[float, Meta(ge=0)] = 1.0
    temperature: Annotated[float, Meta(gt=0)] = 2.0

    def build(self, classifier: Classifier, task: Task) -> Objective:
        return _Distilled(classifier, task, self) if task.known else Objective(classifier, task)


class _Distilled(Objective):
    def __init__(self, classifier: Classifier, task: Task, settings: Distillation) -> None:
        super().__init__(classifier, task)
        assert classifier.previous is not None
        self.settings, self.previous = settings, classifier.previous

    def __call__(self, vit: ViT, examples: Examples) -> Tensor:
        old, temperature = self.previous, self.settings.temperature
        with torch.no_grad():
            targets = old.network.head(old.network.features(old.vit, examples.pixels)) / temperature
        seen = self.run(vit, self.input(vit, examples))
        logits = self.head(seen.features)[:, : self.task.known] / temperature
        term = F.cross_entropy(logits, targets.softmax(dim=-1))
        return self.usual_loss(seen, examples) + self.settings.weight * term
