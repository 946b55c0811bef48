"""Fitting work to a device and its memory."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from everlearn.backbone.vit import ViT
from everlearn.engine import onednn
from everlearn.engine.plans import GPU, Plan, candidates, choose, cpu_shares
from everlearn.engine.recompute import recomputing
from everlearn.errors import EverlearnError, SettingError, require
from everlearn.meters.memory import free_bytes, release_freed_memory, used_bytes
from everlearn.meters.units import MIB, format_bytes, parse_bytes

PRECISIONS = ("float32",)
# The heap outgrows its live tensors by the holes between them; the spare is for the buffers and
# the code that the maths library and the decoders first touch mid-run.
HEAP_GROWTH = 1.6
SPARE = 24 * MIB
LANE_BUFFERS = 12 * MIB
# Two starts of one command differ a little, and the cap that we suggest must hold for the next.
START_JITTER = 6 * MIB


@dataclass(frozen=True)
class Workload:
    batch: int
    saved_bytes: int = 0
    """What one image's forward pass keeps for the backward pass."""


class Engine:
    def __init__(
        self, device: str = "auto", memory: int | str | None = None, precision: str = "float32"
    ) -> None:
        require(
            precision in PRECISIONS,
            f"There is no precision {precision!r}. Choose from: {', '.join(PRECISIONS)}.",
        )
        self.device = _device(device)
        self.cap = None if memory is None else parse_bytes(memory)
        threads = torch.get_num_threads()
        if self.device.type == "cuda":
            self.processors, self.decoding_threads = [GPU], min(threads, 8)
        else:
            # Only under OpenMP does each lane have a thread count of its own.
            shares = cpu_shares(threads)
            self.processors = shares if torch.backends.openmp.is_available() else shares[:1]
            self.decoding_threads = min(math.ceil(threads / 4), 8)

    def prepare(self, vit: ViT) -> ViT:
        """Take over a plain ViT, and return it on the device in the form that runs fastest."""
        vit = vit.to(self.device)
        return onednn.fused(vit) if self.device.type == "cpu" and onednn.usable() else vit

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
        fixed = used + SPARE + tensor_bytes + (host_bytes if self.device.type == "cpu" else 0)

        def peak(plan: Plan) -> float:
            return fixed + HEAP_GROWTH * plan.tensor_bytes + (plan.lanes - 1) * LANE_BUFFERS

        def plans_for(work: Workload) -> list[Plan]:
            return [
                plan
                for processor in self.processors
                for plan in candidates(vit.shape, processor, work.batch, work.saved_bytes)
            ]

        options = [plans_for(work) for work in workloads]
        least = max(min(map(peak, plans)) for plans in options)
        limit = self._limit(used, least)
        return [
            choose([plan for plan in plans if peak(plan) <= limit], frugal=self.cap is None)
            for plans in options
        ]

    def _limit(self, used: int, least: float) -> int:
        if self.cap is not None and least > self.cap:
            raise EverlearnError(
                f"A memory cap of {format_bytes(self.cap)} cannot be met. The smallest that would "
                f"do is --memory {format_bytes(least + START_JITTER)}."
            )
        free = free_bytes(self.device)
        if least > used + free:
            raise EverlearnError(
                f"This needs {format_bytes(least - used)} more memory, and {format_bytes(free)} is "
                "free. Close other programs, or use a smaller size or backbone."
            )
        return used + free if self.cap is None else min(self.cap, used + free)


def _device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    kind, colon, index = str(name).partition(":")
    if name != "cpu" and (kind != "cuda" or (colon and not index.isdecimal())):
        raise SettingError(f"There is no device {name!r}. Choose from: auto, cpu, cuda, cuda:N.")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise EverlearnError(f"torch sees no GPU {name!r} on this machine. Use --device cpu.")
    return torch.device(name)
