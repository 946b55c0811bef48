"""Fitting torch's work to a device: the ways to run a batch, their costs, and the choice.

Costs are worked out, not timed, so that a busy machine does not change the plan and with it the
rounding of a run. `everlearn profile` checks them against the clock.
"""

import logging
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from threading import Barrier
from typing import Any

import torch
from numpy.typing import NDArray

from everlearn.encoders.architecture import Architecture
from everlearn.results import CAVEAT
from everlearn.runtime.device import release_freed_memory
from everlearn.runtime.iterators import Job, Result, chunks, map_ahead
from everlearn.runtime.runtime import FLOAT, FULL, Plan, Runtime
from everlearn.runtime.units import MIB
from everlearn.train.blocks import on_onnx, recomputing
from everlearn.train.linear import (
    NARROW,
    on_onednn,
    onednn_is_faster,
    quantised,
    steadied,
    unsupported_reason,
)
from everlearn.train.vit import ViT

RECOMPUTE_SLOWDOWN = 1.3
# With no cap, a plan may be this much slower than the fastest if it takes less memory.
NEAR_ENOUGH = 1.03
# The heap outgrows its live tensors by the holes between them.
HEAP_GROWTH = 1.6
LANE_BUFFERS = 12 * MIB

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Workload:
    """A batch to be run, by what it takes in memory."""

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
        """Whether gradients flow through the blocks, and not through a head alone."""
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
        """The same processor in int8, where there are twice the operations and each is quicker."""
        return replace(self, overhead=3 * self.overhead, saturation=2 * self.saturation)

    def time(self, batch: int, micro_batch: int, tokens: int) -> float:
        """How long the busiest lane takes, where a device that lost nothing would take 1."""
        every_size = [len(images) for images in chunks(range(batch), micro_batch)]
        sizes = every_size[:: self.lanes]  # the first lane's, which is the busiest
        at_once = min(tokens * sum(sizes) / len(sizes), self.saturation)
        return sum(sizes) * self.lanes / batch * (1 + self.overhead / at_once) * self.waiting


# Launching kernels is what a small batch spends its time on.
GPU = Processor(lanes=1, overhead=4096, saturation=65536)


def cpu_processors(threads: int) -> list[Processor]:
    """The ways to share out a CPU's threads. Past four lanes, they queue for the interpreter."""
    # Only under OpenMP does each lane have a thread count of its own.
    most_lanes = 4 if torch.backends.openmp.is_available() else 1
    processors = []
    for lanes in range(1, most_lanes + 1):
        cores, left_over = divmod(threads, lanes)
        if not left_over:
            waiting = 1 + 0.07 * math.log2(cores)
            processors.append(
                Processor(lanes, overhead=40 * cores, saturation=384 * cores, waiting=waiting)
            )
    return processors


def candidate_plans(shape: Architecture, processor: Processor, work: Workload) -> Iterator[Plan]:
    """Every plan for a batch: each size of micro-batch, with and without recomputing."""
    # These are all bytes for one image.
    channel = round(work.stretch * shape.tokens) * FLOAT
    residual = channel * shape.width
    # At the widest point, forward or backward: the MLP's two hidden tensors, and a few residuals.
    widest = max(2 * channel * shape.hidden + 6 * residual, work.other_bytes)
    pixels = 3 * shape.size**2 * (FLOAT + 2)
    passing = widest + pixels
    saved = work.saved_bytes
    # Recomputing keeps each block's input, and what one block saves at a time.
    saved_if_recomputed = shape.depth * residual + saved // max(1, shape.depth - 1)

    lanes = processor.lanes
    sizes = {math.ceil(work.batch / parts) for parts in range(lanes, work.batch + 1)}
    for size in sorted(sizes):
        time = processor.time(work.batch, size, shape.tokens)
        plan = Plan(size, lanes, time=time, tensor_bytes=lanes * size * (saved + passing))
        yield plan
        if saved_if_recomputed < saved:
            yield replace(
                plan,
                recompute=True,
                time=time * RECOMPUTE_SLOWDOWN,
                tensor_bytes=lanes * size * (saved_if_recomputed + passing),
            )


def best_plan(plans: list[Plan], *, frugal: bool) -> Plan:
    """The fastest plan or, if frugal, the leanest that is nearly as fast."""
    slowest = min(plan.time for plan in plans) * (NEAR_ENOUGH if frugal else 1)
    return min((plan for plan in plans if plan.time <= slowest), key=lambda plan: plan.tensor_bytes)


def runtime_for_torch(runtime: Runtime, *, trains: bool) -> Runtime:
    """The same runtime, or a copy in float32 if torch cannot run the backbone in its precision."""
    if runtime.precision == FULL:
        return runtime
    if trains:
        reason: str | None = "the backbone trains"
    else:
        reason = unsupported_reason(runtime.precision, torch.device(runtime.device.name))
    if reason is None:
        return runtime
    if runtime.asked_precision == runtime.precision:
        message = "Running in %s and not in %s, as %s."
        log.warning(message, FULL, runtime.precision, reason, extra=CAVEAT)
    return replace(runtime, precision=FULL)


class Engine:
    """Runs a ViT on one device: in its fastest form, and by plans that fit the memory."""

    def __init__(
        self, runtime: Runtime, block_sessions: Callable[[], Sequence[Any]] | None = None
    ) -> None:
        """`block_sessions` opens the backbone's blocks on ONNX Runtime, if a plan can use them."""
        self.runtime = runtime
        self.device = torch.device(runtime.device.name)
        self._block_sessions = block_sessions
        self.processors = [GPU] if runtime.on_gpu else cpu_processors(torch.get_num_threads())

    def fastest(self, vit: ViT, *, trains: bool) -> ViT:
        """Convert a plain ViT, in place, to its fastest form here. One that trains stays plain."""
        vit = vit.to(self.device)
        precision = self.runtime.precision
        if trains:
            return vit
        if precision != FULL:
            vit = quantised(vit, NARROW[precision])
            return steadied(vit) if precision == "int8" else vit
        return on_onednn(vit) if not self.runtime.on_gpu and onednn_is_faster() else vit

    def for_training(self, vit: ViT, plan: Plan) -> ViT:
        """The ViT as this plan runs it."""
        if plan.recompute:
            return recomputing(vit)
        # The sessions run on one core each, and take memory that no plan allows for.
        if (
            self._block_sessions is not None
            and self.runtime.precision == "int8"
            and plan.lanes == torch.get_num_threads()
            and self.runtime.memory.cap is None
        ):
            return on_onnx(vit, self._block_sessions())
        return vit

    def upload(self, array: NDArray[Any]) -> torch.Tensor:
        """The array as a tensor on the device."""
        tensor = torch.from_numpy(array)
        if not self.runtime.on_gpu:
            return tensor
        # Through pinned memory, so that the host does not wait for the GPU's earlier work.
        return tensor.pin_memory().to(self.device, non_blocking=True)

    def plan(
        self,
        vit: ViT,
        workloads: Sequence[Workload],
        *,
        warm_up: Callable[[ViT], object],
        tensor_bytes: int = 0,
        host_bytes: int = 0,
    ) -> list[Plan]:
        """A plan for each workload, or a refusal that names the smallest cap that would do.

        `warm_up` does the work on one blank image. Under a cap it is run first, so that what the
        libraries take when first used is measured rather than guessed. `tensor_bytes` on the
        device and `host_bytes` beside it are set aside, whatever the plan.
        """
        memory = self.runtime.memory
        if memory.cap is not None:
            warm_up(recomputing(vit))
            release_freed_memory()
        options = [self._peak_of_each_plan(vit.shape, work) for work in workloads]
        least = max(min(peaks.values()) for peaks in options)
        room = max(least, memory.room(least, tensor_bytes=tensor_bytes, host_bytes=host_bytes))
        return [
            best_plan([plan for plan in peaks if peaks[plan] <= room], frugal=memory.cap is None)
            for peaks in options
        ]

    def _peak_of_each_plan(self, shape: Architecture, work: Workload) -> dict[Plan, float]:
        """Every plan for a workload, with the bytes that it would add to the process."""
        processors = self.processors
        # int8 favours larger micro-batches. They double what a backward pass takes, so need a cap.
        may_grow = self.runtime.memory.cap is not None or not work.has_backward(shape)
        if self.runtime.precision == "int8" and may_grow:
            processors = [processor.in_int8() for processor in processors]
        peaks = {}
        for processor in processors:
            for plan in candidate_plans(shape, processor, work):
                live = plan.tensor_bytes + plan.lanes * work.lane_bytes
                peaks[plan] = HEAP_GROWTH * live + (plan.lanes - 1) * LANE_BUFFERS
        return peaks


def in_lanes(lanes: int, work: Callable[[Job], Result], jobs: Iterable[Job]) -> Iterator[Result]:
    """Run jobs side by side, each lane on its own share of the cores.

    A ViT's operations are small, and cores that share each one spend much of their time waiting
    for each other. Results come in the jobs' order, so that sums over them always round alike.
    """
    if lanes == 1:
        return map(work, jobs)
    return map_ahead(_pool(lanes, torch.get_num_threads(), os.getpid()), work, jobs, lanes)


@cache
def _pool(lanes: int, threads: int, process: int) -> ThreadPoolExecutor:
    """The lanes' threads. They are cached by process, since a forked one inherits no threads."""
    pool = ThreadPoolExecutor(lanes, "everlearn-lane")
    all_started = Barrier(lanes)

    def take_share(lane: int) -> None:
        # Attention that saturates on a prompt leaves subnormal gradients, which Intel's cores
        # multiply very slowly. The mode is this thread's, and its OpenMP threads inherit it.
        torch.set_flush_denormal(True)
        torch.get_num_threads()  # a thread's first call copies the default over its own count
        torch.set_num_threads(max(1, threads // lanes))
        all_started.wait()

    list(pool.map(take_share, range(lanes)))
    torch.set_num_threads(threads)  # each lane has also changed the default for new threads
    return pool
