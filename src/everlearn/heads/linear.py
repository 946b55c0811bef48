"""The papers' head: one linear layer, trained with other tasks' classes masked out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from everlearn.backbone.vit import Architecture, Encoding
from everlearn.errors import EverlearnError


@dataclass(frozen=True)
class MaskedLinear:
    name: ClassVar[str] = "masked-linear"

    def check_task(self, classes: Sequence[str]) -> None:
        if len(classes) < 2:
            raise EverlearnError(
                f"This task has one class, {classes[0]!r}, and this method learns only by telling "
                "a task's classes apart. Add images of another class, or use the method auto."
            )

    def build(self, shape: Architecture) -> "LinearHead":
        return LinearHead(shape.width)


class LinearHead(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(0, width), requires_grad=False)
        self.bias = nn.Parameter(torch.empty(0), requires_grad=False)

    def begin_task(self, new_classes: int, rng: np.random.Generator) -> None:
        """Add rows from U(±1/√D), as in the papers: starting at zero changes their results."""
        width = self.weight.shape[1]
        rows = torch.from_numpy(rng.uniform(-1, 1, (new_classes, width + 1)) / width**0.5)
        rows = rows.to(self.weight)
        self.weight = nn.Parameter(torch.cat([self.weight, rows[:, :-1]]), requires_grad=False)
        self.bias = nn.Parameter(torch.cat([self.bias, rows[:, -1]]), requires_grad=False)

    def keep(self, classes: list[int]) -> None:
        self.weight = nn.Parameter(self.weight[classes], requires_grad=False)
        self.bias = nn.Parameter(self.bias[classes], requires_grad=False)

    def trained(self) -> list[nn.Parameter]:
        return [self.weight, self.bias]

    def read(self, encoding: Encoding) -> Tensor:
        return encoding.class_token

    def forward(self, features: Tensor) -> Tensor:
        """[B, D] -> logits of every known class [B, C]."""
        return F.linear(features, self.weight, self.bias)

    def answer(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The best class, its softmax share, and never "unknown", each [B]."""
        scores, classes = self(features).softmax(dim=-1).max(dim=-1)
        return classes, scores, torch.zeros_like(classes, dtype=torch.bool)

    def loss(self, features: Tensor, labels: Tensor, task_classes: Tensor) -> Tensor:
        """Mean cross-entropy among the task's classes. Other classes' rows get no gradient."""
        mask = torch.full_like(self.bias, -torch.inf).index_fill_(0, task_classes, 0)
        return F.cross_entropy(self(features) + mask, labels)
