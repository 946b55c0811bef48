"""What a measurement was made on."""

import platform
import re
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import psutil
import torch


def hardware(device: torch.device) -> dict[str, str | int | None]:
    return {
        "processor": _processor(),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "memory_bytes": psutil.virtual_memory().total,
        "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
        "system": f"{platform.system()} {platform.machine()}",
    }


def versions() -> dict[str, str]:
    packages = ("everlearn", "torch", "numpy", "pillow")
    return {name: version(name) for name in packages} | {"python": platform.python_version()}


def _processor() -> str:
    """A board's own name says more than its processor's."""
    with suppress(OSError):
        return Path("/proc/device-tree/model").read_text().rstrip("\0")
    with suppress(OSError):
        if name := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return name[1]
    return platform.processor() or platform.machine()
