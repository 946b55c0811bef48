"""Accuracy and forgetting. `matrix[t][j]` is the accuracy on task j after task t, for j ≤ t."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean

Matrix = Sequence[Sequence[float]]

# A run that only guesses does better than chance by more standard errors about once in forty.
CHANCE_ERRORS = 2


@dataclass(frozen=True)
class Chance:
    accuracy: float
    """The best ACC that can be expected without looking at the images."""
    limit: float
    """The highest that luck explains, on so many test images."""


def average_accuracy(matrix: Matrix) -> float:
    """ACC, or A_N: over tasks, and so not over images where tasks differ in size."""
    return fmean(matrix[-1])


def chance(labels: Sequence[Sequence[str]]) -> Chance:
    """From each task's test labels. The best guess is always to name one and the same class."""
    by_guess = defaultdict[str, float](float)
    for task in labels:
        for label, count in Counter(task).items():
            by_guess[label] += count / len(task) / len(labels)
    accuracy = min(max(by_guess.values()), 1)  # which rounding could pass
    variance = sum(accuracy * (1 - accuracy) / len(task) for task in labels) / len(labels) ** 2
    return Chance(accuracy, limit=accuracy + CHANCE_ERRORS * math.sqrt(variance))


def forgetting(matrix: Matrix) -> float | None:
    """FGT: how far each earlier task ends below the best that it was before the last."""
    *earlier, last = matrix
    drops = [max(row[task] for row in earlier[task:]) - last[task] for task in range(len(earlier))]
    return fmean(drops) if drops else None


def stepwise_forgetting(matrix: Matrix) -> float | None:
    """F_N: what a new task costs the earlier ones, on average."""
    drops = [fmean(before) - fmean(after[: len(before)]) for before, after in pairwise(matrix)]
    return fmean(drops) if drops else None
