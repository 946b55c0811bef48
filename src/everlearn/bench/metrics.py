"""Accuracy, forgetting, and the other measures that a table can show of a run."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean

from everlearn.bench.records import Chance, InferenceCost, RunResult
from everlearn.errors import require
from everlearn.runtime.units import MIB

Matrix = Sequence[Sequence[float]]
"""`matrix[t][j]` is the accuracy on task j after learning task t, for j ≤ t."""

# A run that only guesses beats chance by more standard errors than this about once in forty.
CHANCE_ERRORS = 2
RATIO = "_ratio"
"""A measure whose key ends in this is shown divided by another row's."""
DEFAULT_MEASURES = ("acc", "fgt", "f_n", "seconds", "memory", "energy", "flops", "latency")


def average_accuracy(matrix: Matrix) -> float:
    """ACC, or A_N: the mean of the tasks' final accuracies, whatever the tasks' sizes."""
    return fmean(matrix[-1])


def forgetting(matrix: Matrix) -> float | None:
    """FGT: how far each earlier task ends below its best earlier accuracy, on average."""
    *earlier, last = matrix
    drops = [max(row[task] for row in earlier[task:]) - last[task] for task in range(len(earlier))]
    return fmean(drops) if drops else None


def stepwise_forgetting(matrix: Matrix) -> float | None:
    """F_N: what a new task costs the earlier ones, on average."""
    drops = [fmean(before) - fmean(after[: len(before)]) for before, after in pairwise(matrix)]
    return fmean(drops) if drops else None


def chance_level(task_labels: Sequence[Sequence[str]]) -> Chance:
    """The ACC of always answering the class that scores best, given each task's test labels."""
    tasks = len(task_labels)
    accuracy_by_guess: dict[str, float] = defaultdict(float)
    for labels in task_labels:
        for label, count in Counter(labels).items():
            accuracy_by_guess[label] += count / len(labels) / tasks
    accuracy = min(max(accuracy_by_guess.values()), 1)  # rounding could take it past 1
    variance = sum(accuracy * (1 - accuracy) / len(labels) for labels in task_labels) / tasks**2
    return Chance(accuracy, limit=accuracy + CHANCE_ERRORS * math.sqrt(variance))


@dataclass(frozen=True)
class Measure:
    """One column of a table: how to get it from a run's result, and how to show it."""

    name: str
    unit: str
    of: Callable[[RunResult], float | None]
    """Gives a share, or seconds, bytes, joules or multiply-adds."""
    scale: float = 1
    """The factor from that to `unit`."""
    decimals: int = 1
    absent: str = "not available"
    """What a table shows for a run that has no such figure."""

    @property
    def heading(self) -> str:
        return f"{self.name} ({self.unit})"


def _percentage(name: str, score: Callable[[Matrix], float | None]) -> Measure:
    return Measure(name, "%", lambda run: score(run.matrix), scale=100, decimals=2, absent="-")


def _mean_cost(result: RunResult, field: str) -> float | None:
    """The mean of a field of `TaskCost`, over the tasks that ran without a break."""
    costs = [getattr(task, field) for task in result.tasks if not task.resumed]
    return fmean(costs) if costs and None not in costs else None


def _peak_memory(result: RunResult) -> int:
    return max(task.peak_memory_bytes for task in result.tasks)


def _training_flops(result: RunResult) -> float | None:
    """For one image of the last task, since distillation and replay start with the second."""
    last = result.tasks[-1]
    return last.flops / last.images_seen if last.flops else last.flops


def _pool_in_use(result: RunResult) -> float | None:
    """The perplexity of a block's choices over its pool's size: 1 if all prompts are used alike."""
    in_use = []
    for shares in result.pool_use:
        entropy = -sum(share * math.log(share) for share in shares if share)
        in_use.append(math.exp(entropy) / len(shares))
    return fmean(in_use) if in_use else None


def _inference(result: RunResult) -> InferenceCost:
    assert result.inference is not None, "only finished runs are measured"
    return result.inference


MEASURES = {
    "acc": _percentage("ACC", average_accuracy),
    "fgt": _percentage("FGT", forgetting),
    "f_n": _percentage("F_N", stepwise_forgetting),
    "seconds": Measure("Time a task", "s", lambda run: _mean_cost(run, "seconds")),
    "memory": Measure("Memory", "MiB", _peak_memory, scale=1 / MIB, decimals=0),
    "energy": Measure("Energy a task", "J", lambda run: _mean_cost(run, "energy_joules")),
    "pool": Measure("Pool in use", "%", _pool_in_use, scale=100, decimals=0, absent="-"),
    "training_flops": Measure("Training", "GFLOPs", _training_flops, scale=1e-9, decimals=2),
    "flops": Measure(
        "Inference", "GFLOPs", lambda run: _inference(run).flops, scale=1e-9, decimals=2
    ),
    "latency": Measure("Latency", "ms", lambda run: _inference(run).latency_seconds, scale=1e3),
    "batch_latency": Measure(
        "Batch of 32", "ms", lambda run: _inference(run).batch_latency_seconds, scale=1e3
    ),
}


def measure_of(key: str) -> Measure:
    """The measure with this key, or its ratio. Raises a `SettingError` if there is none."""
    plain_key = key.removesuffix(RATIO)
    require(
        plain_key in MEASURES,
        f"There is no measure {key!r}. Choose from: {', '.join(MEASURES)}, or any with {RATIO}.",
    )
    measure = MEASURES[plain_key]
    if key.endswith(RATIO):
        return Measure(measure.name, "ratio", measure.of, decimals=2)
    return measure
