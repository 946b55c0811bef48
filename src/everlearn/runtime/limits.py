"""The memory and the cores that this process may use, under a container's limits too."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

ROOT = Path("/")


def core_limit() -> int | None:
    """How many cores the affinity, a container's quota and OMP_NUM_THREADS allow, if not all."""
    every = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else every
    asked = os.environ.get("OMP_NUM_THREADS", "")
    limit = min([allowed, int(asked) or every if asked.isdecimal() else every, *_container_cores()])
    return limit if limit < every else None


def container_room() -> Iterator[int]:
    """The bytes left under the limit of this process's control group, and of each above it."""
    for folder, unified in _groups("memory"):
        limit, use = ("max", "current") if unified else ("limit_in_bytes", "usage_in_bytes")
        with suppress(OSError, ValueError):  # a level not visible from here, or "max"
            room = _number(folder / f"memory.{limit}") - _number(folder / f"memory.{use}")
            lines = map(str.split, (folder / "memory.stat").read_text().splitlines())
            stat = {name.removeprefix("total_"): int(count) for name, count in lines}
            # The kernel drops cached files before it kills anything, but for those that are mapped.
            mapped = stat.get("file_mapped" if unified else "mapped_file", 0)
            yield room + stat.get("inactive_file", 0) + max(stat.get("active_file", 0) - mapped, 0)


def _container_cores() -> Iterator[int]:
    """The processor time that each of those groups allows, in whole cores."""
    for folder, unified in _groups("cpu"):
        files = ["cpu.max"] if unified else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join((folder / at).read_text() for at in files).split())
            if quota > 0:
                yield math.ceil(quota / period)


def _groups(controller: str) -> Iterator[tuple[Path, bool]]:
    """The folder of our group and of each above it, and whether it is of cgroup version 2."""
    try:
        lines = (ROOT / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = ROOT / "sys/fs/cgroup" / (controller if controllers else "")
            inner = Path(group.lstrip("/"))
            yield from ((mount / level, not controllers) for level in (inner, *inner.parents))


def _number(file: Path) -> int:
    return int(file.read_text())
