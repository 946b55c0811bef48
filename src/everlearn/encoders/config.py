"""What a checkpoint's JSON files say that its tensors cannot."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec

from everlearn.errors import cause_of

CONFIG = "config.json"
PREPROCESSOR = "preprocessor_config.json"

Positive = Annotated[float, msgspec.Meta(gt=0)]


class Unsupported(Exception):
    """Why a checkpoint cannot be loaded whole."""


@dataclass(frozen=True)
class Normalisation:
    mean: tuple[float, float, float]
    std: tuple[Positive, Positive, Positive]


NONE = Normalisation((0.0, 0.0, 0.0), (1.0, 1.0, 1.0))
HALVES = Normalisation((0.5, 0.5, 0.5), (0.5, 0.5, 0.5))
IMAGENET = Normalisation((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


@dataclass(frozen=True)
class BackboneConfig:
    heads: int
    depth: int
    eps: float
    antialias: bool
    """Whether the checkpoint's own library smooths the position grid when it resizes it."""
    normalisation: Normalisation | None


@dataclass(frozen=True)
class StandardSize:
    width: int
    depth: int
    heads: int


SIZES = {
    "tiny": StandardSize(192, 12, 3),
    "small": StandardSize(384, 12, 6),
    "medium": StandardSize(512, 12, 8),
    "base": StandardSize(768, 12, 12),
    "large": StandardSize(1024, 24, 16),
    "huge": StandardSize(1280, 32, 16),
}
TRANSFORMERS_TYPES = ("vit", "deit", "dinov2", "dinov2_with_registers")
# Names and arguments are listed because many variants (another activation, pooling or rotary
# positions) have the very same tensors and would load without complaint.
TIMM_NAME = re.compile(
    rf"(?:vit|deit3?)_({'|'.join(SIZES)})(?:_distilled)?_patch\d+(?:_reg4)?_(?:\d+|dinov2)"
)
TIMM_ARGUMENTS = re.compile(
    r"img_size|patch_size|embed_dim|depth|num_heads|mlp_ratio|num_classes|init_values|reg_tokens"
    r"|in_chans|global_pool|no_embed_class|dynamic_img_size|\w*drop\w*_rate"
)


def read_config(folder: Path) -> BackboneConfig | None:
    """The configuration in a folder, or None if it has none."""
    if not (folder / CONFIG).is_file():
        return None
    try:
        config = json.loads((folder / CONFIG).read_bytes())
        facts = _timm(config) if "architecture" in config else _transformers(config, folder)
        return msgspec.convert(facts, BackboneConfig)
    except KeyError as error:
        raise Unsupported(f"the {CONFIG} beside it lacks {error}") from error
    except (OSError, ValueError, TypeError, AttributeError, msgspec.ValidationError) as error:
        raise Unsupported(f"the JSON beside it is unreadable ({cause_of(error)})") from error


def usual_config(width: int, *, timm: bool, layer_scale: bool) -> BackboneConfig:
    """The configuration of the standard model that a bare weights file looks like."""
    for size in SIZES.values():
        if size.width == width:
            eps = 1e-6 if timm or layer_scale else 1e-12
            return BackboneConfig(size.heads, size.depth, eps, antialias=timm, normalisation=None)
    raise Unsupported(f"width {width} is not a standard one, so it needs its {CONFIG} beside it")


def _timm(config: dict[str, Any]) -> dict[str, Any]:
    name = TIMM_NAME.fullmatch(config["architecture"])
    if not name:
        raise Unsupported(f"it is a {config['architecture']}")
    arguments = config.get("model_args", {})
    if (pool := (config | arguments).get("global_pool", "token")) not in ("token", ""):
        raise Unsupported(f"it pools by {pool!r}, not by its class token")
    for argument in arguments:
        if not TIMM_ARGUMENTS.fullmatch(argument):
            raise Unsupported(f"it sets {argument}")
    size = SIZES[name[1]]
    pretrained = config.get("pretrained_cfg", config)
    return {
        "heads": arguments.get("num_heads", size.heads),
        "depth": arguments.get("depth", size.depth),
        "eps": 1e-6,
        "antialias": True,
        "normalisation": pretrained if "mean" in pretrained else None,
    }


def _transformers(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    kind = config["model_type"]
    if kind not in TRANSFORMERS_TYPES:
        raise Unsupported(f"it is a {kind}")
    if config.get("use_swiglu_ffn"):
        raise Unsupported("its MLP is a SwiGLU")
    if config.get("hidden_act", "gelu") != "gelu":
        raise Unsupported(f"its activation is {config['hidden_act']}")
    normalisation = None
    if (folder / PREPROCESSOR).is_file():
        preprocessor = json.loads((folder / PREPROCESSOR).read_bytes())
        if not preprocessor.get("do_normalize", True):
            normalisation = vars(NONE)
        elif "image_mean" in preprocessor:
            normalisation = {"mean": preprocessor["image_mean"], "std": preprocessor["image_std"]}
    return {
        "heads": config["num_attention_heads"],
        "depth": config["num_hidden_layers"],
        "eps": config.get("layer_norm_eps", 1e-6 if kind.startswith("dinov2") else 1e-12),
        "antialias": kind == "dinov2_with_registers",
        "normalisation": normalisation,
    }
