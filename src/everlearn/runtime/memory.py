"""How much memory work may take: what a cap and the device leave, and how a shortage is known."""

import math
import re

from everlearn.errors import EverlearnError
from everlearn.runtime.device import CPU, Device, release_freed_memory
from everlearn.runtime.units import MIB, format_bytes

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


class ShortOfMemory(EverlearnError):
    """Something else holds the memory that the work needs, so a later try may succeed."""


class MemoryBudget:
    """Measures a device's memory as the process runs, and holds work to the user's cap."""

    def __init__(self, device: Device, cap: int | None) -> None:
        self.cap = cap
        """The most bytes that the process may use on the device, if the user set a limit."""
        self._device = device
        self._peak_before_loading = device.peak_bytes()
        self._loading_peak = 0
        self._idle_bytes = math.inf
        self._work_has_begun = False

    def count_loading(self) -> None:
        """Count what loading has taken so far against the cap."""
        self._idle_bytes = math.inf
        # Once work has begun, the process's peak may be that of anything that it has done since.
        if not self._work_has_begun:
            peak = self._device.peak_bytes()
            if peak > self._peak_before_loading:
                self._loading_peak = peak

    def room(self, least: float, *, tensor_bytes: int = 0, host_bytes: int = 0) -> float:
        """The bytes that passes may take, or a refusal that names the smallest cap that would do.

        Passes need `least`. `tensor_bytes` on the device and `host_bytes` beside it are set aside.
        """
        self._work_has_begun = True
        set_aside = tensor_bytes
        if self._device.is_gpu:
            _require_free(host_bytes, CPU.free_bytes())
        else:
            set_aside += host_bytes
        try:
            return self._room(least, set_aside)
        except EverlearnError:
            release_freed_memory()  # only now, as memory that is handed back is slow to take again
        return self._room(least, set_aside)

    def require_room(self, host_bytes: int) -> None:
        """Refuse work that passes nothing through the backbone, unless its bytes fit."""
        self.room(0, host_bytes=host_bytes)

    def idle_room(self) -> float:
        """The most `host_bytes` that the cap has room for, when nothing else is under way."""
        if self.cap is None or self._device.is_gpu:
            return math.inf
        self._measure()
        return self.cap - self._idle_bytes - SPARE

    def _room(self, least: float, set_aside: int) -> float:
        used = self._measure()
        # Growth since the process was idle is the spare being spent, so it is not asked for again.
        fixed_when_idle = self._idle_bytes + SPARE + set_aside
        fixed = max(fixed_when_idle, used + SPARE // 4 + set_aside)
        smallest_cap = max(fixed + least, self._loading_peak)
        if self.cap is not None and smallest_cap > self.cap:
            never_fits = max(fixed_when_idle + least, self._loading_peak) > self.cap
            refusal = EverlearnError if never_fits else ShortOfMemory
            raise refusal(
                "This memory cap cannot be met. The smallest that would do is "
                f"--memory {format_bytes(smallest_cap + START_JITTER)}."
            )
        free = self._device.free_bytes()
        _require_free(fixed + least - used, free)
        return min(self.cap or math.inf, used + free) - fixed

    def _measure(self) -> int:
        """The bytes in use. The fewest seen since loading are taken for an idle process's."""
        used = self._device.used_bytes()
        self._idle_bytes = min(self._idle_bytes, used)
        return used


def ran_out_of_memory(error: BaseException | None) -> bool:
    """Whether this error is a lack of memory, or was caused by one and blames something else."""
    if error is None:
        return False
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    if not isinstance(error, EverlearnError) and NO_MEMORY.search(str(error)):
        return True
    return ran_out_of_memory(error.__cause__)


def _require_free(needed: float, free: int) -> None:
    if needed > free:
        raise ShortOfMemory(
            f"This needs {format_bytes(needed)} more memory, and {format_bytes(free)} is free. "
            f"{LESS_MEMORY}"
        )
