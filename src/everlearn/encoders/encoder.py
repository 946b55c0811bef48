"""What turns decoded images into pooled tokens, and the encoder that does so on ONNX Runtime."""

import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Protocol

import numpy as np

from everlearn.encoders.session import vit_session
from everlearn.encoders.weights import Weights
from everlearn.errors import NOT_FINITE, EverlearnError
from everlearn.images.sources import Pixels
from everlearn.model.architecture import Architecture
from everlearn.model.model import Floats
from everlearn.runtime.iterators import map_ahead
from everlearn.runtime.runtime import FLOAT, Plan, Runtime

MOST_LANES, FEWEST_FOR_LANES = 8, 4
# A session takes this many times its weights and tensors, with its buffers and the heap's holes.
LANES_GROWTH = 3


class Encoder(Protocol):
    def plan(self, images: int, host_bytes: int) -> Plan:
        """How to encode so many, with that much memory set aside. Raises if there is no way."""

    def encode(self, plan: Plan, views: Iterable[Pixels]) -> Iterator[Floats]:
        """The pooled tokens [B, P, D] of a few images at a time."""

    def attend(self, view: Pixels) -> tuple[Floats, Floats | None]:
        """One image's tokens [1, P, D], and its patches' scores [N] unless they were merged."""

    def with_prefixes(self, prefixes: Floats | None) -> "Encoder":
        """The same, with these [blocks, L, D] in its first blocks for every image."""


def finite(tokens: Floats) -> Floats:
    if not np.isfinite(tokens).all():
        raise EverlearnError(NOT_FINITE)
    return tokens


class _Sessions:
    """One spreads an image over all cores. The other gives each core an image, which is faster."""

    def __init__(self, weights: Weights, *, int8: bool, prompted_blocks: int) -> None:
        self._open = partial(vit_session, weights, int8=int8, prompted_blocks=prompted_blocks)
        self.int8, self.together = int8, self._open()
        self.passes = Counter[int]()
        """How many they have run, by L."""
        self.lock = threading.Lock()

    @cached_property
    def apart(self) -> Any:
        return self._open(threads=1)


@dataclass(frozen=True)
class OnnxEncoder:
    """Prefixes are an input of its graph, so one session serves passes with and without them."""

    sessions: _Sessions
    shape: Architecture
    runtime: Runtime
    prefixes: Floats
    """[blocks, L, D], where L is 0 in a plain pass."""

    @classmethod
    def open(cls, weights: Weights, runtime: Runtime, prompted_blocks: int) -> "OnnxEncoder":
        int8 = runtime.precision == "int8"
        sessions = _Sessions(weights, int8=int8, prompted_blocks=prompted_blocks)
        runtime.memory.count_loading()
        no_prefixes = np.zeros((prompted_blocks, 0, weights.shape.width), np.float32)
        return cls(sessions, weights.shape, runtime, no_prefixes)

    @property
    def passes(self) -> Counter[int]:
        return self.sessions.passes

    def with_prefixes(self, prefixes: Floats | None) -> "OnnxEncoder":
        return replace(self, prefixes=self.prefixes[:, :0] if prefixes is None else prefixes)

    def plan(self, images: int, host_bytes: int) -> Plan:
        """One image a run: on a CPU a batch takes more memory, and hardly less time."""
        shape, runtime = self.shape, self.runtime
        if runtime.memory.cap is not None and not self.passes:
            # So that what a pass takes is measured. The second lays out its memory anew.
            for _ in range(2):
                self.attend(np.zeros((shape.size, shape.size, 3), np.uint8))
        lane = (
            FLOAT
            * shape.tokens
            * (2 * max(shape.hidden, shape.heads * shape.tokens) + 6 * shape.width)
        )
        room = runtime.memory.room(0 if self.passes else lane, host_bytes=host_bytes)
        # Lanes need a second copy of the weights, which in float32 is too much for what it gains.
        lanes, weights = min(runtime.threads, MOST_LANES), shape.block_weights * shape.depth
        worth = self.sessions.int8 and images >= FEWEST_FOR_LANES * lanes
        fits = LANES_GROWTH * (weights + lanes * lane) <= room
        return Plan(micro_batch=1, lanes=lanes if worth and fits else 1)

    def encode(self, plan: Plan, views: Iterable[Pixels]) -> Iterator[Floats]:
        if plan.lanes == 1:
            yield from (self.attend(view)[0] for view in views)
            return
        with ThreadPoolExecutor(plan.lanes, "everlearn-lane") as pool:
            run = partial(self._run, self.sessions.apart)
            yield from (tokens for tokens, _ in map_ahead(pool, run, views, 2 * plan.lanes))

    def attend(self, view: Pixels) -> tuple[Floats, Floats]:
        return self._run(self.sessions.together, view)

    def _run(self, session: Any, view: Pixels) -> tuple[Floats, Floats]:
        blocks, length, width = self.prefixes.shape
        given: dict[str, Any] = {"images": view[None]}
        if blocks:
            given["prefixes"] = self.prefixes.reshape(blocks, 2, length // 2, width)
        tokens, [patch_scores] = session.run(["tokens", "patch_scores"], given)
        with self.sessions.lock:
            self.passes[length] += 1
        return finite(tokens), patch_scores
