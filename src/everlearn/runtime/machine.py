"""What a measurement was made on, and how fast that is."""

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
    extensions = np.show_config(mode="dicts")["SIMD Extensions"]
    return {
        "processor": _processor(),
        "instructions": ["none", *extensions.get("baseline", []), *extensions.get("found", [])][-1],
        "threads": runtime.threads,
        "memory_bytes": psutil.virtual_memory().total,
        "gpu": runtime.device.gpu_name,
        "system": f"{platform.system()} {platform.machine()}",
    }


def versions() -> dict[str, str]:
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
    square = device.ones(side := 768 if device.gpu_name is None else 2048)
    return 2 * side**3 / median_seconds(lambda: square @ square, device, repeats=30) / 1e9


def _processor() -> str:
    """A board's own name says more than its processor's."""
    with suppress(OSError):
        return Path("/proc/device-tree/model").read_text().rstrip("\0")
    with suppress(OSError):
        if name := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return name[1]
    return platform.processor() or platform.machine()
