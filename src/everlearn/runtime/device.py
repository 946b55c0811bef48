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
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        if hasattr(libc, "malloc_trim"):  # musl has none
            libc.malloc_trim(0)
