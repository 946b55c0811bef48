"""How much memory a computation's tensors take."""

import os
import weakref
from collections.abc import Callable, Iterable
from itertools import accumulate

import torch
from torch import Tensor


def is_finite(tensor: Tensor) -> bool:
    """By its sum, since `isfinite` makes copies as large as the tensor."""
    return not tensor.is_floating_point() or bool(tensor.sum().isfinite())


def saved_bytes(forward: Callable[[], object], weights: Iterable[Tensor]) -> int:
    """What a forward pass would keep for its backward, weights aside. It keeps none of it."""
    counted = weakref.WeakSet(weight.untyped_storage() for weight in weights)
    total = 0

    def count(tensor: Tensor) -> None:
        nonlocal total
        storage = tensor.untyped_storage()
        if storage not in counted:
            counted.add(storage)
            total += storage.nbytes()

    with torch.autograd.graph.saved_tensors_hooks(count, lambda _: torch.empty(0)):
        forward()
    return total


def live_peak_bytes(work: Callable[[], object], device: str) -> int:
    """The most that tensors made during `work` take at one time, by the allocator's own record."""
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler otherwise writes to stderr
    with torch.autograd.profiler.profile(profile_memory=True) as record:
        work()
    assert record.kineto_results is not None
    events = [event for event in record.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(accumulate((event.nbytes() for event in events), initial=0))
