"""A backbone's weights on a device: the one place that chooses between ONNX Runtime and torch."""

import ctypes
import re
import sys
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from everlearn.encoders.encoder import Encoder, OnnxEncoder
from everlearn.encoders.precision import suits_int8
from everlearn.encoders.session import block_sessions
from everlearn.encoders.weights import Weights
from everlearn.errors import SettingError, needing
from everlearn.model.arrays import Arrays
from everlearn.model.card import Card
from everlearn.recipes.parts import BACKBONE, OWN, Merged, Shared, Statistics
from everlearn.recipes.recipe import Recipe
from everlearn.runtime.device import CPU, Device
from everlearn.runtime.runtime import AUTO, FULL, Runtime

if TYPE_CHECKING:
    from everlearn.train.encoder import TorchEncoder
    from everlearn.train.timm_network import TimmNetwork

GPU_DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
AMD_GPU = Path("/dev/kfd")

_LOADED: "WeakValueDictionary[object, Backbone]" = WeakValueDictionary()


def choose_device(name: str) -> Device:
    """The device that a user named: auto, cpu, cuda or cuda:N."""
    if name == "cpu" or (name == "auto" and not _may_have_gpu()):
        return CPU
    asked = re.fullmatch(r"auto|cuda(?::(\d+))?", str(name))
    if not asked:
        raise SettingError(f"There is no device {name!r}. Choose from: auto, cpu, cuda, cuda:N.")
    with needing("train", "A GPU"):
        from everlearn.train.gpu import usable_gpu
    return usable_gpu(int(asked[1]) if asked[1] else None, required=name != "auto")


def _may_have_gpu() -> bool:
    """A quick guess. Only torch can be sure, and importing it takes seconds and 500 MB."""
    if "torch" in sys.modules or not find_spec("torch"):
        return bool(sys.modules.get("torch"))
    with suppress(OSError):
        return bool(ctypes.CDLL(GPU_DRIVER))
    return AMD_GPU.exists()


class Backbone:
    """A backbone's weights, and the encoders that run them. All of a learner's models share it.

    ONNX Runtime and torch are each loaded when an encoder first needs them.
    """

    def __init__(self, weights: Weights, runtime: Runtime, card: Card) -> None:
        self.weights = weights
        self.runtime = replace(runtime, precision=_precision(weights, runtime, card))
        self.other: TimmNetwork | None = None
        """The network that gives the prompts their query, if another does."""
        self._onnx: dict[int, OnnxEncoder] = {}
        """By the number of blocks that take a prefix."""
        self._on_torch = WeakValueDictionary[str, Any]()
        """Its engine and its ViT, for as long as a model runs on them."""

    @classmethod
    def of(cls, weights: Weights, runtime: Runtime, card: Card) -> "Backbone":
        """Models that run within one memory budget share their backbone, if it is the same."""
        if card.settings.get("training.backbone"):
            return cls(weights, runtime, card)
        key = (
            runtime.memory,
            replace(weights.record, name="", revision=None),
            weights.shape,
            weights.normalisation,
            card.precision,
            card.settings.get("prompts.query"),
        )
        if (backbone := _LOADED.get(key)) is None:
            backbone = _LOADED[key] = cls(weights, runtime, card)
        return backbone

    @property
    def image_size(self) -> int:
        return self.weights.shape.size

    @property
    def patch_grid(self) -> int:
        """The number of patches along each side of an image."""
        return self.weights.shape.grid

    @property
    def depth(self) -> int:
        return self.weights.shape.depth

    @property
    def width(self) -> int:
        """The number of features in one token."""
        return self.weights.shape.width

    def tokens_given(self, *, places: bool) -> int:
        """How many of an encoder's tokens are pooled ones, and how many with the places too."""
        return self.weights.shape.pooled_tokens + places * self.weights.shape.places

    def prefix_shape(self, prompts: Shared) -> tuple[int, int, int]:
        """[blocks, L, D]"""
        return min(prompts.blocks, self.depth), prompts.length, self.width

    def merged_share(self, tokens: Merged) -> float:
        """The share of the blocks' input tokens that merging saves."""
        shape = self.weights.shape
        return shape.merged_share(tokens.pairs(shape.patches))

    def frozen_encoder(self, recipe: Recipe, *, may_train: bool = False) -> Encoder:
        """An encoder for plain passes and those with shared prompts.

        It is on ONNX Runtime, unless torch is needed. Under a cap, it also stays on a torch that
        holds the weights already, as there may be no room for both.
        """
        if (
            may_train
            or ("vit" in self._on_torch and self.runtime.memory.cap is not None)
            or self.runtime.on_gpu
            or self.runtime.precision == "bfloat16"
            or isinstance(recipe.tokens, Merged)
        ):
            return self.torch_encoder(recipe).with_prefixes(None)
        shared = recipe.prompts.blocks if isinstance(recipe.prompts, Shared) else 0
        blocks = min(shared, self.depth)
        if blocks not in self._onnx:
            self._onnx[blocks] = OnnxEncoder.open(self.weights, self.runtime, blocks)
        return self._onnx[blocks]

    def torch_encoder(
        self, recipe: Recipe, stored: tuple[Arrays, int] | None = None
    ) -> "TorchEncoder":
        """A new encoder or, given a model's arrays and number of classes, a stored one."""
        with needing("train", _what_needs_torch(recipe, self.runtime)):
            from everlearn.train.encoder import TorchEncoder
        from everlearn.train.engine import Engine, runtime_for_torch
        from everlearn.train.timm_network import TimmNetwork
        from everlearn.train.vit import ViT

        engine = self._on_torch.get("engine")
        first_use = engine is None
        if engine is None:
            self.runtime = runtime_for_torch(self.runtime, trains=recipe.training.backbone)
            sessions = cache(partial(block_sessions, self.weights))
            engine = self._on_torch["engine"] = Engine(self.runtime, sessions)
        normalisation = self.weights.normalisation
        if recipe.training.backbone:  # each of its models has a ViT of its own
            own = ViT.of(self.weights) if stored is None else ViT.unfilled(self.weights.shape)
            vit = engine.fastest(own, trains=True)
        elif (vit := self._on_torch.get("vit")) is None:
            vit = self._on_torch["vit"] = engine.fastest(ViT.of(self.weights), trains=False)
        if self.other is None and recipe.query not in (None, BACKBONE, OWN):
            self.other = TimmNetwork(
                str(recipe.query), "prompts.query", self.width, normalisation, engine.device
            )
        encoder = TorchEncoder.build(
            recipe, vit, normalisation=normalisation, engine=engine, other=self.other, stored=stored
        )
        if first_use:
            self.runtime.memory.count_loading()
        return encoder


def _precision(weights: Weights, runtime: Runtime, card: Card) -> str:
    """The precision that the caller asked for, or else the model's own, with "auto" settled."""
    wanted = runtime.asked_precision or card.precision
    if wanted != AUTO:
        return wanted
    # On a GPU, bfloat16 has not been shown to be faster at these sizes.
    if runtime.on_gpu or card.settings.get("training.backbone"):
        return FULL
    return "int8" if suits_int8(weights) else FULL


def _what_needs_torch(recipe: Recipe, runtime: Runtime) -> str:
    """The subject of the message that asks the user to install torch."""
    if not isinstance(recipe.head, Statistics):
        return f"This method has head={recipe.head.name}, which"
    if not recipe.is_frozen or isinstance(recipe.tokens, Merged):
        return f"A method with prompts={recipe.prompts.name} and tokens={recipe.tokens.name}"
    return "The precision bfloat16" if runtime.precision == "bfloat16" else "Training prompts"
