"""Time, and the rate that bounds it."""

import statistics
import time
from collections.abc import Callable

import torch


def median_seconds(work: Callable[[], object], device: torch.device, repeats: int) -> float:
    """The median time of `work`, after one untimed run."""
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def matmul_gflops(device: torch.device) -> float:
    """The float32 rate of a square matrix product, in 10⁹ operations a second."""
    side = 2048 if device.type == "cuda" else 768
    left, right, product = torch.ones(3, side, side, device=device)
    seconds = median_seconds(lambda: torch.mm(left, right, out=product), device, repeats=30)
    return 2 * side**3 / seconds / 1e9
