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
    Config,
    Normalisation,
    Unsupported,
    read_config,
    usual_config,
)
from everlearn.encoders.locate import DEFAULT_BACKBONE, Located, locate, locate_again
from everlearn.errors import NOT_FINITE, EverlearnError, cause_of, require, whole_number
from everlearn.model.card import BackboneRecord, Card
from everlearn.model.model import Arrays, Floats

USUAL_SIZE, LARGEST_SIZE = 224, 2048
RANDOM_SHAPES = {
    "vit-tiny": (SIZES["tiny"], 16),
    "vit-small": (SIZES["small"], 16),
    "vit-base": (SIZES["base"], 16),
    DEFAULT_BACKBONE: (SIZES["small"], 14),
}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Weights:
    record: BackboneRecord
    shape: Architecture
    normalisation: Normalisation
    read: Callable[[str], Floats] | None
    """Takes a name of `tensor_shapes`. None where the model file holds the weights."""


def finite(values: Floats) -> Floats:
    """The same weights or features, unless a broken backbone has put NaN or infinity in them."""
    if not np.isfinite(values).all():
        raise EverlearnError(NOT_FINITE)
    return values


def load_weights(backbone: str, size: int | None = None, *, trains: bool = False) -> Weights:
    """Of a hub name, folder or file. By default, at its own size but no larger than 224."""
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
            sha256=checkpoint.sha256(),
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
    read = _Assembler(checkpoint, shape, antialias=config.antialias).read
    return Weights(record, shape, config.normalisation or usual, read)


def reload_weights(card: Card, backbone: str | None = None) -> Weights:
    """A stored model's, run exactly as they were then. `backbone` is their place, if it is new."""
    was, images = card.backbone, card.preprocessing
    name = was.name if backbone is None else backbone
    config = Config(was.heads, was.depth, was.eps, was.antialias, normalisation=None)
    with refusing(name):
        located, checkpoint = _found_again(name, was)
        shape = _architecture(checkpoint, config, images.size, trains=False)
    return Weights(
        record=replace(was, name=located.name, revision=located.revision),
        shape=replace(shape, pools=card.pools),
        normalisation=Normalisation(images.mean, images.std),
        read=_Assembler(checkpoint, shape, antialias=was.antialias).read,
    )


def stored_weights(card: Card, arrays: Arrays) -> Weights:
    """Of a model that trains its backbone. Raises ValueError or KeyError if they do not fit."""
    was, images = card.backbone, card.preprocessing
    names = (name for name in arrays if name.startswith("backbone."))
    shapes = {name.removeprefix("backbone."): arrays[name].shape for name in names}
    width, inputs = shapes["embed.projection.weight"]
    (hidden,), (special, _) = shapes["last_block.expand.bias"], shapes["embed.special"]
    patch = math.isqrt(inputs // 3)
    if not (0 < was.depth < len(shapes) and was.heads > 0 and patch and width and hidden):
        raise ValueError("its backbone has an impossible shape")
    shape = Architecture(
        size=checked_size(images.size, patch),
        patch=patch,
        width=width,
        depth=was.depth,
        heads=was.heads,
        hidden=hidden,
        special=special,
        eps=was.eps,
        layer_scale="last_block.output.scale" in shapes,
        pools=card.pools,
    )
    if tensor_shapes(shape) != shapes or width % was.heads:
        raise ValueError("its backbone's tensors do not fit its card")
    return Weights(was, shape, Normalisation(images.mean, images.std), read=None)


def random_weights(backbone: str, size: int | None = None) -> Weights:
    """The shape of a well-known backbone with untrained weights, for measuring cost."""
    require(backbone in RANDOM_SHAPES, f"Random weights need one of: {', '.join(RANDOM_SHAPES)}.")
    of, patch = RANDOM_SHAPES[backbone]
    shape = Architecture(
        size=checked_size(USUAL_SIZE if size is None else size, patch),
        patch=patch,
        width=of.width,
        depth=of.depth,
        heads=of.heads,
        hidden=4 * of.width,
        pools=usual_pools(of.depth),
    )
    shapes = tensor_shapes(shape)

    def read(name: str) -> Floats:
        rng = np.random.default_rng(zlib.crc32(name.encode()))
        drawn = np.float32(0.02) * rng.standard_normal(shapes[name], np.float32)
        return drawn + np.float32(name.endswith("norm.weight"))

    record = BackboneRecord(backbone, "random", of.heads, of.depth, shape.eps, antialias=False)
    return Weights(record, shape, HALVES, read)


def checked_size(size: int, patch: int) -> int:
    size = whole_number("Size", size, 1, LARGEST_SIZE)
    below = size // patch * patch
    require(
        size == below,
        f"Size {size} is not a multiple of this backbone's {patch}-pixel patch. "
        f"Use {f'{below} or ' if below else ''}{below + patch}.",
    )
    return size


@contextmanager
def refusing(backbone: str) -> Iterator[None]:
    try:
        yield
    except (Unsupported, LookupError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else cause_of(error)
        raise EverlearnError(
            f"Cannot use {backbone} as a backbone: {reason}. "
            "Give a whole ViT, DeiT, DINO or DINOv2 in timm's or transformers' layout."
        ) from error


def _found_again(name: str, was: BackboneRecord) -> tuple[Located, Checkpoint]:
    """A file that had the hash before, and has not changed since, is not hashed again."""
    with suppress(OSError, ValueError, msgspec.DecodeError):
        note = read_note(key_of(name, was.sha256))
        file, revision, stamp = msgspec.json.decode(note, type=tuple[str, str | None, str])
        if stamp == key_of(revision, content_stamp(Path(file))):
            return Located(name, Path(file), revision), Checkpoint(Path(file))
    for located in locate_again(name, was.revision if name == was.name else None):
        if (checkpoint := Checkpoint(located.weights)).sha256() == was.sha256:
            _remember(located, was.sha256, checkpoint)
            return located, checkpoint
    raise EverlearnError(
        f"{name} is not the backbone that this model was taught on: its weights do not have the "
        f"hash {was.sha256[:12]}. Give --backbone the place where the original weights are."
    )


def _remember(located: Located, sha256: str, checkpoint: Checkpoint) -> None:
    with suppress(UnicodeError):  # a path that is not Unicode is just hashed each time
        note = [str(located.weights), located.revision, key_of(located.revision, checkpoint.stamp)]
        write_note(key_of(located.name, sha256), msgspec.json.encode(note))


def _architecture(
    checkpoint: Checkpoint, config: Config, size: int | None, *, trains: bool
) -> Architecture:
    """Raises `Unsupported` unless the checkpoint has every tensor of it, and no other."""
    found = dict(checkpoint.shapes)
    width, patch = found["embed.projection.weight"][0], found["embed.projection.weight"][-1]
    if config.heads < 1 or width % config.heads:
        raise Unsupported(f"{config.heads} heads do not divide its width of {width}")
    if f"blocks.{config.depth - 1}.expand.weight" not in found:
        raise Unsupported(f"it lacks block {config.depth}")
    rows = [
        found.pop("class_token"),
        found.pop("extra_tokens", (1, 0, width)),
        found.pop("positions"),
    ]
    if any(each[::2] != (1, width) or len(each) != 3 for each in rows):
        raise Unsupported("its tokens or positions do not fit its width")
    special, side = rows[0][1] + rows[1][1], math.isqrt(rows[2][1])
    if not side or rows[2][1] - side**2 > special:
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
    expected = {_in_checkpoint(name, shape): of for name, of in tensor_shapes(shape).items()}
    del expected["embed.special"], expected["embed.positions"]
    expected["embed.projection.weight"] = (width, 3, patch, patch)
    if odd := sorted(found.items() ^ expected.items()):
        raise Unsupported(f"its {odd[0][0]} does not fit its configuration")
    return replace(shape, layer_scale=shape.layer_scale and trains)


def _in_checkpoint(name: str, shape: Architecture) -> str:
    return name.replace("last_block", f"blocks.{shape.depth - 1}")


@dataclass(frozen=True)
class _Assembler:
    checkpoint: Checkpoint
    shape: Architecture
    antialias: bool

    def read(self, name: str) -> Floats:
        if name in ("embed.special", "embed.positions"):
            special, grid = self._special_and_grid()
            return special if name == "embed.special" else self._resized(grid)
        tensor = self.checkpoint.read(name := _in_checkpoint(name, self.shape))
        scale = f"{name.rpartition('.')[0]}.scale"
        if scale in self.checkpoint.shapes and not self.shape.layer_scale:
            return tensor * self.checkpoint.read(scale).reshape(-1, *[1] * (tensor.ndim - 1))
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
        if len(grid) != (side := self.shape.grid):
            matrix = _bicubic(len(grid), side, antialias=self.antialias)
            grid = np.einsum("xw,ywd->yxd", matrix, np.einsum("yh,hwd->ywd", matrix, grid))
        return np.ascontiguousarray(grid.reshape(side**2, -1), np.float32)


def _bicubic(old: int, new: int, *, antialias: bool) -> NDArray[np.float64]:
    """[new, old]: torch's `interpolate` along one axis. Only with antialiasing is it Pillow's."""
    stretch, a = (max(old / new, 1), -0.5) if antialias else (1, -0.75)
    # Without antialiasing, the edge's value is repeated beyond it.
    places = np.arange(old) if antialias else np.arange(-2, old + 2)
    x = abs(places + 0.5 - (np.arange(new)[:, None] + 0.5) * old / new) / stretch
    near, far = ((a + 2) * x - (a + 3)) * x**2 + 1, (((x - 5) * x + 8) * x - 4) * a
    weights = np.select([x < 1, x < 2], [near, far]) @ np.eye(old)[places.clip(0, old - 1)]
    return weights / weights.sum(axis=1, keepdims=True)
