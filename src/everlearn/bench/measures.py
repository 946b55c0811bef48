"""The figures that a table can show of a run."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean

from everlearn.bench import scores
from everlearn.bench.records import Inference, Result
from everlearn.errors import require
from everlearn.runtime.units import MIB

RATIO = "_ratio"
USUAL_MEASURES = ("acc", "fgt", "f_n", "seconds", "memory", "energy", "flops", "latency")


@dataclass(frozen=True)
class Measure:
    name: str
    unit: str
    of: Callable[[Result], float | None]
    """As a share, or in seconds, bytes, joules or multiply-adds."""
    scale: float = 1
    """From that to the unit shown."""
    decimals: int = 1
    absent: str = "not available"

    @property
    def heading(self) -> str:
        return f"{self.name} ({self.unit})"


def _training_flops(result: Result) -> float | None:
    last = result.tasks[-1]  # since distillation and replay start with the second
    return last.flops and last.flops / last.images_seen


def _pool_in_use(result: Result) -> float | None:
    """The perplexity of a block's use, which is its pool's size if all prompts are used alike."""
    shares = [
        math.exp(-sum(each * math.log(each) for each in block if each)) / len(block)
        for block in result.pool_use
    ]
    return fmean(shares) if shares else None


def _cost(result: Result, name: str) -> float | None:
    """The mean over the tasks that ran in one go."""
    costs = [getattr(task, name) for task in result.tasks if not task.resumed]
    return fmean(costs) if costs and None not in costs else None


def _inference(result: Result) -> Inference:
    assert result.inference is not None
    return result.inference


MEASURES = {
    "acc": Measure("ACC", "%", lambda run: scores.average_accuracy(run.matrix), 100, 2),
    "fgt": Measure("FGT", "%", lambda run: scores.forgetting(run.matrix), 100, 2, "-"),
    "f_n": Measure("F_N", "%", lambda run: scores.stepwise_forgetting(run.matrix), 100, 2, "-"),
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
