"""What turns decoded images into pooled tokens, and the encoder that does so on ONNX Runtime."""

import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from everlearn.architecture import Architecture
from everlearn.encoders.cache import cached, key_of
from everlearn.encoders.checkpoint import Floats
from everlearn.encoders.session import open_session
from everlearn.encoders.weights import Weights
from everlearn.errors import NOT_FINITE, EverlearnError
from everlearn.images.sources import Pixels
from everlearn.runtime.device import release_freed_memory
from everlearn.runtime.runtime import FLOAT, Plan, Runtime

OPSET = 17
GRAPH, WEIGHTS = "graph.onnx", "weights.bin"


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


@dataclass(frozen=True)
class OnnxEncoder:
    """Prefixes are an input of its graph, so one session serves passes with and without them."""

    session: Any
    shape: Architecture
    runtime: Runtime
    prefixes: Floats
    """[blocks, L, D], where L is 0 in a plain pass."""
    passes: dict[int, int] = field(default_factory=dict)
    """How many the session has run, by L."""

    @classmethod
    def open(cls, weights: Weights, runtime: Runtime, prompted_blocks: int) -> "OnnxEncoder":
        """The graph is built at a backbone's first use, and then comes from the cache."""
        int8, record = runtime.precision == "int8", weights.record
        facts = (record.sha256, record.antialias, weights.shape, weights.normalisation)
        session = cached(
            key_of(*facts, int8, prompted_blocks, _code_checksum()),
            build=partial(_write_graph, weights, prompted_blocks=prompted_blocks, int8=int8),
            load=lambda folder: open_session(folder / GRAPH),
        )
        release_freed_memory()
        runtime.loaded()
        no_prefixes = np.zeros((prompted_blocks, 0, weights.shape.width), np.float32)
        return cls(session, weights.shape, runtime, no_prefixes)

    def with_prefixes(self, prefixes: Floats | None) -> "OnnxEncoder":
        return replace(self, prefixes=self.prefixes[:, :0] if prefixes is None else prefixes)

    def plan(self, images: int, host_bytes: int) -> Plan:
        """One image at a time: on a CPU a batch takes more memory, and hardly less time."""
        shape = self.shape
        if self.runtime.cap is not None and not self.passes:
            # So that what a pass takes is measured. The second lays out its memory anew.
            for _ in range(2):
                self.attend(np.zeros((shape.size, shape.size, 3), np.uint8))
        widest = 2 * max(shape.hidden, shape.heads * shape.tokens) + 6 * shape.width
        self.runtime.room(
            0 if self.passes else FLOAT * shape.tokens * widest, host_bytes=host_bytes
        )
        return Plan(micro_batch=1)

    def encode(self, plan: Plan, views: Iterable[Pixels]) -> Iterator[Floats]:
        return (self.attend(view)[0] for view in views)

    def attend(self, view: Pixels) -> tuple[Floats, Floats]:
        blocks, length, width = self.prefixes.shape
        given: dict[str, Any] = {"images": view[None]}
        if blocks:
            given["prefixes"] = self.prefixes.reshape(blocks, 2, length // 2, width)
        tokens, [patch_scores] = self.session.run(["tokens", "patch_scores"], given)
        self.passes[length] = self.passes.get(length, 0) + 1
        return finite(tokens), patch_scores


def _write_graph(weights: Weights, folder: Path, *, prompted_blocks: int, int8: bool) -> None:
    # Here, as onnx is slow to import and a cached graph needs none of it.
    from everlearn.encoders.builder import Graph
    from everlearn.encoders.graph import ViTGraph

    shape, prefixes = weights.shape, None
    with (folder / WEIGHTS).open("wb") as file:
        graph = Graph(OPSET, file)
        images = graph.input("images", np.uint8, [1, shape.size, shape.size, 3])
        if prompted_blocks:
            prefixes = graph.input("prefixes", np.float32, [prompted_blocks, 2, "L/2", shape.width])
        tokens, scores = ViTGraph(graph, weights, int8=int8)(images, prefixes, prompted_blocks)
    graph.output("tokens", tokens, np.float32, [1, 1 + len(shape.pools), shape.width])
    graph.output("patch_scores", scores, np.float32, [1, shape.patches])
    (folder / GRAPH).write_bytes(graph.model.SerializeToString())
    release_freed_memory()


def _code_checksum() -> int:
    """Of the code that writes graphs, so that no version of it meets another's."""
    return zlib.crc32(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py")))))
