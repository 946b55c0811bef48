"""Fitting torch's work to a device and its memory."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from numpy.typing import NDArray

from everlearn.results import CAVEAT
from everlearn.runtime.device import release_freed_memory
from everlearn.runtime.runtime import FULL, Plan, Runtime
from everlearn.runtime.units import MIB
from everlearn.train.linear import (
    NARROW,
    on_onednn,
    onednn_is_faster,
    quantised,
    steadied,
    unsupported_reason,
)
from everlearn.train.onnx_blocks import on_onnx
from everlearn.train.plans import GPU, Workload, candidates, choose, cpu_shares
from everlearn.train.recompute import recomputing
from everlearn.train.vit import ViT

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
        shares = cpu_shares(torch.get_num_threads())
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
