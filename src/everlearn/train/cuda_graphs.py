"""CUDA graphs for small batches, where launching the kernels takes longer than running them."""

import logging
import threading
from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor

from everlearn.errors import cause_of

LARGEST_BATCH = 4
# Recording costs several passes, which a command that answers once would never win back.
PLAIN_CALLS = 2

Function = Callable[[Tensor], Tensor]

log = logging.getLogger(__name__)


class Graphed:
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
