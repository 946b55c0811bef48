"""The heads that live in torch: trained, solved for, or fixed while prompts train against them."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from everlearn.model.arrays import Floats
from everlearn.recipes.parts import Linear, Projection, Statistics
from everlearn.recipes.task import Task
from everlearn.results import Answers
from everlearn.runtime.runtime import FLOAT
from everlearn.stats.head import StatisticsHead, read_features
from everlearn.train.vit import Encoding

# RanPAC's ridge is the best of these powers of ten, on a sample of a task's images.
RIDGE_POWERS = range(-8, 9)
LARGEST_SAMPLE = 5000
# How many images are projected at a time.
CHUNK = 256


class TorchHead(nn.Module):
    """What a network asks of its head. This base holds nothing, and reads the class token."""

    def begin_task(self, task: Task) -> None:
        """Make room for the task's new classes."""

    def keep(self, classes: list[int]) -> None:
        """Forget all other classes."""

    def restored(self, classes: int) -> None:
        """Raise ValueError unless the tensors just loaded make sense."""

    def trained(self) -> list[nn.Parameter]:
        return []

    def read(self, encoding: Encoding) -> Tensor:
        return encoding.class_token


class FixedHead(TorchHead):
    """A statistics head's scorer on tensors. It stays as it is, and only the features move."""

    def fix_on(self, head: StatisticsHead, upload: Callable[[Any], Tensor]) -> None:
        """Score from now on as this statistics head does."""
        self.scorer = head.scorer.converted(upload)
        self.count = head.count
        self.lengths = None if head.lengths is None else upload(head.lengths)

    def read(self, encoding: Encoding) -> Tensor:
        width = encoding.class_token.shape[1]
        return read_features(encoding.pooled, self.lengths, width=width, count=self.count)

    def forward(self, features: Tensor) -> Tensor:
        return self.scorer(features)[0]

    def loss(self, features: Tensor, labels: Tensor, task_classes: Tensor) -> Tensor:
        """Mean cross-entropy among all classes."""
        return F.cross_entropy(self(features), labels)


class LinearHead(TorchHead):
    """One linear layer, trained among all classes or, as in the papers, among the task's alone."""

    def __init__(self, width: int, *, masked: bool) -> None:
        super().__init__()
        self.masked = masked
        self.weight = nn.Parameter(torch.empty(0, width), requires_grad=False)
        self.bias = nn.Parameter(torch.empty(0), requires_grad=False)

    def begin_task(self, task: Task, purpose: str = "head") -> None:
        """Add rows from U(±1/√D), as in the papers: starting at zero changes their results."""
        count = task.known + task.new_classes - len(self.bias)
        width = self.weight.shape[1]
        drawn = task.key.rng(purpose).uniform(-1, 1, (count, width + 1)) / width**0.5
        rows = torch.from_numpy(drawn).to(self.weight)
        self.weight = nn.Parameter(torch.cat([self.weight, rows[:, :-1]]), requires_grad=False)
        self.bias = nn.Parameter(torch.cat([self.bias, rows[:, -1]]), requires_grad=False)

    def keep(self, classes: list[int]) -> None:
        self.weight = nn.Parameter(self.weight[classes], requires_grad=False)
        self.bias = nn.Parameter(self.bias[classes], requires_grad=False)

    def trained(self) -> list[nn.Parameter]:
        return [self.weight, self.bias]

    def forward(self, features: Tensor) -> Tensor:
        """[B, D] -> logits of every known class [B, C]."""
        return F.linear(features, self.weight, self.bias)

    def answer(self, features: Tensor) -> Answers:
        logits = self(features)
        return _all_known(logits, logits.softmax(dim=-1))

    def loss(self, features: Tensor, labels: Tensor, task_classes: Tensor) -> Tensor:
        """Mean cross-entropy. If masked, other tasks' classes take no part and get no gradient."""
        logits = self(features)
        if self.masked:
            logits = logits + torch.full_like(self.bias, -torch.inf).index_fill_(0, task_classes, 0)
        return F.cross_entropy(logits, labels)


class Gram(nn.Module):
    """The Gram matrix. It is a module apart, as it grows with the first task, not the classes."""

    matrix: Tensor

    def __init__(self, matrix: Tensor) -> None:
        super().__init__()
        self.register_buffer("matrix", matrix)


class ProjectionHead(TorchHead):
    """RanPAC's head (McDonnell et al., NeurIPS 2023): ridge regression on a wide random projection.

    With h = ReLU(f·projection) of width W, it holds Σ hhᵀ, each class's Σ h and the solution.
    """

    projection: Tensor
    sums: Tensor
    weight: Tensor
    ridge: Tensor

    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        self.width = width
        self.gram = Gram(torch.empty(0, 0))
        self.register_buffer("projection", torch.zeros(features, width))
        self.register_buffer("sums", torch.zeros(0, width))
        self.register_buffer("weight", torch.zeros(0, width))
        self.register_buffer("ridge", torch.zeros(()))

    def begin_task(self, task: Task) -> None:
        if task.key.task == 1:
            drawn = task.key.rng("head").standard_normal(self.projection.shape, np.float32)
            self.projection = torch.from_numpy(drawn).to(self.projection)
        new_rows = (0, 0, 0, task.new_classes)
        self.sums = F.pad(self.sums, new_rows)
        self.weight = F.pad(self.weight, new_rows)

    def keep(self, classes: list[int]) -> None:
        self.sums = self.sums[classes]
        self.weight = self.weight[classes]

    def restored(self, classes: int) -> None:
        if len(self.gram.matrix) not in (0, self.width):
            raise ValueError("its sums are not as wide as its projection")

    def forward(self, features: Tensor) -> Tensor:
        """[B, D] -> estimates of the one-hot label [B, C]."""
        return self._projected(features) @ self.weight.T

    def answer(self, features: Tensor) -> Answers:
        estimates = self(features)
        return _all_known(estimates, estimates.clamp(0, 1))

    def fitting_bytes(self, images: int) -> int:
        """What `add` takes: features and new sums, then choosing the ridge or solving."""
        sample = min(images, LARGEST_SAMPLE)
        square = self.width**2
        choosing = 3 * sample * self.width + 8 * sample**2
        held = 2 * images * len(self.projection) + (2 * CHUNK + 4 * len(self.sums)) * self.width
        return FLOAT * (held + square + max(choosing, square))

    def add_task(self, features: Floats, task: Task) -> None:
        """Learn a task from its images' class tokens [B, D]."""
        device = self.projection.device
        labels = torch.tensor(task.labels, device=device)
        self.add(torch.from_numpy(features).to(device), labels, task.key.rng("sample"))

    def add(self, features: Tensor, labels: Tensor, rng: np.random.Generator) -> None:
        """End a task: add its images [B, D] to the sums, choose the ridge, and solve."""
        sums = self.sums.clone()
        old = self.gram.matrix
        gram = old.clone() if len(old) else old.new_zeros(self.width, self.width)
        targets = F.one_hot(labels, len(sums)).to(sums)
        for rows, wanted in zip(features.split(CHUNK), targets.split(CHUNK), strict=True):
            projected = self._projected(rows)
            gram.addmm_(projected.T, projected)
            sums.addmm_(wanted.T, projected)

        # A smaller ridge would be lost in the rounding of the sums.
        rounding = torch.finfo(gram.dtype).eps * float(gram.diagonal().sum())
        least = math.ceil(math.log10(1e-8 + rounding))
        sample = rng.permutation(len(labels))[:LARGEST_SAMPLE].tolist()
        ridges = [10.0**power for power in RIDGE_POWERS if power >= least]
        if len(sample) >= 5 and ridges:
            ridge = best_ridge(self._projected(features[sample]), targets[sample], ridges)
        else:
            ridge = max(float(self.ridge), 10.0**least)

        factor = gram.clone().T  # in this layout it is factored in place
        factor.diagonal().add_(ridge)
        torch.linalg.cholesky(factor, out=factor)
        half = torch.linalg.solve_triangular(factor, sums.T, upper=False)
        self.weight = torch.linalg.solve_triangular(factor.T, half, upper=True).T.contiguous()
        self.gram = Gram(gram)
        self.sums = sums
        self.ridge = self.ridge.new_tensor(ridge)

    def _projected(self, features: Tensor) -> Tensor:
        return (features @ self.projection).relu_()


def best_ridge(rows: Tensor, targets: Tensor, ridges: list[float]) -> float:
    """The ridge with the least squared error on the last fifth, when fitted to the rest.

    The fit is over images rather than features, so that one small decomposition serves them all.
    """
    fitted = len(rows) - len(rows) // 5
    rows = rows.double()
    kernel = rows @ rows[:fitted].T
    values, vectors = torch.linalg.eigh(kernel[:fitted])
    left = kernel[fitted:] @ vectors
    right = vectors.T @ targets[:fitted].double()

    def error(ridge: float) -> float:
        return float((left / (values + ridge) @ right - targets[fitted:]).square().sum())

    return min(ridges, key=error)


def build_head(kind: Linear | Statistics | Projection, width: int) -> TorchHead:
    if isinstance(kind, Linear):
        return LinearHead(width, masked=kind.masked)
    if isinstance(kind, Projection):
        return ProjectionHead(width, kind.width)
    return FixedHead()


def _all_known(logits: Tensor, scores: Tensor) -> Answers:
    """The answers of a head that never says "unknown"."""
    similarity = torch.ones_like(scores[:, 0])
    return Answers(
        label=logits.argmax(dim=-1),
        scores=scores,
        similarity=similarity,
        unknown=similarity < 0,  # all false, as is `unlike`
        logits=logits,
        unlike=scores < 0,
    )
