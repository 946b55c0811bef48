"""Opening ONNX Runtime: on a file, or on a backbone's graph, which is built once and cached."""

import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from everlearn.encoders.architecture import block_names
from everlearn.encoders.cache import cached, key_of
from everlearn.encoders.weights import Weights
from everlearn.runtime.device import release_freed_memory
from everlearn.runtime.libraries import import_onnxruntime
from everlearn.runtime.limits import core_limit

OPSET = 17
GRAPH, WEIGHTS = "graph.onnx", "weights.bin"

Opened = TypeVar("Opened")


def open_session(
    path: Path, *, threads: int | None = None, keeps_memory: bool = True, is_fused: bool = False
) -> Any:
    """A session on an ONNX file, by default on all the cores that this process may use.

    A graph that `is_fused` already runs no faster for being optimised, which takes long.
    """
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # a failure is raised as well
    # With 0 it takes all the host's cores, in a container too.
    options.intra_op_num_threads = threads or core_limit() or 0
    options.enable_cpu_mem_arena = options.enable_mem_pattern = keeps_memory
    if is_fused:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # Between a camera's frames, its threads would otherwise keep the cores busy.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def vit_session(
    weights: Weights, *, int8: bool, prompted_blocks: int = 0, threads: int | None = None
) -> Any:
    """A session from one image's `images` and any `prefixes` to `tokens` and `patch_scores`."""
    build = partial(_write_vit, weights, prompted_blocks=prompted_blocks, int8=int8)
    key = graph_key(weights, int8, prompted_blocks)
    return _opened(key, build, lambda at: open_session(at / GRAPH, threads=threads, is_fused=True))


def block_sessions(weights: Weights) -> list[Any]:
    """A session in int8 on one core for each inner block: `tokens` and `prefix` to `output`."""

    def load(folder: Path) -> list[Any]:
        paths = (folder / f"{name}.onnx" for name in block_names(weights.shape)[1:-1])
        return [open_session(path, threads=1, keeps_memory=False) for path in paths]

    return _opened(graph_key(weights, "blocks"), partial(_write_blocks, weights), load)


def graph_key(weights: Weights, *more: object) -> str:
    """The cache's key for these weights.

    It covers this package's code, so that no version takes a graph that another wrote. Whatever
    shapes a graph must therefore live in `encoders/`.
    """
    modules = sorted(Path(__file__).parent.glob("*.py"))
    code = zlib.crc32(b"".join(module.read_bytes() for module in modules))
    record = weights.record
    return key_of(
        record.sha256, record.antialias, weights.shape, weights.normalisation, code, *more
    )


def _opened(key: str, build: Callable[[Path], None], load: Callable[[Path], Opened]) -> Opened:
    opened = cached(key, build=build, load=load)
    release_freed_memory()
    return opened


def _write_vit(weights: Weights, folder: Path, *, prompted_blocks: int, int8: bool) -> None:
    # Here, as onnx is slow to import and a cached graph needs none of it.
    from everlearn.encoders.builder import Graph
    from everlearn.encoders.graph import FusedViTGraph

    shape = weights.shape
    prefixes = None
    with (folder / WEIGHTS).open("wb") as file:
        graph = Graph(OPSET, file)
        images = graph.input("images", np.uint8, [1, shape.size, shape.size, 3])
        if prompted_blocks:
            prefixes = graph.input("prefixes", np.float32, [prompted_blocks, 2, "L/2", shape.width])
        vit = FusedViTGraph(graph, weights, int8=int8)
        tokens, scores = vit(images, prefixes, prompted_blocks)
    graph.output("tokens", tokens, np.float32, [1, shape.pooled_tokens + shape.places, shape.width])
    graph.output("patch_scores", scores, np.float32, [1, shape.patches])
    (folder / GRAPH).write_bytes(graph.model.SerializeToString())
    release_freed_memory()


def _write_blocks(weights: Weights, folder: Path) -> None:
    from everlearn.encoders.builder import Graph
    from everlearn.encoders.graph import FusedViTGraph

    width = weights.shape.width
    with (folder / WEIGHTS).open("wb") as file:
        for name in block_names(weights.shape)[1:-1]:
            graph = Graph(OPSET, file)
            tokens = graph.input("tokens", np.float32, [1, "T", width])
            prefix = graph.input("prefix", np.float32, [2, "L/2", width])
            output = FusedViTGraph(graph, weights, int8=True).block(name, tokens, prefix)
            graph.output("output", output, np.float32, [1, "T", width])
            (folder / f"{name}.onnx").write_bytes(graph.model.SerializeToString())
