"""Accuracy and forgetting. `matrix[t][j]` is the accuracy on task j after task t, for j ≤ t."""

from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean

Matrix = Sequence[Sequence[float]]


def average_accuracy(matrix: Matrix) -> float:
    """ACC, or A_N: over tasks, and so not over images where tasks differ in size."""
    return fmean(matrix[-1])


def forgetting(matrix: Matrix) -> float | None:
    """FGT: how far each earlier task ends below the best that it was before the last."""
    *earlier, last = matrix
    drops = [max(row[task] for row in earlier[task:]) - last[task] for task in range(len(earlier))]
    return fmean(drops) if drops else None


def stepwise_forgetting(matrix: Matrix) -> float | None:
    """F_N: what a new task costs the earlier ones, on average."""
    drops = [fmean(before) - fmean(after[: len(before)]) for before, after in pairwise(matrix)]
    return fmean(drops) if drops else None
