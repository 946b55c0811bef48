"""Describing the machine that a measurement was made on, and timing work on it."""

import platform
import re
import statistics
import time
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import numpy as np
import psutil

from everlearn.runtime.device import Device
from everlearn.runtime.runtime import Runtime


def hardware(runtime: Runtime) -> dict[str, str | int | None]:
    return {
        "processor": _processor(),
        "instructions": _newest_simd_extension(),
        "threads": runtime.threads,
        "memory_bytes": psutil.virtual_memory().total,
        "gpu": runtime.device.gpu_name,
        "system": f"{platform.system()} {platform.machine()}",
    }


def versions() -> dict[str, str]:
    """The versions of Python, and of the installed packages that affect a measurement."""
    found = {}
    for package in ("everlearn", "torch", "onnxruntime", "numpy", "pillow"):
        with suppress(PackageNotFoundError):
            found[package] = version(package)
    return found | {"python": platform.python_version()}


def median_seconds(work: Callable[[], object], device: Device, repeats: int) -> float:
    """The median time of `work`, after one untimed run."""
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        work()
        device.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def matmul_gflops(device: Device) -> float:
    """The float32 rate of a square matrix product, in 10⁹ operations a second."""
    side = 768 if device.gpu_name is None else 2048
    square = device.ones(side)
    seconds = median_seconds(lambda: square @ square, device, repeats=30)
    return 2 * side**3 / seconds / 1e9


def _newest_simd_extension() -> str:
    extensions = np.show_config(mode="dicts")["SIMD Extensions"]
    oldest_first = [*extensions.get("baseline", []), *extensions.get("found", [])]
    return oldest_first[-1] if oldest_first else "none"


def _processor() -> str:
    """The processor's name, or a board's own, which says more."""
    with suppress(OSError):
        return Path("/proc/device-tree/model").read_text().rstrip("\0")
    with suppress(OSError):
        if name := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return name[1]
    return platform.processor() or platform.machine()
