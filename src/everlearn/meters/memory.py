"""Memory in use, at its peak and still free: resident memory on a CPU, the allocator's on CUDA."""

import ctypes
import re
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from everlearn.meters.limits import container_room


def used_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device)
    return int(psutil.Process().memory_info().rss)


def peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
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


def reset_peak(device: torch.device) -> None:
    """Where the system allows, which for resident memory is on Linux alone."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    elif sys.platform == "linux":
        release_freed_memory()
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")


def free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return min([int(psutil.virtual_memory().available), *container_room()])
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    # Where the GPU shares the host's memory, CUDA counts the system's file cache as used.
    shared = torch.cuda.get_device_properties(device).is_integrated
    return cached + (
        free_bytes(torch.device("cpu")) if shared else torch.cuda.mem_get_info(device)[0]
    )


def release_freed_memory() -> None:
    """Have glibc hand back what it keeps for reuse, which would otherwise count as used."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
