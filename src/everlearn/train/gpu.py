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

LARGEST_GRAPHED_BATCH = 4
# Recording costs several passes, which a command that answers once would never win back.
PLAIN_CALLS = 2

TensorFunction = Callable[[Tensor], Tensor]

log = logging.getLogger(__name__)


class Gpu(Device):
    """A CUDA device. Its memory figures are those of torch's allocator."""

    is_gpu = True

    def __init__(self, index: int) -> None:
        # Always with its index, which the torch of JetPack 6 needs to say what is free.
        self._device = torch.device("cuda", index)
        properties = torch.cuda.get_device_properties(self._device)
        self.name = f"cuda:{index}"
        self.gpu_name = properties.name
        self.gpu_uuid = str(properties.uuid)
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
    """The GPU of this index, or the process's own. If none is required, the CPU may stand in."""
    if not (required or torch.cuda.is_available()):
        return CPU
    count = torch.cuda.device_count()
    if index is None:
        index = local_rank() if world_size() > 1 or not count else torch.cuda.current_device()
    if index >= count:
        raise EverlearnError(f"torch sees no GPU cuda:{index} on this machine. Use --device cpu.")
    failure = _failure(index)
    if failure is None:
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
    """Why torch cannot use this GPU, if it cannot: it may lack the kernels, or a head's solver."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns of the failure that we then report
            square = torch.eye(2, dtype=torch.float32, device=torch.device("cuda", index))
            torch.linalg.cholesky(square @ square).sum().item()
    except RuntimeError as error:
        if ran_out_of_memory(error):
            raise
        return cause_of(error)[:200]
    return None


class GraphedFunction:
    """A gradient-free function with settled weights, replayed as a CUDA graph once a size recurs.

    That pays for small batches, where launching the kernels takes longer than running them.
    """

    def __init__(self, function: TensorFunction) -> None:
        self._function = function
        self._calls = Counter[int]()
        self._replays: dict[int, TensorFunction] = {}
        self._lock = threading.Lock()  # a graph has one input and one output

    def __call__(self, given: Tensor) -> Tensor:
        size = len(given)
        if size > LARGEST_GRAPHED_BATCH:
            return self._function(given)
        with self._lock:
            if self._calls[size] == PLAIN_CALLS:
                self._replays[size] = self._checked_replay(given)
            self._calls[size] += 1
            return self._replays.get(size, self._function)(given)

    def _checked_replay(self, given: Tensor) -> TensorFunction:
        try:
            replay = record(self._function, torch.zeros_like(given))
            if torch.allclose(replay(given), self._function(given), rtol=1e-2, atol=1e-3):
                return replay
            reason = "its results differ"
        except RuntimeError as error:
            reason = cause_of(error)
        log.warning("Predicting without a CUDA graph, which failed: %s.", reason)
        return self._function


def record(function: TensorFunction, slot: Tensor) -> TensorFunction:
    """Record a function as a CUDA graph whose input is `slot`. Gives what replays it."""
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
