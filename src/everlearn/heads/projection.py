"""RanPAC's head (McDonnell et al., NeurIPS 2023): ridge regression on a wide random projection."""

import math
from dataclasses import dataclass
from typing import Annotated, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from msgspec import Meta
from torch import Tensor, nn

from everlearn.backbone.vit import Architecture, Encoding
from everlearn.engine.plans import FLOAT
from everlearn.heads.answers import Answers
from everlearn.task import Task

POWERS = range(-8, 9)
LARGEST_SAMPLE = 5000
CHUNK = 256


@dataclass(frozen=True)
class Projection:
    name: ClassVar[str] = "projection"
    width: Annotated[int, Meta(ge=1, le=30000)] = 10000

    def build(self, shape: Architecture) -> "ProjectionHead":
        return ProjectionHead(shape.width, self.width)


class Gram(nn.Module):
    """A module of its own, since it grows with the first task and not with the classes."""

    matrix: Tensor

    def __init__(self, matrix: Tensor) -> None:
        super().__init__()
        self.register_buffer("matrix", matrix)


class ProjectionHead(nn.Module):
    """With h = ReLU(f·projection) of width W: Σ hhᵀ [W, W], each class's Σ h, and the solution."""

    projection: Tensor
    sums: Tensor
    weight: Tensor
    ridge: Tensor

    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        self.width, self.gram = width, Gram(torch.empty(0, 0))
        shapes = {"projection": (features, width), "sums": (0, width), "weight": (0, width)}
        for name, shape in (shapes | {"ridge": ()}).items():
            self.register_buffer(name, torch.zeros(shape))

    def begin_task(self, task: Task) -> None:
        if task.key.task == 1:
            drawn = task.key.rng("head").standard_normal(self.projection.shape, np.float32)
            self.projection = torch.from_numpy(drawn).to(self.projection)
        more = (0, 0, 0, task.new_classes)
        self.sums, self.weight = F.pad(self.sums, more), F.pad(self.weight, more)

    def keep(self, classes: list[int]) -> None:
        self.sums, self.weight = self.sums[classes], self.weight[classes]

    def restored(self, classes: int) -> None:
        if len(self.gram.matrix) not in (0, self.width):
            raise ValueError("its sums are not as wide as its projection")

    def trained(self) -> list[nn.Parameter]:
        return []

    def read(self, encoding: Encoding) -> Tensor:
        return encoding.class_token

    def forward(self, features: Tensor) -> Tensor:
        """[B, D] -> estimates of the one-hot label [B, C]."""
        return self._projected(features) @ self.weight.T

    def answer(self, features: Tensor) -> Answers:
        estimates = self(features)
        return Answers.all_known(estimates, estimates.clamp(0, 1))

    def fitting_bytes(self, images: int) -> int:
        """The features and new sums, beside what choosing the ridge or solving with it takes."""
        sample, square = min(images, LARGEST_SAMPLE), self.width**2
        choosing = 3 * sample * self.width + 8 * sample**2
        held = 2 * images * len(self.projection) + (2 * CHUNK + 4 * len(self.sums)) * self.width
        return FLOAT * (held + square + max(choosing, square))

    def add(self, features: Tensor, labels: Tensor, rng: np.random.Generator) -> None:
        """End a task: add its images [B, D] to the sums, choose the ridge, and solve."""
        old, sums = self.gram.matrix, self.sums.clone()
        gram = old.clone() if len(old) else old.new_zeros(self.width, self.width)
        targets = F.one_hot(labels, len(sums)).to(sums)
        for rows, wanted in zip(features.split(CHUNK), targets.split(CHUNK), strict=True):
            projected = self._projected(rows)
            gram.addmm_(projected.T, projected)
            sums.addmm_(wanted.T, projected)

        # A smaller ridge would be lost in the rounding of the sums.
        least = math.ceil(
            math.log10(1e-8 + torch.finfo(gram.dtype).eps * float(gram.diagonal().sum()))
        )
        sample = rng.permutation(len(labels))[:LARGEST_SAMPLE].tolist()
        ridges = [10.0**power for power in POWERS if power >= least]
        if len(sample) >= 5 and ridges:
            ridge = best_ridge(self._projected(features[sample]), targets[sample], ridges)
        else:
            ridge = max(float(self.ridge), 10.0**least)

        factor = gram.clone().T  # in this layout it is factored in place
        factor.diagonal().add_(ridge)
        torch.linalg.cholesky(factor, out=factor)
        half = torch.linalg.solve_triangular(factor, sums.T, upper=False)
        self.weight = torch.linalg.solve_triangular(factor.T, half, upper=True).T.contiguous()
        self.gram, self.sums, self.ridge = Gram(gram), sums, self.ridge.new_tensor(ridge)

    def _projected(self, features: Tensor) -> Tensor:
        return (features @ self.projection).relu_()


def best_ridge(rows: Tensor, targets: Tensor, ridges: list[float]) -> float:
    """The one with the least squared error on the last fifth, when fitted to the rest.

    The fit is over images rather than features, so that one small decomposition serves them all.
    """
    fitted, rows = len(rows) - len(rows) // 5, rows.double()
    kernel = rows @ rows[:fitted].T
    values, vectors = torch.linalg.eigh(kernel[:fitted])
    left, right = kernel[fitted:] @ vectors, vectors.T @ targets[:fitted].double()

    def error(ridge: float) -> float:
        return float((left / (values + ridge) @ right - targets[fitted:]).square().sum())

    return min(ridges, key=error)
