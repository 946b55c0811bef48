"""Reading a weights file in timm's or transformers' layout, under our own names."""

import hashlib
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open

from everlearn.encoders.architecture import Shape
from everlearn.encoders.config import Unsupported
from everlearn.encoders.pickled import LazyTensor, pickled_tensors
from everlearn.errors import EverlearnError, cause_of
from everlearn.model.arrays import Floats

PREFIX = re.compile(r"^(vit|deit|dinov2|dinov2_with_registers)\.")
UNUSED = re.compile(r"(head|head_dist|pooler|(\w+_)?classifier)\..*|(embeddings\.)?mask_token")
BLOCK = re.compile(r"(?:blocks|encoder\.layer|layers)\.(\d+)\.(.+)")

# Each of our names, with timm's, then transformers' in files and, if it differs, in memory.
OUTSIDE_BLOCKS = {
    "class_token": ("cls_token", "embeddings.cls_token"),
    "extra_tokens": (
        "dist_token",
        "reg_token",
        "embeddings.distillation_token",
        "embeddings.register_tokens",
    ),
    "positions": ("pos_embed", "embeddings.position_embeddings"),
    "embed.projection": ("patch_embed.proj", "embeddings.patch_embeddings.projection"),
    "norm": ("norm", "layernorm"),
}
IN_BLOCK = {
    "attention_norm": ("norm1", "layernorm_before"),
    "qkv": ("attn.qkv",),
    "query": ("attention.attention.query", "attention.q_proj"),
    "key": ("attention.attention.key", "attention.k_proj"),
    "value": ("attention.attention.value", "attention.v_proj"),
    "output": ("attn.proj", "attention.output.dense", "attention.o_proj"),
    "output.scale": ("ls1.gamma", "layer_scale1.lambda1"),
    "mlp_norm": ("norm2", "layernorm_after"),
    "expand": ("mlp.fc1", "intermediate.dense"),
    "contract": ("mlp.fc2", "output.dense"),
    "contract.scale": ("ls2.gamma", "layer_scale2.lambda1"),
}


class Checkpoint:
    """A weights file. Its tensors are read on demand, so that only one need be in memory."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.timm = False
        """Whether the file is in timm's layout."""
        self.shapes: dict[str, Shape] = {}
        self._readers: dict[str, tuple[Callable[[], NDArray[Any]], slice]] = {}
        with self._reading():
            self.stamp = content_stamp(path)
            tensors = _safetensors(path) if path.suffix == ".safetensors" else pickled_tensors(path)
            for name, (shape, read) in tensors.items():
                short = PREFIX.sub("", name)
                if not UNUSED.fullmatch(short):
                    self.timm |= name == "cls_token"
                    self._add(_translate(short), shape, read)

    @property
    def layer_scale(self) -> bool:
        return "blocks.0.output.scale" in self.shapes

    def read(self, name: str) -> Floats:
        """A tensor by our name for it, as a copy that no longer depends on the file."""
        read, rows = self._readers[name]
        with self._reading():
            if content_stamp(self.path) != self.stamp:
                raise EverlearnError(
                    f"{self.path} changed while it was in use. Load the model again."
                )
            return np.array(read()[rows], np.float32, order="C")

    def sha256(self) -> str:
        """The hash of the tensors under our names, the same in whatever file or layout they came.

        Stored models hold it, so those names must never change.
        """
        digest = hashlib.sha256()
        for name in sorted(self.shapes):
            digest.update(name.encode())
            digest.update(self.read(name).data)
        return digest.hexdigest()

    def _add(self, name: str, shape: Shape, read: Callable[[], NDArray[Any]]) -> None:
        """Register a tensor or, if it joins the query, key and value, each third of its rows."""
        names = [name]
        if ".qkv." in name:
            names = [name.replace("qkv", part) for part in ("query", "key", "value")]
        rows = shape[0] // len(names)
        for place, ours in enumerate(names):
            if ours in self.shapes:
                raise Unsupported(f"its tensor {ours} repeats another")
            self.shapes[ours] = (rows, *shape[1:])
            self._readers[ours] = read, slice(place * rows, (place + 1) * rows)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (Unsupported, EverlearnError):
            raise
        except Exception as error:  # a damaged or foreign file can fail in any way
            reason = f"{self.path.name} is not a whole weights file ({cause_of(error)})"
            raise Unsupported(reason) from error


def content_stamp(path: Path) -> tuple[int, ...]:
    """A value that changes when the file's content does.

    Unlike `stamp_of`, it leaves out the time of a change of owner, mode or links, which must not
    stop a model that is running on these weights.
    """
    found = path.stat()
    return found.st_ino, found.st_size, found.st_mtime_ns


def _translate(name: str) -> str:
    """Our name for a tensor of timm's or transformers'."""
    if block := BLOCK.fullmatch(name):
        start, rest, table = f"blocks.{block[1]}.", block[2], IN_BLOCK
    else:
        start, rest, table = "", name, OUTSIDE_BLOCKS
    for ours, theirs in table.items():
        for ending in ("", ".weight", ".bias"):
            if rest.endswith(ending) and rest.removesuffix(ending) in theirs:
                return start + ours + ending
    raise Unsupported(f"it has a tensor {name}")


def _safetensors(path: Path) -> dict[str, LazyTensor]:
    def read(name: str) -> NDArray[Any]:
        # Mapped pages count as resident until the file is closed; kept open, it doubles the peak.
        with safe_open(path, "np") as file:
            return file.get_tensor(name)

    with safe_open(path, "np") as file:
        if "everlearn.format" in (file.metadata() or {}):
            raise Unsupported("it is an everlearn model, which `Learner.load` opens")
        headers = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
        if any(each.get_dtype() == "BF16" for each in headers.values()):
            import_module("ml_dtypes")  # which teaches NumPy that type
        return {
            name: LazyTensor(tuple(header.get_shape()), partial(read, name))
            for name, header in headers.items()
        }
