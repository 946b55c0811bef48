"""How a model is to run: on which device, in which precision, and within how much memory."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from everlearn.errors import NOT_FINITE, EverlearnError, require
from everlearn.runtime.device import CPU, Device
from everlearn.runtime.limits import core_limit
from everlearn.runtime.memory import LESS_MEMORY, MemoryBudget, ran_out_of_memory
from everlearn.runtime.processes import ProcessGroup
from everlearn.runtime.units import parse_bytes

AUTO, FULL = "auto", "float32"
PRECISIONS = (AUTO, FULL, "int8", "bfloat16")
FLOAT = 4
"""The bytes of a float32."""
MOST_DECODING_THREADS = 8


@dataclass(frozen=True)
class Plan:
    """How to run a batch."""

    micro_batch: int
    lanes: int = 1
    """Micro-batches that run side by side."""
    recompute: bool = False
    time: float = 1
    """Relative to other plans for the same batch."""
    tensor_bytes: int = 0


@dataclass(frozen=True)
class Runtime:
    device: Device
    memory: MemoryBudget
    asked_precision: str | None
    """What the caller asked for. None leaves it to the model."""
    precision: str
    """The precision in use. A `Backbone` settles it, in a copy of the runtime that it is given."""
    threads: int
    group: ProcessGroup

    @classmethod
    def of(
        cls, device: Device = CPU, memory: int | str | None = None, precision: str | None = None
    ) -> "Runtime":
        """The runtime for a user's options. Raises `SettingError` if one makes no sense."""
        require(
            precision in (None, *PRECISIONS),
            f"There is no precision {precision!r}. Choose from: {', '.join(PRECISIONS)}.",
        )
        return cls(
            device=device,
            memory=MemoryBudget(device, None if memory is None else parse_bytes(memory)),
            asked_precision=precision,
            precision=FULL if precision in (None, AUTO) else str(precision),
            threads=core_limit() or os.cpu_count() or 1,
            group=ProcessGroup(device.name),
        )

    @property
    def on_gpu(self) -> bool:
        return self.device.is_gpu

    @property
    def decoding_threads(self) -> int:
        """On a CPU, most cores are left to the backbone."""
        threads = self.threads if self.on_gpu else math.ceil(self.threads / 4)
        return min(threads, MOST_DECODING_THREADS)


@contextmanager
def computing() -> Iterator[None]:
    """Shield work from the caller's torch modes, and explain what it may fail with."""
    try:
        with ExitStack() as modes:
            torch = sys.modules.get("torch")
            if torch is not None:  # a program that has not imported torch has set no modes
                modes.enter_context(torch.inference_mode(False))
                modes.enter_context(torch.enable_grad())
                for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
                    modes.enter_context(torch.autocast(kind, enabled=False))
                if torch.get_default_device().type != "cpu":
                    modes.enter_context(torch.device("cpu"))
            yield
    except Exception as error:
        if ran_out_of_memory(error):
            raise EverlearnError(f"The device ran out of memory. {LESS_MEMORY}") from error
        if type(error).__name__.endswith("LinAlgError"):  # NumPy's or torch's
            raise EverlearnError(NOT_FINITE) from error
        raise
