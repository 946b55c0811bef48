"""Fitting work to a device and its memory."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from numpy.typing import NDArray

from everlearn.backbone.vit import ViT
from everlearn.engine import onednn
from everlearn.engine.devices import device_named, ran_out_of_memory
from everlearn.engine.plans import GPU, Plan, Workload, candidates, choose, cpu_shares
from everlearn.engine.precision import FULL, NARROW, narrowed, obstacle
from everlearn.engine.recompute import recomputing
from everlearn.engine.team import Team
from everlearn.errors import NOT_FINITE, EverlearnError, require
from everlearn.meters.memory import free_bytes, peak_bytes, release_freed_memory, used_bytes
from everlearn.meters.units import MIB, format_bytes, parse_bytes

PRECISIONS = (FULL, *NARROW)
# The heap outgrows its live tensors by the holes between them; the spare is for the buffers and
# the code that the maths library and the decoders first touch mid-run.
HEAP_GROWTH = 1.6
SPARE = 24 * MIB
LANE_BUFFERS = 12 * MIB
# Two starts of one command differ a little, and the cap that we suggest must hold for the next.
START_JITTER = 6 * MIB
LESS_MEMORY = "Close other programs, or use a smaller size or backbone."

log = logging.getLogger(__name__)


@contextmanager
def computing() -> Iterator[None]:
    """Shield work from the modes of the caller's thread, and explain what torch may fail with."""
    try:
        with ExitStack() as modes:
            modes.enter_context(torch.inference_mode(False))
            modes.enter_context(torch.enable_grad())
            for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
                modes.enter_context(torch.autocast(kind, enabled=False))
            if torch.get_default_device().type != "cpu":
                modes.enter_context(torch.device("cpu"))
            yield
    except torch.linalg.LinAlgError as error:  # type: ignore[attr-defined]
        raise EverlearnError(NOT_FINITE) from error
    except Exception as error:
        if ran_out_of_memory(error):
            raise EverlearnError(f"The device ran out of memory. {LESS_MEMORY}") from error
        raise


class Engine:
    def __init__(
        self, device: str = "auto", memory: int | str | None = None, precision: str = FULL
    ) -> None:
        require(
            precision in PRECISIONS,
            f"There is no precision {precision!r}. Choose from: {', '.join(PRECISIONS)}.",
        )
        self.device, self.precision = device_named(device), precision
        self.team = Team(self.device)
        self.cap = None if memory is None else parse_bytes(memory)
        self._peak_before_loading, self._loading_peak = peak_bytes(self.device), 0
        self._first_used: int | None = None
        threads = torch.get_num_threads()
        if self.device.type == "cuda":
            self.processors, self.decoding_threads = [GPU], min(threads, 8)
        else:
            # Only under OpenMP does each lane have a thread count of its own.
            shares = cpu_shares(threads)
            self.processors = shares if torch.backends.openmp.is_available() else shares[:1]
            self.decoding_threads = min(math.ceil(threads / 4), 8)

    def loaded(self) -> None:
        """Count what loading has taken so far against the cap."""
        if (peak := peak_bytes(self.device)) > self._peak_before_loading:
            self._loading_peak = peak

    def fastest(self, vit: ViT, *, trains: bool) -> ViT:
        """Take over a plain ViT, in the form that runs fastest here. One that trains stays so."""
        if self.precision != FULL:
            reason = "the backbone trains" if trains else obstacle(self.precision, self.device)
            if reason is None:
                return narrowed(vit, NARROW[self.precision])
            log.warning("Running in %s and not in %s, as %s.", FULL, self.precision, reason)
            self.precision = FULL
        fuses = not trains and self.device.type == "cpu" and onednn.usable()
        return onednn.fused(vit) if fuses else vit

    def upload(self, array: NDArray[Any]) -> torch.Tensor:
        """On a GPU through pinned memory, so that the host does not wait for earlier work."""
        tensor = torch.from_numpy(array)
        if self.device.type == "cpu":
            return tensor
        return tensor.pin_memory().to(self.device, non_blocking=True)

    def plan(
        self,
        vit: ViT,
        workloads: Sequence[Workload],
        *,
        rehearse: Callable[[ViT], object],
        tensor_bytes: int = 0,
        host_bytes: int = 0,
    ) -> list[Plan]:
        """A plan for each workload, or a refusal that names the smallest cap that would do.

        `rehearse` does the work on one blank image. Under a cap it is run first, so that what the
        libraries take when first used is measured rather than guessed. `tensor_bytes` on the
        device and `host_bytes` beside it are set aside, whatever the plan.
        """
        if self.cap is not None:
            rehearse(recomputing(vit))
            release_freed_memory()
        used = used_bytes(self.device)
        if self._first_used is None:
            self._first_used = used
        # Growth since the first plan is the spare being spent, so it is not asked for again.
        fixed = max(self._first_used + SPARE, used + SPARE // 4) + tensor_bytes
        if self.device.type == "cpu":
            fixed += host_bytes
        else:
            _require_free(host_bytes, free_bytes(torch.device("cpu")))

        def peaks_of_plans(work: Workload) -> dict[Plan, float]:
            # Larger micro-batches would double what a backward pass takes, so they need a cap.
            larger = self.precision == "int8" and (self.cap or not work.has_backward(vit.shape))
            return {
                plan: fixed
                + HEAP_GROWTH * (plan.tensor_bytes + plan.lanes * work.lane_bytes)
                + (plan.lanes - 1) * LANE_BUFFERS
                for processor in self.processors
                for plan in candidates(
                    vit.shape, processor.in_int8() if larger else processor, work
                )
            }

        options = [peaks_of_plans(work) for work in workloads]
        limit = self._limit(used, least=max(min(peaks.values()) for peaks in options))
        return [
            choose([plan for plan in peaks if peaks[plan] <= limit], frugal=self.cap is None)
            for peaks in options
        ]

    def _limit(self, used: int, least: float) -> int:
        smallest_cap = max(least, self._loading_peak)
        if self.cap is not None and smallest_cap > self.cap:
            raise EverlearnError(
                "This memory cap cannot be met. The smallest that would do is "
                f"--memory {format_bytes(smallest_cap + START_JITTER)}."
            )
        free = free_bytes(self.device)
        _require_free(least - used, free)
        return used + free if self.cap is None else min(self.cap, used + free)


def _require_free(needed: float, free: int) -> None:
    if needed > free:
        raise EverlearnError(
            f"This needs {format_bytes(needed)} more memory, and {format_bytes(free)} is free. "
            f"{LESS_MEMORY}"
        )
