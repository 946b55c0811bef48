"""Accuracy, forgetting and the other figures that a table can show of a run."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean

from everlearn.bench.records import Chance, Inference, RunResult
from everlearn.errors import require
from everlearn.runtime.units import MIB

Matrix = Sequence[Sequence[float]]
"""`matrix[t][j]` is the accuracy on task j after task t, for j ≤ t."""

# A run that only guesses does better than chance by more standard errors about once in forty.
CHANCE_ERRORS = 2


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


RATIO = "_ratio"
USUAL_MEASURES = ("acc", "fgt", "f_n", "seconds", "memory", "energy", "flops", "latency")


@dataclass(frozen=True)
class Measure:
    name: str
    unit: str
    of: Callable[[RunResult], float | None]
    """As a share, or in seconds, bytes, joules or multiply-adds."""
    scale: float = 1
    """From that to the unit shown."""
    decimals: int = 1
    absent: str = "not available"

    @property
    def heading(self) -> str:
        return f"{self.name} ({self.unit})"


def _training_flops(result: RunResult) -> float | None:
    last = result.tasks[-1]  # since distillation and replay start with the second
    return last.flops and last.flops / last.images_seen


def _pool_in_use(result: RunResult) -> float | None:
    """The perplexity of a block's use, which is its pool's size if all prompts are used alike."""
    shares = [
        math.exp(-sum(each * math.log(each) for each in block if each)) / len(block)
        for block in result.pool_use
    ]
    return fmean(shares) if shares else None


def _cost(result: RunResult, name: str) -> float | None:
    """The mean over the tasks that ran in one go."""
    costs = [getattr(task, name) for task in result.tasks if not task.resumed]
    return fmean(costs) if costs and None not in costs else None


def _inference(result: RunResult) -> Inference:
    assert result.inference is not None
    return result.inference


MEASURES = {
    "acc": Measure("ACC", "%", lambda run: average_accuracy(run.matrix), 100, 2),
    "fgt": Measure("FGT", "%", lambda run: forgetting(run.matrix), 100, 2, "-"),
    "f_n": Measure("F_N", "%", lambda run: stepwise_forgetting(run.matrix), 100, 2, "-"),
    "seconds": Measure("Time a task", "s", lambda run: _cost(run, "seconds")),
    "memory": Measure(
        "Memory", "MiB", lambda run: max(each.peak_memory_bytes for each in run.tasks), 1 / MIB, 0
    ),
    "energy": Measure("Energy a task", "J", lambda run: _cost(run, "energy_joules")),
    "pool": Measure("Pool in use", "%", _pool_in_use, 100, 0, "-"),
    "training_flops": Measure("Training", "GFLOPs", _training_flops, 1e-9, 2),
    "flops": Measure("Inference", "GFLOPs", lambda run: _inference(run).flops, 1e-9, 2),
    "latency": Measure("Latency", "ms", lambda run: _inference(run).latency_seconds, 1e3),
    "batch_latency": Measure(
        "Batch of 32", "ms", lambda run: _inference(run).batch_latency_seconds, 1e3
    ),
}


def measure_of(key: str) -> Measure:
    """One that ends in `_ratio` is shown against another row's."""
    require(
        key.removesuffix(RATIO) in MEASURES,
        f"There is no measure {key!r}. Choose from: {', '.join(MEASURES)}, or any with {RATIO}.",
    )
    measure = MEASURES[key.removesuffix(RATIO)]
    return Measure(measure.name, "ratio", measure.of, 1, 2) if key.endswith(RATIO) else measure
