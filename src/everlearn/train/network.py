"""The parts that a method trains, and how an image passes through them and the backbone."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from everlearn.encoders.architecture import Architecture
from everlearn.model.arrays import Arrays
from everlearn.recipes.parts import OWN, AllPatches, Merged, NoPrompts, Reservoir, Sampler, Shared
from everlearn.recipes.recipe import Recipe
from everlearn.recipes.task import Task
from everlearn.train.heads import TorchHead, build_head
from everlearn.train.pools import POOLS
from everlearn.train.prompts import Prompts, Queries, SharedPrompts, frozen
from everlearn.train.replay import StoredImages
from everlearn.train.timm_network import TimmNetwork
from everlearn.train.vit import Encoding, TokenMerger, ViT

ALL_PATCHES = AllPatches()


@dataclass
class EmbeddedImages:
    """Images made ready for any number of prompted passes."""

    tokens: Tensor
    fixed_query: Tensor | None
    """[B, D], if the prompts take one query for all blocks."""
    plain_pass: Callable[[], Encoding]
    """Gives the pass without prompts, which runs only when first asked for."""

    @property
    def query(self) -> Tensor:
        """The query [B, D], for a loss. A method that has no query pass runs one here, once."""
        return self.plain_pass().class_token if self.fixed_query is None else self.fixed_query


class PromptedPass(NamedTuple):
    """What a pass with prompts gave, and what it chose them by."""

    features: Tensor
    """[B, F]"""
    queries: Queries


class Network(nn.Module):
    """The parts that a method trains or stores: prompts, a head, and perhaps images or a ViT.

    A frozen ViT is passed in and not held, so that it is never copied or stored with the parts.
    """

    def __init__(self, recipe: Recipe, vit: ViT, other: TimmNetwork | None = None) -> None:
        super().__init__()
        self.recipe = recipe
        self.other = other
        self.backbone = vit if recipe.training.backbone else None
        self.prompts = _build_prompts(recipe.prompts, vit.shape)
        self.head: TorchHead = build_head(recipe.head, vit.shape.width)
        stores = recipe.replay.images if isinstance(recipe.replay, Reservoir) else 0
        self.replay = StoredImages(stores, vit.shape.size) if stores else None
        self.float()  # the host program may have set another default type

    def copy(self) -> "Network":
        """The copy shares every tensor, so a part must replace its tensors and not change them."""
        shared: dict[int, Any] = {id(buffer): buffer for buffer in self.buffers()}
        shared |= {id(weight): frozen(weight.data) for weight in self.parameters()}
        return copy.deepcopy(self, shared)

    def begin_task(self, task: Task) -> None:
        self.prompts.begin_task(task)
        self.head.begin_task(task)

    def keep(self, classes: list[int]) -> None:
        """Forget all other classes."""
        for part in self._by_class():
            part.keep(classes)

    def trained(self) -> dict[str, list[nn.Parameter]]:
        """The weights that the current task may change, by part."""
        return {
            "prompts": self.prompts.trained(),
            "head": self.head.trained(),
            "backbone": [] if self.backbone is None else list(self.backbone.parameters()),
        }

    def train_only(self, parts: tuple[str, ...]) -> list[Tensor]:
        """Freeze all other parts. With only the head left, no backward enters the backbone."""
        self.requires_grad_(False)
        return [weight.requires_grad_() for part in parts for weight in self.trained()[part]]

    @property
    def nbytes(self) -> int:
        """The bytes of the prompts' and the head's weights, statistics aside."""
        return sum(each.nbytes for part in (self.prompts, self.head) for each in part.parameters())

    def encode(self, vit: ViT, pixels: Tensor, *, prompted: bool = True) -> Encoding:
        """Pass pixels [B, 3, size, size] through the ViT as at inference."""
        if not prompted:
            return self._encode(vit, vit.embed(pixels), Prompts(), Queries(None))
        given = self.input(vit, pixels)
        return self._encode(vit, given.tokens, self.prompts, Queries(given.fixed_query))

    def input(
        self, vit: ViT, pixels: Tensor, sampler: Sampler = ALL_PATCHES, noise: Tensor | None = None
    ) -> EmbeddedImages:
        """Embed the images once for all passes, find their query, and keep the sampled patches."""
        query = None if self.other is None else self.other(pixels)
        asks_vit = query is None and self.recipe.query not in (None, OWN)
        tokens = vit.embed(pixels)

        @cache
        @torch.no_grad()
        def plain_pass() -> Encoding:
            return self._as_read(vit(tokens))

        if asks_vit:
            query = plain_pass().class_token
        with torch.no_grad():
            kept = sampler.kept(plain_pass() if sampler.needs_query else None, noise)
        plain_pass.cache_clear()  # its patches would be held through the whole step
        sampled = tokens if kept is None else keep_patches(tokens, vit.shape.special, kept)
        return EmbeddedImages(sampled, query, plain_pass)

    def queries_of(self, vit: ViT, pixels: Tensor) -> Queries:
        """What these images choose their prompts by, at inference."""
        given = self.input(vit, pixels)
        queries = Queries(given.fixed_query)
        self._encode(vit, given.tokens, self.prompts, queries)  # which records each block's query
        return queries

    def prompted(
        self, vit: ViT, given: EmbeddedImages, tasks: Tensor | None = None
    ) -> PromptedPass:
        """A pass with prompts: those of `tasks` in training, or else those that queries pick."""
        queries = Queries(given.fixed_query, tasks)
        encoding = self._encode(vit, given.tokens, self.prompts, queries)
        return PromptedPass(self.head.read(encoding), queries)

    def arrays(self) -> Arrays:
        """Every tensor under its attribute path. Those paths are part of the file's format."""
        return {name: each.cpu().contiguous().numpy() for name, each in self.state_dict().items()}

    def require_shapes(self, arrays: Arrays, classes: int) -> None:
        """Raise ValueError unless the arrays could fill this new network.

        An axis that starts empty grows with the tasks, alike in all the tensors of one module.
        """
        grown_lengths = {"head": classes}
        for name, blank in self.state_dict().items():
            if name not in arrays:
                raise ValueError(f"tensor {name} is missing")
            tensor = torch.from_numpy(arrays[name])
            shape = tuple(blank.shape)
            if 0 in shape:
                module = name.rpartition(".")[0]
                axis = shape.index(0)
                stored_length = tensor.shape[axis] if axis < tensor.ndim else 0
                length = grown_lengths.setdefault(module, stored_length)
                shape = tuple(side or length for side in shape)
            if tensor.shape != shape or tensor.dtype != blank.dtype:
                raise ValueError(f"tensor {name} is not {blank.dtype} of shape {shape}")

    def restore(self, arrays: Arrays, classes: int) -> None:
        """Fill a new network with arrays of the right shapes, or raise ValueError."""
        for name, blank in self.state_dict(keep_vars=True).items():
            blank.data = torch.from_numpy(arrays[name]).to(blank.device)
        for part in self._by_class():
            part.restored(classes)

    def _encode(self, vit: ViT, tokens: Tensor, prompts: Prompts, queries: Queries) -> Encoding:
        merger = None
        if isinstance(self.recipe.tokens, Merged):
            pairs = self.recipe.tokens.pairs(vit.shape.patches)
            merger = TokenMerger(pairs, sizes=tokens.new_ones(tokens.shape[:2]))
        return self._as_read(vit(tokens, prompts(queries), prompts.joining(queries), merger))

    def _as_read(self, encoding: Encoding) -> Encoding:
        """The encoding, with the class token that these prompts' method reads."""
        if self.prompts.unnormed:
            return replace(encoding, class_token=encoding.unnormed)
        return encoding

    def _by_class(self) -> list[Prompts | TorchHead | StoredImages]:
        """The parts that may hold something for each class."""
        if self.replay is None:
            return [self.prompts, self.head]
        return [self.prompts, self.head, self.replay]


def keep_patches(tokens: Tensor, special: int, kept: Tensor) -> Tensor:
    """Tokens [B, S + N, D] and patch numbers [B, K] -> tokens [B, S + K, D]."""
    index = (kept + special)[..., None].expand(-1, -1, tokens.shape[-1])
    return torch.cat([tokens[:, :special], tokens.gather(1, index)], dim=1)


def _build_prompts(kind: Any, shape: Architecture) -> Prompts:
    if type(kind) is NoPrompts:
        return Prompts()
    if type(kind) is Shared:
        return SharedPrompts(kind, shape)
    if type(kind) in POOLS:
        return POOLS[type(kind)](kind, shape)
    return kind.build(shape)  # it was added from outside
