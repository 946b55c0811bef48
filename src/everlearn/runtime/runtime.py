"""How a model is to run: on which device, in which precision, and within how much memory."""

import logging
import math
import os
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from everlearn.errors import NOT_FINITE, EverlearnError, require
from everlearn.results import CAVEAT
from everlearn.runtime.device import CPU, Device, release_freed_memory
from everlearn.runtime.limits import core_limit
from everlearn.runtime.processes import ProcessGroup
from everlearn.runtime.units import MIB, format_bytes, parse_bytes

AUTO, FULL = "auto", "float32"
PRECISIONS = (AUTO, FULL, "int8", "bfloat16")
FLOAT = 4
# For the buffers and the code that the maths library and the decoders first touch mid-run.
SPARE = 24 * MIB
# Two starts of one command differ a little, and the cap that we suggest must hold for the next.
START_JITTER = 6 * MIB
LESS_MEMORY = "Close other programs, or use a smaller size or backbone."
# Few allocators have an error of their own: torch's, Tegra's and ONNX Runtime's are known by text.
NO_MEMORY = re.compile(
    r"DefaultCPUAllocator|out of memory|bad_alloc|_ALLOC_FAILED|NVML_SUCCESS == r INTERNAL ASSERT"
    r"|Failed to allocate memory"
)

log = logging.getLogger(__name__)


class ShortOfMemory(EverlearnError):
    """Something else holds the memory that the work needs, so a later try may succeed."""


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


class Runtime:
    def __init__(
        self, device: Device = CPU, memory: int | str | None = None, precision: str | None = None
    ) -> None:
        require(
            precision in (None, *PRECISIONS),
            f"There is no precision {precision!r}. Choose from: {', '.join(PRECISIONS)}.",
        )
        self.device, self.group = device, ProcessGroup(device.name)
        self.asked = precision
        """None leaves it to the model."""
        self.precision = FULL if precision in (None, AUTO) else str(precision)
        """The one in use, once `Backbone` has chosen it."""
        self.cap = None if memory is None else parse_bytes(memory)
        self.threads = core_limit() or os.cpu_count() or 1
        self.decoding_threads = min(self.threads if self.on_gpu else math.ceil(self.threads / 4), 8)
        self._peak_before_loading, self._loading_peak = device.peak_bytes(), 0
        self._idle_bytes, self._planned = math.inf, False

    @property
    def on_gpu(self) -> bool:
        return self.device.name != CPU.name

    def use_full_precision(self, reason: str) -> None:
        if self.asked == self.precision:
            message = "Running in %s and not in %s, as %s."
            log.warning(message, FULL, self.precision, reason, extra=CAVEAT)
        self.precision = FULL

    def loaded(self) -> None:
        """Count what loading has taken so far against the cap."""
        self._idle_bytes = math.inf
        # Once work has begun, the process's peak may be that of anything that it has done since.
        if not self._planned and (peak := self.device.peak_bytes()) > self._peak_before_loading:
            self._loading_peak = peak

    def room(self, least: float, *, tensor_bytes: int = 0, host_bytes: int = 0) -> float:
        """The bytes that passes may take, or a refusal that names the smallest cap that would do.

        Passes need `least`. `tensor_bytes` on the device and `host_bytes` beside it are set aside.
        """
        self._planned, set_aside = True, tensor_bytes
        if self.on_gpu:
            _require_free(host_bytes, CPU.free_bytes())
        else:
            set_aside += host_bytes
        try:
            return self._room(least, set_aside)
        except EverlearnError:
            release_freed_memory()  # only now, as memory that is handed back is slow to take again
        return self._room(least, set_aside)

    def require_room(self, host_bytes: int) -> None:
        """For work that passes nothing through the backbone."""
        self.room(0, host_bytes=host_bytes)

    def idle_room(self) -> float:
        """The most `host_bytes` that the cap has room for, when nothing else is under way."""
        if self.cap is None or self.on_gpu:
            return math.inf
        self._measure()
        return self.cap - self._idle_bytes - SPARE

    def _room(self, least: float, set_aside: int) -> float:
        used = self._measure()
        # Growth since the process was idle is the spare being spent, so it is not asked for again.
        when_idle = self._idle_bytes + SPARE + set_aside
        fixed = max(when_idle, used + SPARE // 4 + set_aside)
        smallest_cap = max(fixed + least, self._loading_peak)
        if self.cap is not None and smallest_cap > self.cap:
            lasting = max(when_idle + least, self._loading_peak) > self.cap
            raise (EverlearnError if lasting else ShortOfMemory)(
                "This memory cap cannot be met. The smallest that would do is "
                f"--memory {format_bytes(smallest_cap + START_JITTER)}."
            )
        _require_free(fixed + least - used, free := self.device.free_bytes())
        return min(self.cap or math.inf, used + free) - fixed

    def _measure(self) -> int:
        """The bytes in use. The fewest seen since loading are taken for an idle process's."""
        used = self.device.used_bytes()
        self._idle_bytes = min(self._idle_bytes, used)
        return used


@contextmanager
def computing() -> Iterator[None]:
    """Shield work from the caller's torch modes, and explain what it may fail with."""
    try:
        with ExitStack() as modes:
            if torch := sys.modules.get("torch"):  # a program that has not imported it has set none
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


def ran_out_of_memory(error: BaseException | None) -> bool:
    """Also where it was the cause of another error, which would then blame a sound file."""
    if error is None:
        return False
    by_text = not isinstance(error, EverlearnError) and NO_MEMORY.search(str(error))
    by_type = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    return bool(by_type or by_text or ran_out_of_memory(error.__cause__))


def _require_free(needed: float, free: int) -> None:
    if needed > free:
        raise ShortOfMemory(
            f"This needs {format_bytes(needed)} more memory, and {format_bytes(free)} is free. "
            f"{LESS_MEMORY}"
        )
