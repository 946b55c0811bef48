"""Fitting torch's work to a device and its memory."""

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


def cpu_processors(threads: int) -> list[Processor]:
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


def in_lanes(lanes: int, work: Callable[[Job], Result], jobs: Iterable[Job]) -> Iterator[Result]:
    """Results in the jobs' order, so that sums over them round alike in every run."""
    if lanes == 1:
        return map(work, jobs)
    return map_ahead(_pool(lanes, torch.get_num_threads(), os.getpid()), work, jobs, lanes)


@cache
def _pool(lanes: int, threads: int, process: int) -> ThreadPoolExecutor:
    """Kept for reuse, by process because a forked one does not inherit threads."""
    pool, all_started = ThreadPoolExecutor(lanes, "everlearn-lane"), Barrier(lanes)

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


# The heap outgrows its live tensors by the holes between them.
HEAP_GROWTH = 1.6
LANE_BUFFERS = 12 * MIB

log = logging.getLogger(__name__)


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
    def __init__(
        self, runtime: Runtime, block_sessions: Callable[[], Sequence[Any]] | None = None
    ) -> None:
        self._block_sessions = block_sessions
        self.runtime, self.device = runtime, torch.device(runtime.device.name)
        shares = cpu_processors(torch.get_num_threads())
        # Only under OpenMP does each lane have a thread count of its own.
        shares = shares if torch.backends.openmp.is_available() else shares[:1]
        self.processors = [GPU] if runtime.on_gpu else shares

    def fastest(self, vit: ViT, *, trains: bool) -> ViT:
        """Take over a plain ViT, in the form that runs fastest here. One that trains stays so."""
        vit, precision = vit.to(self.device), self.runtime.precision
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
        suits = self.runtime.precision == "int8" and plan.lanes == torch.get_num_threads()
        if suits and self._block_sessions and self.runtime.memory.cap is None:
            return on_onnx(vit, self._block_sessions())
        return vit

    def upload(self, array: NDArray[Any]) -> torch.Tensor:
        """On a GPU through pinned memory, so that the host does not wait for earlier work."""
        tensor = torch.from_numpy(array)
        return (
            tensor.pin_memory().to(self.device, non_blocking=True)
            if self.runtime.on_gpu
            else tensor
        )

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
        capped = self.runtime.memory.cap is not None
        if capped:
            warm_up(recomputing(vit))
            release_freed_memory()

        def peaks_of_plans(work: Workload) -> dict[Plan, float]:
            # Larger micro-batches would double what a backward pass takes, so they need a cap.
            larger = self.runtime.precision == "int8" and (
                capped or not work.has_backward(vit.shape)
            )
            return {
                plan: HEAP_GROWTH * (plan.tensor_bytes + plan.lanes * work.lane_bytes)
                + (plan.lanes - 1) * LANE_BUFFERS
                for processor in self.processors
                for plan in candidates(
                    vit.shape, processor.in_int8() if larger else processor, work
                )
            }

        options = [peaks_of_plans(work) for work in workloads]
        least = max(min(peaks.values()) for peaks in options)
        room = max(
            least, self.runtime.memory.room(least, tensor_bytes=tensor_bytes, host_bytes=host_bytes)
        )
        return [
            choose([plan for plan in peaks if peaks[plan] <= room], frugal=not capped)
            for peaks in options
        ]
