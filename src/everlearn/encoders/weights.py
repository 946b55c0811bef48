"""A backbone's weights at the size asked for, read one tensor at a time as float32 arrays."""

import logging
import math
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from everlearn.encoders.architecture import Architecture, tensor_shapes, usual_pools
from everlearn.encoders.cache import key_of, read_note, write_note
from everlearn.encoders.checkpoint import Checkpoint, content_stamp
from everlearn.encoders.config import (
    HALVES,
    IMAGENET,
    SIZES,
    BackboneConfig,
    Normalisation,
    Unsupported,
    read_config,
    usual_config,
)
from everlearn.encoders.locate import DEFAULT_BACKBONE, Located, locate, locate_again
from everlearn.errors import NOT_FINITE, EverlearnError, cause_of, require, whole_number
from everlearn.model.arrays import Arrays, Floats
from everlearn.model.card import BackboneRecord, Card
from everlearn.runtime.files import stamp_of

USUAL_SIZE = 224
LARGEST_SIZE = 2048
RANDOM_SHAPES = {
    "vit-tiny": (SIZES["tiny"], 16),
    "vit-small": (SIZES["small"], 16),
    "vit-base": (SIZES["base"], 16),
    DEFAULT_BACKBONE: (SIZES["small"], 14),
}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Weights:
    """A backbone that is ready to be read by either runtime."""

    record: BackboneRecord
    shape: Architecture
    normalisation: Normalisation
    read: Callable[[str], Floats] | None
    """Reads a tensor by its name in `tensor_shapes`. None if the model file holds the weights."""


def finite(values: Floats) -> Floats:
    """The same weights or features, unless a broken backbone has put NaN or infinity in them."""
    if not np.isfinite(values).all():
        raise EverlearnError(NOT_FINITE)
    return values


def load_weights(backbone: str, size: int | None = None, *, trains: bool = False) -> Weights:
    """The weights at a hub name, folder or file. The size defaults to their own, up to 224."""
    with refusing(backbone):
        located = locate(backbone)
        config = read_config(located.weights.parent)
        checkpoint = Checkpoint(located.weights)
        scaled = checkpoint.layer_scale
        usual = IMAGENET if scaled or "extra_tokens" in checkpoint.shapes else HALVES
        if config is None:
            width = checkpoint.shapes["class_token"][-1]
            config = usual_config(width, timm=checkpoint.timm, layer_scale=scaled)
        shape = _architecture(checkpoint, config, size, trains=trains)
        record = BackboneRecord(
            name=located.name,
            sha256=_sha256_of(checkpoint),
            heads=config.heads,
            depth=config.depth,
            eps=config.eps,
            antialias=config.antialias,
            revision=located.revision,
        )
    if config.normalisation is None:
        log.warning(
            f"{backbone} does not say how to normalise pixels; assuming mean {usual.mean} and "
            f"deviation {usual.std}. Put its JSON files beside the weights to be sure."
        )
    _remember(located, record.sha256, checkpoint)
    read = _TensorReader(checkpoint, shape, antialias=config.antialias).read
    return Weights(record, shape, config.normalisation or usual, read)


def reload_weights(card: Card, backbone: str | None = None) -> Weights:
    """A stored model's weights, set up as its card says. `backbone` is their place, if new."""
    record = card.backbone
    images = card.preprocessing
    name = record.name if backbone is None else backbone
    config = BackboneConfig(
        record.heads, record.depth, record.eps, record.antialias, normalisation=None
    )
    with refusing(name):
        located, checkpoint = _found_again(name, record)
        shape = _architecture(checkpoint, config, images.size, trains=False)
    return Weights(
        record=replace(record, name=located.name, revision=located.revision),
        shape=replace(shape, pools=card.pools),
        normalisation=Normalisation(images.mean, images.std),
        read=_TensorReader(checkpoint, shape, antialias=record.antialias).read,
    )


def stored_weights(card: Card, arrays: Arrays) -> Weights:
    """The backbone that a model has trained. Raises ValueError or KeyError if it does not fit."""
    record = card.backbone
    images = card.preprocessing
    names = (name for name in arrays if name.startswith("backbone."))
    shapes = {name.removeprefix("backbone."): arrays[name].shape for name in names}
    width, inputs = shapes["embed.projection.weight"]
    (hidden,) = shapes["last_block.expand.bias"]
    special, _ = shapes["embed.special"]
    patch = math.isqrt(inputs // 3)
    if not (0 < record.depth < len(shapes) and record.heads > 0 and patch and width and hidden):
        raise ValueError("its backbone has an impossible shape")
    shape = Architecture(
        size=checked_size(images.size, patch),
        patch=patch,
        width=width,
        depth=record.depth,
        heads=record.heads,
        hidden=hidden,
        special=special,
        eps=record.eps,
        layer_scale="last_block.output.scale" in shapes,
        pools=card.pools,
    )
    if tensor_shapes(shape) != shapes or width % record.heads:
        raise ValueError("its backbone's tensors do not fit its card")
    return Weights(record, shape, Normalisation(images.mean, images.std), read=None)


def random_weights(backbone: str, size: int | None = None) -> Weights:
    """The shape of a well-known backbone with untrained weights, for measuring cost."""
    require(backbone in RANDOM_SHAPES, f"Random weights need one of: {', '.join(RANDOM_SHAPES)}.")
    standard, patch = RANDOM_SHAPES[backbone]
    shape = Architecture(
        size=checked_size(USUAL_SIZE if size is None else size, patch),
        patch=patch,
        width=standard.width,
        depth=standard.depth,
        heads=standard.heads,
        hidden=4 * standard.width,
        pools=usual_pools(standard.depth),
    )
    shapes = tensor_shapes(shape)

    def read(name: str) -> Floats:
        rng = np.random.default_rng(zlib.crc32(name.encode()))
        drawn = np.float32(0.02) * rng.standard_normal(shapes[name], np.float32)
        mean = 1 if name.endswith("norm.weight") else 0
        return drawn + np.float32(mean)

    record = BackboneRecord(
        backbone, "random", standard.heads, standard.depth, shape.eps, antialias=False
    )
    return Weights(record, shape, HALVES, read)


def checked_size(size: int, patch: int) -> int:
    size = whole_number("Size", size, 1, LARGEST_SIZE)
    below = size // patch * patch
    nearest = f"{below} or {below + patch}" if below else str(patch)
    require(
        size == below,
        f"Size {size} is not a multiple of this backbone's {patch}-pixel patch. Use {nearest}.",
    )
    return size


@contextmanager
def refusing(backbone: str) -> Iterator[None]:
    """Explain to the user why a checkpoint cannot serve as a backbone."""
    try:
        yield
    except (Unsupported, LookupError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else cause_of(error)
        raise EverlearnError(
            f"Cannot use {backbone} as a backbone: {reason}. "
            "Give a whole ViT, DeiT, DINO or DINOv2 in timm's or transformers' layout."
        ) from error


def _found_again(name: str, record: BackboneRecord) -> tuple[Located, Checkpoint]:
    """Find the weights with the recorded hash, first where they were the last time."""
    with suppress(OSError, ValueError, msgspec.DecodeError):
        note = read_note(key_of(name, record.sha256))
        file, revision, stamp = msgspec.json.decode(note, type=tuple[str, str | None, str])
        if stamp == key_of(revision, content_stamp(Path(file))):
            return Located(name, Path(file), revision), Checkpoint(Path(file))
    for located in locate_again(name, record.revision if name == record.name else None):
        checkpoint = Checkpoint(located.weights)
        if _sha256_of(checkpoint) == record.sha256:
            _remember(located, record.sha256, checkpoint)
            return located, checkpoint
    raise EverlearnError(
        f"{name} is not the backbone that this model was taught on: its weights do not have the "
        f"hash {record.sha256[:12]}. Give --backbone the place where the original weights are."
    )


def _sha256_of(checkpoint: Checkpoint) -> str:
    """A file that has not changed is not hashed again."""
    key = key_of("sha256", checkpoint.path, stamp_of(checkpoint.path))
    # With a check of its own, since a model that stored a damaged hash would open nowhere else.
    sha256, _, check = read_note(key).decode(errors="replace").partition(" ")
    if check != key_of(sha256):
        sha256 = checkpoint.sha256()
        write_note(key, f"{sha256} {key_of(sha256)}".encode())
    return sha256


def _remember(located: Located, sha256: str, checkpoint: Checkpoint) -> None:
    """Note in the cache that this file, as it now is, has this hash."""
    with suppress(UnicodeError):  # a path that is not Unicode is just hashed each time
        note = [str(located.weights), located.revision, key_of(located.revision, checkpoint.stamp)]
        write_note(key_of(located.name, sha256), msgspec.json.encode(note))


def _architecture(
    checkpoint: Checkpoint, config: BackboneConfig, size: int | None, *, trains: bool
) -> Architecture:
    """A checkpoint's shape. Raises `Unsupported` unless it has just that shape's tensors."""
    found = dict(checkpoint.shapes)
    projection = found["embed.projection.weight"]
    width, patch = projection[0], projection[-1]
    if config.heads < 1 or width % config.heads:
        raise Unsupported(f"{config.heads} heads do not divide its width of {width}")
    if f"blocks.{config.depth - 1}.expand.weight" not in found:
        raise Unsupported(f"it lacks block {config.depth}")
    embeddings = [
        found.pop("class_token"),
        found.pop("extra_tokens", (1, 0, width)),
        found.pop("positions"),
    ]
    if any(len(each) != 3 or each[0] != 1 or each[2] != width for each in embeddings):
        raise Unsupported("its tokens or positions do not fit its width")
    class_tokens, extra_tokens, positions = (count for _, count, _ in embeddings)
    special = class_tokens + extra_tokens
    side = math.isqrt(positions)
    if not side or positions - side**2 > special:
        raise Unsupported("its positions do not form a square")
    size = min(side, USUAL_SIZE // patch) * patch if size is None else size
    shape = Architecture(
        size=checked_size(size, patch),
        patch=patch,
        width=width,
        depth=config.depth,
        heads=config.heads,
        hidden=found["blocks.0.expand.weight"][0],
        special=special,
        eps=config.eps,
        layer_scale=checkpoint.layer_scale,
        pools=usual_pools(config.depth),
    )
    expected = {_in_checkpoint(name, shape): sides for name, sides in tensor_shapes(shape).items()}
    del expected["embed.special"], expected["embed.positions"]
    expected["embed.projection.weight"] = (width, 3, patch, patch)
    mismatched = [name for name, _ in found.items() ^ expected.items()]
    if mismatched:
        raise Unsupported(f"its {min(mismatched)} does not fit its configuration")
    return replace(shape, layer_scale=shape.layer_scale and trains)


def _in_checkpoint(name: str, shape: Architecture) -> str:
    return name.replace("last_block", f"blocks.{shape.depth - 1}")


@dataclass(frozen=True)
class _TensorReader:
    """Reads a checkpoint's tensors as our ViT holds them: resized, flattened and scaled."""

    checkpoint: Checkpoint
    shape: Architecture
    antialias: bool

    def read(self, name: str) -> Floats:
        if name in ("embed.special", "embed.positions"):
            special, grid = self._special_and_grid()
            return special if name == "embed.special" else self._resized(grid)
        name = _in_checkpoint(name, self.shape)
        tensor = self.checkpoint.read(name)
        scale = f"{name.rpartition('.')[0]}.scale"
        if scale in self.checkpoint.shapes and not self.shape.layer_scale:
            factors = self.checkpoint.read(scale)  # one for each output
            return tensor * (factors[:, None] if tensor.ndim == 2 else factors)
        return tensor.reshape(len(tensor), -1) if tensor.ndim > 2 else tensor

    def _special_and_grid(self) -> tuple[Floats, Floats]:
        """Special tokens plus their positions [S, D], and the patches' positions [n, n, D]."""
        names = [name for name in ("class_token", "extra_tokens") if name in self.checkpoint.shapes]
        special = np.concatenate([self.checkpoint.read(name)[0] for name in names])
        positions = self.checkpoint.read("positions")[0]
        side = math.isqrt(len(positions))
        placed = len(positions) - side**2  # registers have none, nor has DeiT-III's class token
        special[:placed] += positions[:placed]
        return special, positions[placed:].reshape(side, side, -1)

    def _resized(self, grid: Floats) -> Floats:
        """Positions [n, n, D] -> those of our grid of patches [N, D]."""
        side = self.shape.grid
        if len(grid) != side:
            matrix = _bicubic(len(grid), side, antialias=self.antialias)
            grid = np.einsum("xw,ywd->yxd", matrix, np.einsum("yh,hwd->ywd", matrix, grid))
        return np.ascontiguousarray(grid.reshape(side**2, -1), np.float32)


def _bicubic(old: int, new: int, *, antialias: bool) -> NDArray[np.float64]:
    """The matrix [new, old] by which torch's bicubic `interpolate` resizes one axis."""
    # `a` is the parameter of Keys' kernel. With antialiasing, torch follows Pillow.
    a = -0.5 if antialias else -0.75
    stretch = max(old / new, 1) if antialias else 1
    # Without antialiasing, the edge's value is repeated beyond it.
    places = np.arange(old) if antialias else np.arange(-2, old + 2)
    x = abs(places + 0.5 - (np.arange(new)[:, None] + 0.5) * old / new) / stretch
    near = ((a + 2) * x - (a + 3)) * x**2 + 1
    far = (((x - 5) * x + 8) * x - 4) * a
    weights = np.select([x < 1, x < 2], [near, far]) @ np.eye(old)[places.clip(0, old - 1)]
    return weights / weights.sum(axis=1, keepdims=True)
