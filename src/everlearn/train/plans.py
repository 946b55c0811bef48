"""The ways to run a batch, with what each would cost in time and memory.

Costs are worked out, not timed, so that a busy machine does not change the plan and with it the
rounding of a run. `everlearn profile` checks them against the clock.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from everlearn.encoders.architecture import Architecture
from everlearn.runtime.iterators import chunks
from everlearn.runtime.runtime import FLOAT, Plan

RECOMPUTE_SLOWDOWN = 1.3
NEAR_ENOUGH = 1.03


@dataclass(frozen=True)
class Workload:
    batch: int
    saved_bytes: int = 0
    """What one image's forward pass keeps for the backward pass."""
    lane_bytes: int = 0
    """What a micro-batch of any size takes, such as its gradients."""
    stretch: float = 1
    """The tokens of all an image's prompted passes, over those of one plain pass."""
    other_bytes: int = 0
    """What one image takes in another network."""

    def has_backward(self, shape: Architecture) -> bool:
        """Through the blocks, and not through a head alone."""
        return self.saved_bytes > shape.tokens * shape.width * FLOAT


@dataclass(frozen=True)
class Processor:
    """How fast one of `lanes` equal shares of a device works."""

    lanes: int
    overhead: float
    """The fixed cost of a micro-batch, as the number of tokens that take as long."""
    saturation: float
    """Tokens in a micro-batch past which it gets no faster, as it outgrows the caches."""
    waiting: float = 1
    """The slowdown from cores that share each operation."""

    def in_int8(self) -> "Processor":
        """There are twice the operations, and each is sooner done."""
        return replace(self, overhead=3 * self.overhead, saturation=2 * self.saturation)

    def time(self, batch: int, micro_batch: int, tokens: int) -> float:
        """How long the busiest lane takes, where a device that lost nothing would take 1."""
        sizes = [len(images) for images in chunks(range(batch), micro_batch)][:: self.lanes]
        at_once = min(tokens * sum(sizes) / len(sizes), self.saturation)
        return sum(sizes) * self.lanes / batch * (1 + self.overhead / at_once) * self.waiting


# Launching kernels is what a small batch spends its time on.
GPU = Processor(lanes=1, overhead=4096, saturation=65536)


def cpu_shares(threads: int) -> list[Processor]:
    """The ways to share out a CPU's threads. Past four lanes, they queue for the interpreter."""
    shares = {lanes: threads // lanes for lanes in (1, 2, 3, 4) if threads % lanes == 0}
    return [
        Processor(lanes, 40 * cores, 384 * cores, waiting=1 + 0.07 * math.log2(cores))
        for lanes, cores in shares.items()
    ]


def candidates(shape: Architecture, processor: Processor, work: Workload) -> Iterator[Plan]:
    """Every plan for a batch."""
    batch, saved = work.batch, work.saved_bytes
    column = round(work.stretch * shape.tokens) * FLOAT
    tokens = column * shape.width
    # At the widest point, forward or backward: the MLP's two hidden tensors, and a few residuals.
    widest = max(2 * column * shape.hidden + 6 * tokens, work.other_bytes)
    passing = widest + 3 * shape.size**2 * (FLOAT + 2)
    recomputed = shape.depth * tokens + saved // max(1, shape.depth - 1)
    lanes = processor.lanes
    for size in sorted({math.ceil(batch / parts) for parts in range(lanes, batch + 1)}):
        time = processor.time(batch, size, shape.tokens)
        yield Plan(size, lanes, False, time, lanes * size * (saved + passing))
        if recomputed < saved:
            slower = time * RECOMPUTE_SLOWDOWN
            yield Plan(size, lanes, True, slower, lanes * size * (recomputed + passing))


def choose(plans: list[Plan], *, frugal: bool) -> Plan:
    """The fastest plan or, if frugal, the leanest that is nearly as fast."""
    slowest = min(plan.time for plan in plans) * (NEAR_ENOUGH if frugal else 1)
    return min((plan for plan in plans if plan.time <= slowest), key=lambda plan: plan.tensor_bytes)
