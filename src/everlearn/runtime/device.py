"""A device's memory: in use, at its peak and still free."""

import ctypes
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from everlearn.runtime.limits import container_room
from everlearn.runtime.units import MIB

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
LARGE_BUFFER_BYTES = 4 * MIB


class Device:
    """The CPU, whose figures are the process's resident memory. `train.gpu.Gpu` overrides them."""

    name = "cpu"
    is_gpu = False
    gpu_name: str | None = None
    gpu_uuid: str | None = None

    def used_bytes(self) -> int:
        return int(psutil.Process().memory_info().rss)

    def peak_bytes(self) -> int:
        if sys.platform == "linux":
            # Not getrusage, whose peak a new process inherits from the one that started it.
            status = Path("/proc/self/status").read_text()
            if peak := re.search(r"VmHWM:\s*(\d+) kB", status):
                return int(peak[1]) * 1024
        if sys.platform == "win32":
            return int(psutil.Process().memory_info().peak_wset)
        import resource

        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit

    def reset_peak(self) -> None:
        """Start the peak afresh, where the system allows it: on Linux alone."""
        if sys.platform == "linux":
            release_freed_memory()
            with suppress(OSError):
                Path("/proc/self/clear_refs").write_text("5")

    def free_bytes(self) -> int:
        return min([int(psutil.virtual_memory().available), *container_room()])

    def ones(self, side: int) -> Any:
        """A square float32 matrix on the device."""
        return np.ones((side, side), np.float32)

    def synchronize(self) -> None:
        """Wait until the device has done the work that it was given."""


CPU = Device()


def release_freed_memory() -> None:
    """Have glibc hand back what it keeps for reuse, which would otherwise count as used."""
    _call_glibc("malloc_trim", 0)


def map_large_buffers() -> None:
    """Have glibc give each large buffer pages of its own, so that it grows without being copied.

    Left alone, it moves buffers of up to 32 MiB into the heap once the first has been freed.
    """
    _call_glibc("mallopt", M_MMAP_THRESHOLD, LARGE_BUFFER_BYTES)
    _call_glibc("mallopt", M_TRIM_THRESHOLD, 2 * LARGE_BUFFER_BYTES)  # as glibc itself pairs them


def _call_glibc(function: str, *arguments: int) -> None:
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        if hasattr(libc, function):  # musl has neither
            getattr(libc, function)(*arguments)
