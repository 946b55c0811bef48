"""A GPU through torch: choosing it, its memory, and CUDA graphs for small batches."""

import logging
import threading
import warnings
from collections import Counter
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from everlearn.errors import EverlearnError, cause_of
from everlearn.runtime.device import CPU, Device
from everlearn.runtime.memory import ran_out_of_memory
from everlearn.runtime.processes import local_rank, world_size

LARGEST_BATCH = 4
# Recording costs several passes, which a command that answers once would never win back.
PLAIN_CALLS = 2

Function = Callable[[Tensor], Tensor]

log = logging.getLogger(__name__)


class Gpu(Device):
    """A CUDA device. Its memory figures are those of torch's allocator."""

    is_gpu = True

    def __init__(self, index: int) -> None:
        # Always with its index, which the torch of JetPack 6 needs to say what is free.
        self._device = torch.device("cuda", index)
        properties = torch.cuda.get_device_properties(self._device)
        self.name, self.gpu_name, self.gpu_uuid = (
            f"cuda:{index}",
            properties.name,
            str(properties.uuid),
        )
        self._shares_memory = properties.is_integrated

    def used_bytes(self) -> int:
        return torch.cuda.memory_allocated(self._device)

    def peak_bytes(self) -> int:
        return torch.cuda.max_memory_allocated(self._device)

    def reset_peak(self) -> None:
        torch.cuda.reset_peak_memory_stats(self._device)

    def free_bytes(self) -> int:
        cached = torch.cuda.memory_reserved(self._device) - self.used_bytes()
        if self._shares_memory:  # where CUDA would count the system's file cache as used
            return cached + CPU.free_bytes()
        return cached + torch.cuda.mem_get_info(self._device)[0]

    def ones(self, side: int) -> torch.Tensor:
        return torch.ones(side, side, dtype=torch.float32, device=self._device)

    def synchronize(self) -> None:
        torch.cuda.synchronize(self._device)


def usable_gpu(index: int | None, *, required: bool) -> Device:
    """That GPU, or this process's own. Unless it is required, the CPU stands in for it."""
    if not (required or torch.cuda.is_available()):
        return CPU
    count = torch.cuda.device_count()
    if index is None:
        index = local_rank() if world_size() > 1 or not count else torch.cuda.current_device()
    if index >= count:
        raise EverlearnError(f"torch sees no GPU cuda:{index} on this machine. Use --device cpu.")
    if (failure := _failure(index)) is None:
        return Gpu(index)
    if required:
        raise EverlearnError(
            f"This torch cannot use the GPU ({failure}). Install one that was built for it, or use "
            "--device cpu."
        )
    log.warning("Running on the CPU, as this torch cannot use the GPU (%s).", failure)
    return CPU


@cache
def _failure(index: int) -> str | None:
    """A build may lack this GPU's kernels, or be unable to load the solver that a head needs."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of the very thing that is then reported
            square = torch.eye(2, dtype=torch.float32, device=torch.device("cuda", index))
            torch.linalg.cholesky(square @ square).sum().item()
    except RuntimeError as error:
        if ran_out_of_memory(error):
            raise
        return cause_of(error)[:200]
    return None


class GraphedFunction:
    """A gradient-free function with settled weights, replayed once a batch size recurs."""

    def __init__(self, function: Function) -> None:
        self._function, self._calls = function, Counter[int]()
        self._replays: dict[int, Function] = {}
        self._lock = threading.Lock()  # a graph has one input and one output

    def __call__(self, given: Tensor) -> Tensor:
        if (size := len(given)) > LARGEST_BATCH:
            return self._function(given)
        with self._lock:
            if self._calls[size] == PLAIN_CALLS:
                self._replays[size] = self._checked_replay(given)
            self._calls[size] += 1
            return self._replays.get(size, self._function)(given)

    def _checked_replay(self, given: Tensor) -> Function:
        try:
            replay = record(self._function, torch.zeros_like(given))
            if torch.allclose(replay(given), self._function(given), rtol=1e-2, atol=1e-3):
                return replay
            reason = "its results differ"
        except RuntimeError as error:
            reason = cause_of(error)
        log.warning("Predicting without a CUDA graph, which failed: %s.", reason)
        return self._function


def record(function: Function, slot: Tensor) -> Function:
    """`slot` becomes the graph's input."""
    with torch.cuda.device(slot.device):
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            function(slot)  # the libraries set up for a new stream, which they cannot in a graph
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                result = function(slot)

    def replay(given: Tensor) -> Tensor:
        slot.copy_(given)
        graph.replay()
        return result.clone()

    return replay
