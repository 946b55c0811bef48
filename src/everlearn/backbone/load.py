"""A ready backbone: the ViT at the size asked for, with what travels with its weights."""

import logging
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from everlearn.backbone.assembling import USUAL_SIZE, assemble, checked_size
from everlearn.backbone.checkpoint import read_checkpoint
from everlearn.backbone.config import (
    HALVES,
    IMAGENET,
    SIZES,
    Config,
    Normalisation,
    Unsupported,
    read_config,
    usual_config,
)
from everlearn.backbone.locate import DEFAULT_BACKBONE, locate, locate_again
from everlearn.backbone.vit import Architecture, ViT
from everlearn.errors import EverlearnError, cause_of, require

RANDOM_SHAPES = {
    "vit-tiny": (SIZES["tiny"], 16),
    "vit-small": (SIZES["small"], 16),
    "vit-base": (SIZES["base"], 16),
    DEFAULT_BACKBONE: (SIZES["small"], 14),
}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Backbone:
    name: str
    sha256: str
    vit: ViT
    antialias: bool
    normalisation: Normalisation
    revision: str | None


def load_backbone(backbone: str, size: int | None = None, *, trains: bool = False) -> Backbone:
    """Load a hub name, folder or file. By default, at its own size but no larger than 224.

    Unless it trains, any LayerScale is folded into the layer before it.
    """
    with refusing(backbone):
        name, path, revision = locate(backbone)
        config = read_config(path.parent)
        checkpoint = read_checkpoint(path)
        scaled = checkpoint.layer_scale
        usual = IMAGENET if scaled or "extra_tokens" in checkpoint.tensors else HALVES
        if config is None:
            width = checkpoint.tensors["class_token"].shape[-1]
            config = usual_config(width, timm=checkpoint.timm, layer_scale=scaled)
        vit = assemble(checkpoint, config, size, trains)
    if config.normalisation is None:
        log.warning(
            f"{backbone} does not say how to normalise pixels; assuming mean {usual.mean} and "
            f"deviation {usual.std}. Put its JSON files beside the weights to be sure."
        )
    normalisation = config.normalisation or usual
    return Backbone(name, checkpoint.sha256, vit, config.antialias, normalisation, revision)


def reload_backbone(
    backbone: str, revision: str | None, sha256: str, config: Config, size: int
) -> Backbone:
    """Load weights that were used before, exactly as they were then, whatever lies beside them."""
    assert config.normalisation is not None
    with refusing(backbone):
        for name, path, commit in locate_again(backbone, revision):
            if (checkpoint := read_checkpoint(path)).sha256 == sha256:
                vit = assemble(checkpoint, config, size, trains=False)
                return Backbone(name, sha256, vit, config.antialias, config.normalisation, commit)
    raise EverlearnError(
        f"{backbone} is not the backbone that this model was taught on: its weights do not have "
        f"the hash {sha256[:12]}. Give --backbone the place where the original weights are."
    )


def stored_backbone(
    name: str, sha256: str, config: Config, size: int, shapes: Mapping[str, tuple[int, ...]]
) -> Backbone:
    """An unfilled ViT for a model file that holds its own weights, with these shapes."""
    assert config.normalisation is not None
    width, inputs = shapes["embed.projection.weight"]
    (hidden,), (special, _) = shapes["last_block.expand.bias"], shapes["embed.special"]
    patch, scaled = math.isqrt(inputs // 3), "last_block.output.scale" in shapes
    shape = Architecture(
        size, patch, width, config.depth, config.heads, hidden, special, config.eps, scaled
    )
    if not (0 < config.depth < len(shapes) and config.heads > 0 and patch and width and hidden):
        raise ValueError("its backbone has an impossible shape")
    checked_size(size, patch)
    with torch.device("meta"):
        expected = {each: tuple(of.shape) for each, of in ViT.unfilled(shape).state_dict().items()}
    if expected != shapes or width % config.heads:
        raise ValueError("its backbone's tensors do not fit its card")
    return Backbone(name, sha256, ViT.unfilled(shape), config.antialias, config.normalisation, None)


def random_vit(backbone: str, size: int | None = None) -> ViT:
    """The shape of a well-known backbone with untrained weights, for measuring cost."""
    require(backbone in RANDOM_SHAPES, f"Random weights need one of: {', '.join(RANDOM_SHAPES)}.")
    of, patch = RANDOM_SHAPES[backbone]
    size = checked_size(USUAL_SIZE if size is None else size, patch)
    vit = ViT.unfilled(Architecture(size, patch, of.width, of.depth, of.heads, 4 * of.width))
    generator = torch.Generator().manual_seed(0)
    for layer in vit.modules():
        if not isinstance(layer, torch.nn.LayerNorm):
            for weight in layer.parameters(recurse=False):
                weight.normal_(std=0.02, generator=generator)
    return vit


@contextmanager
def refusing(backbone: str) -> Iterator[None]:
    try:
        yield
    except (Unsupported, KeyError, IndexError, RuntimeError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else cause_of(error)
        raise EverlearnError(
            f"Cannot use {backbone} as a backbone: {reason}. "
            "Give a whole ViT, DeiT, DINO or DINOv2 in timm's or transformers' layout."
        ) from error
