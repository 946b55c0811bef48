"""Running micro-batches side by side, each on its own cores.

A ViT's operations are small, and cores that share each one spend much of their time waiting for
each other.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from threading import Barrier

import torch

from everlearn.runtime.iterators import Job, Result, map_ahead


def in_lanes(lanes: int, work: Callable[[Job], Result], jobs: Iterable[Job]) -> Iterator[Result]:
    """Results in the jobs' order, so that sums over them round alike in every run."""
    if lanes == 1:
        return map(work, jobs)
    return map_ahead(_pool(lanes, torch.get_num_threads(), os.getpid()), work, jobs, lanes)


@cache
def _pool(lanes: int, threads: int, process: int) -> ThreadPoolExecutor:
    """Kept for reuse, by process because a forked one does not inherit threads."""
    pool, all_started = ThreadPoolExecutor(lanes, "everlearn-lane"), Barrier(lanes)

    def take_share(lane: int) -> None:
        # Attention that saturates on a prompt leaves subnormal gradients, which Intel's cores
        # multiply very slowly. The mode is this thread's, and its OpenMP threads inherit it.
        torch.set_flush_denormal(True)
        torch.get_num_threads()  # a thread's first call copies the default over its own count
        torch.set_num_threads(max(1, threads // lanes))
        all_started.wait()

    list(pool.map(take_share, range(lanes)))
    torch.set_num_threads(threads)  # each lane has also changed the default for new threads
    return pool
