"""One linear layer, trained among all classes or, as in the papers, among the task's alone."""

from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from everlearn.backbone.vit import Architecture, Encoding
from everlearn.heads.answers import Answers
from everlearn.task import Task


@dataclass(frozen=True)
class Linear:
    name: ClassVar[str] = "linear"
    masked: ClassVar[bool] = False

    def build(self, shape: Architecture) -> "LinearHead":
        return LinearHead(shape.width, masked=self.masked)


@dataclass(frozen=True)
class MaskedLinear(Linear):
    name: ClassVar[str] = "masked-linear"
    masked: ClassVar[bool] = True


class LinearHead(nn.Module):
    def __init__(self, width: int, *, masked: bool) -> None:
        super().__init__()
        self.masked = masked
        self.weight = nn.Parameter(torch.empty(0, width), requires_grad=False)
        self.bias = nn.Parameter(torch.empty(0), requires_grad=False)

    def begin_task(self, task: Task, purpose: str = "head") -> None:
        """Add rows from U(±1/√D), as in the papers: starting at zero changes their results."""
        count, width = task.known + task.new_classes - len(self.bias), self.weight.shape[1]
        drawn = task.key.rng(purpose).uniform(-1, 1, (count, width + 1)) / width**0.5
        rows = torch.from_numpy(drawn).to(self.weight)
        self.weight = nn.Parameter(torch.cat([self.weight, rows[:, :-1]]), requires_grad=False)
        self.bias = nn.Parameter(torch.cat([self.bias, rows[:, -1]]), requires_grad=False)

    def restored(self, classes: int) -> None:
        """Any finite weights will do."""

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

    def answer(self, features: Tensor) -> Answers:
        logits = self(features)
        return Answers.all_known(logits, logits.softmax(dim=-1))

    def loss(self, features: Tensor, labels: Tensor, task_classes: Tensor) -> Tensor:
        """Mean cross-entropy. If masked, other tasks' classes take no part and get no gradient."""
        logits = self(features)
        if self.masked:
            logits = logits + torch.full_like(self.bias, -torch.inf).index_fill_(0, task_classes, 0)
        return F.cross_entropy(logits, labels)
