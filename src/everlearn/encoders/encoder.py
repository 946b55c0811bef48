"""What turns decoded images into pooled tokens, and the encoder that does so on ONNX Runtime."""

import threading
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from everlearn.encoders.session import vit_session
from everlearn.encoders.weights import Weights, finite
from everlearn.images.sources import Pixels
from everlearn.model.arrays import Floats
from everlearn.runtime.device import release_freed_memory
from everlearn.runtime.iterators import map_ahead
from everlearn.runtime.runtime import FLOAT, Plan, Runtime

if TYPE_CHECKING:
    from everlearn.encoders.builder import Value

MOST_LANES = 8
# Fewer images than this for each lane would not repay opening the lanes' session.
FEWEST_FOR_LANES = 16
# A session takes this many times its weights and tensors, with its buffers and the heap's holes.
LANES_GROWTH = 3


class Encoder(Protocol):
    """Pixels to features. `encoders/architecture.py` has the legend of shapes."""

    @property
    def places(self) -> int:
        """G, the number of places that it gives beside the pooled tokens."""

    def plan(self, images: int, host_bytes: int) -> Plan:
        """How to encode so many images, with that much memory set aside. Raises if none fits."""

    def encode(self, plan: Plan, views: Iterable[Pixels]) -> Generator[Floats, None, None]:
        """The pooled tokens and any places [B, P + G, D] of a few images at a time."""

    def attend(self, view: Pixels) -> tuple[Floats, Floats | None]:
        """One image's tokens, and its patches' scores [N] unless they were merged."""

    def with_prefixes(self, prefixes: Floats | None) -> "Encoder":
        """A copy that puts these prefixes [blocks, L, D] in its first blocks for every image."""

    def counting_multiply_adds(self) -> AbstractContextManager[Callable[[], int]]:
        """Gives a function that says how many the encoder and its copies have done since."""


class _Sessions:
    """The sessions on one graph, which an encoder shares with its copies."""

    def __init__(self, weights: Weights, *, int8: bool, prompted_blocks: int) -> None:
        self.open = partial(vit_session, weights, int8=int8, prompted_blocks=prompted_blocks)
        self.all_cores = self.open()
        """Spreads one image over all cores."""
        self.passes = Counter[int]()
        """How many images they have encoded, by the length of the prefix."""
        self.lock = threading.Lock()


@dataclass(frozen=True)
class OnnxEncoder:
    """The frozen ViT on ONNX Runtime.

    Prefixes are an input of its graph, so one session serves passes with and without them.
    """

    weights: Weights
    runtime: Runtime
    sessions: _Sessions
    prefixes: Floats
    """[blocks, L, D], where L is 0 in a plain pass."""

    @classmethod
    def open(cls, weights: Weights, runtime: Runtime, prompted_blocks: int) -> "OnnxEncoder":
        int8 = runtime.precision == "int8"
        sessions = _Sessions(weights, int8=int8, prompted_blocks=prompted_blocks)
        runtime.memory.count_loading()
        no_prefixes = np.zeros((prompted_blocks, 0, weights.shape.width), np.float32)
        return cls(weights, runtime, sessions, no_prefixes)

    @property
    def places(self) -> int:
        return self.weights.shape.places

    def with_prefixes(self, prefixes: Floats | None) -> "OnnxEncoder":
        return replace(self, prefixes=self.prefixes[:, :0] if prefixes is None else prefixes)

    def plan(self, images: int, host_bytes: int) -> Plan:
        """One image a run: on a CPU a batch takes more memory, and hardly less time."""
        shape, memory = self.weights.shape, self.runtime.memory
        if memory.cap is not None and not self.sessions.passes:
            # So that what a pass takes is measured. The second lays out its memory anew.
            for _ in range(2):
                self.attend(np.zeros((shape.size, shape.size, 3), np.uint8))
        widest = max(shape.hidden, shape.heads * shape.tokens)  # the MLP, or the attention
        pass_bytes = FLOAT * shape.tokens * (2 * widest + 6 * shape.width)
        # A session that has run keeps the memory of a pass, which is then counted as in use.
        room = memory.room(0 if self.sessions.passes else pass_bytes, host_bytes=host_bytes)

        # Lanes need a second copy of the weights, which in float32 is too much for what it gains.
        lanes = min(self.runtime.threads, MOST_LANES)
        pays = self.runtime.precision == "int8" and images >= FEWEST_FOR_LANES * lanes
        weight_bytes = shape.block_weights * shape.depth
        fits = LANES_GROWTH * (weight_bytes + lanes * pass_bytes) <= room
        return Plan(micro_batch=1, lanes=lanes if pays and fits else 1)

    def encode(self, plan: Plan, views: Iterable[Pixels]) -> Generator[Floats, None, None]:
        if plan.lanes == 1:
            yield from (self.attend(view)[0] for view in views)
            return
        # Giving each core an image of its own is faster when there are many. That session is not
        # kept, as it would add to the peak of all that follows.
        run = partial(self._run, self.sessions.open(threads=1))
        try:
            with ThreadPoolExecutor(plan.lanes, "everlearn-lane") as pool:
                yield from (tokens for tokens, _ in map_ahead(pool, run, views, 2 * plan.lanes))
        finally:
            del run
            release_freed_memory()

    def attend(self, view: Pixels) -> tuple[Floats, Floats]:
        return self._run(self.sessions.all_cores, view)

    @contextmanager
    def counting_multiply_adds(self) -> Iterator[Callable[[], int]]:
        before = self.sessions.passes.copy()
        cost = partial(self.weights.shape.pass_multiply_adds, prompted_blocks=len(self.prefixes))

        def total() -> int:
            since = self.sessions.passes.copy() - before
            return sum(count * cost(prefix=length) for length, count in since.items())

        yield total

    def exported(self, images: "Value", *, int8: bool) -> "Value":
        """Add the ViT to the graph of these images, in standard operators. Gives its tokens."""
        from everlearn.encoders.graph import ViTGraph  # here, as onnx is slow to import

        graph = images.graph
        prefixes = graph.constant(self._prefix_halves) if self.prefixes.shape[1] else None
        vit = ViTGraph(graph, self.weights, int8=int8)
        return vit(images, prefixes, prompted_blocks=len(self.prefixes)).tokens

    @property
    def _prefix_halves(self) -> Floats:
        """The prefixes as a graph takes them, keys apart from values: [blocks, 2, L/2, D]."""
        blocks, length, width = self.prefixes.shape
        return self.prefixes.reshape(blocks, 2, length // 2, width)

    def _run(self, session: Any, view: Pixels) -> tuple[Floats, Floats]:
        inputs: dict[str, Any] = {"images": view[None]}
        if len(self.prefixes):
            inputs["prefixes"] = self._prefix_halves
        tokens, [patch_scores] = session.run(["tokens", "patch_scores"], inputs)
        with self.sessions.lock:
            self.sessions.passes[self.prefixes.shape[1]] += 1
        return finite(tokens), patch_scores
