"""The ways to run a batch, with what each would cost in time and memory.

Costs are worked out, not timed, so that a busy machine does not change the plan and with it the
rounding of a run. `everlearn profile` checks them against the clock.
"""

import math
from dataclasses import dataclass

from everlearn.backbone.vit import Architecture

FLOAT = 4
RECOMPUTE_SLOWDOWN = 1.3
NEAR_ENOUGH = 1.03


@dataclass(frozen=True)
class Plan:
    micro_batch: int
    recompute: bool
    time: float
    """Relative to other plans for the same batch."""
    tensor_bytes: int


@dataclass(frozen=True)
class Processor:
    overhead: int
    """The fixed cost of a micro-batch, as the number of tokens that take as long."""
    saturation: int
    """Tokens in a micro-batch past which it gets no faster, as it outgrows the caches."""


def candidates(shape: Architecture, processor: Processor, batch: int, saved: int) -> list[Plan]:
    """Every plan for a batch whose images each keep `saved` bytes for the backward pass."""
    tokens = shape.tokens * shape.width * FLOAT
    # At the widest point, forward or backward: the MLP's two hidden tensors, and a few residuals.
    passing = 2 * shape.tokens * shape.hidden * FLOAT + 6 * tokens + 3 * shape.size**2 * (FLOAT + 2)
    kept = {False: saved}
    recomputed = shape.depth * tokens + saved // max(1, shape.depth - 1)
    if recomputed < saved:
        kept[True] = recomputed
    plans = []
    for size in sorted({math.ceil(batch / parts) for parts in range(1, batch + 1)}):
        at_once = batch * shape.tokens / math.ceil(batch / size)
        time = 1 + processor.overhead / min(at_once, processor.saturation)
        for recompute, held in kept.items():
            slowdown = RECOMPUTE_SLOWDOWN if recompute else 1
            plans.append(Plan(size, recompute, time * slowdown, size * (held + passing)))
    return plans


def choose(plans: list[Plan], *, frugal: bool) -> Plan:
    """The fastest plan or, if frugal, the leanest that is nearly as fast."""
    slowest = min(plan.time for plan in plans) * (NEAR_ENOUGH if frugal else 1)
    return min((plan for plan in plans if plan.time <= slowest), key=lambda plan: plan.tensor_bytes)
