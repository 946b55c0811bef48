"""The memory and the cores that this process may use, under a container's limits too."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

ROOT = Path("/")


class _Cgroup(NamedTuple):
    """A control group of Linux, by which a container is limited."""

    folder: Path
    version: int

    def read(self, name: str) -> str:
        return (self.folder / name).read_text()


def core_limit() -> int | None:
    """How many cores the affinity, a container's quota and OMP_NUM_THREADS allow. None for all."""
    all_cores = os.cpu_count() or 1
    limits = [all_cores, *_container_cores()]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    asked = os.environ.get("OMP_NUM_THREADS", "")
    if asked.isdecimal() and int(asked) > 0:
        limits.append(int(asked))
    return min(limits) if min(limits) < all_cores else None


def container_room() -> Iterator[int]:
    """The bytes left under the limit of this process's control group, and of each above it."""
    for group in _cgroups("memory"):
        with suppress(OSError, ValueError):  # a group that is not visible from here, or "max"
            if group.version == 2:
                limit_file, usage_file = "memory.max", "memory.current"
            else:
                limit_file, usage_file = "memory.limit_in_bytes", "memory.usage_in_bytes"
            unused = int(group.read(limit_file)) - int(group.read(usage_file))
            yield unused + _droppable_cache(group)


def _droppable_cache(group: _Cgroup) -> int:
    """The bytes of cached files, which the kernel drops before it kills. Mapped ones stay."""
    lines = map(str.split, group.read("memory.stat").splitlines())
    stat = {name.removeprefix("total_"): int(count) for name, count in lines}
    mapped = stat.get("file_mapped" if group.version == 2 else "mapped_file", 0)
    return stat.get("inactive_file", 0) + max(stat.get("active_file", 0) - mapped, 0)


def _container_cores() -> Iterator[int]:
    """The processor time that each control group allows, in whole cores."""
    for group in _cgroups("cpu"):
        with suppress(OSError, ValueError):  # a group that is not visible from here, or "max"
            if group.version == 2:
                quota, period = map(int, group.read("cpu.max").split())
            else:
                quota = int(group.read("cpu.cfs_quota_us"))
                period = int(group.read("cpu.cfs_period_us"))
            if quota > 0:
                yield math.ceil(quota / period)


def _cgroups(controller: str) -> Iterator[_Cgroup]:
    """This process's group for "cpu" or "memory", and each group above it."""
    try:
        lines = (ROOT / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers:  # version 2 has one tree for them all
            mount, version = ROOT / "sys/fs/cgroup", 2
        elif controller in controllers.split(","):
            mount, version = ROOT / "sys/fs/cgroup" / controller, 1
        else:
            continue
        own = Path(path.lstrip("/"))
        for level in (own, *own.parents):
            yield _Cgroup(mount / level, version)
