"""The parts that a method trains, and how an image passes through them and the backbone."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from everlearn.encoders.architecture import Architecture
from everlearn.model.model import Arrays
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
    """None unless the prompts take one for all blocks."""
    plain_pass: Callable[[], Encoding]

    @property
    def query(self) -> Tensor:
        """For a loss. A method that has no query pass runs one here, once."""
        return self.plain_pass().class_token if self.fixed_query is None else self.fixed_query


class PromptedPass(NamedTuple):
    features: Tensor
    """[B, F]"""
    queries: Queries


class Network(nn.Module):
    """A frozen backbone is passed in, not held: it is never copied or stored with the parts."""

    def __init__(self, recipe: Recipe, vit: ViT, other: TimmNetwork | None = None) -> None:
        super().__init__()
        self.recipe, self.other = recipe, other
        self.backbone = vit if recipe.training.backbone else None
        self.prompts = _build_prompts(recipe.prompts, vit.shape)
        self.head: TorchHead = build_head(recipe.head, vit.shape.width)
        stores = recipe.replay.images if isinstance(recipe.replay, Reservoir) else 0
        self.replay = StoredImages(stores, vit.shape.size) if stores else None
        self.float()  # whatever the host program's default type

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
        """The weights of prompts and head, statistics aside."""
        return sum(each.nbytes for part in (self.prompts, self.head) for each in part.parameters())

    def encode(self, vit: ViT, pixels: Tensor, *, prompted: bool = True) -> Encoding:
        """[B, 3, size, size], as at inference."""
        if not prompted:
            return self._encode(vit, vit.embed(pixels), Prompts(), Queries(None))
        given = self.input(vit, pixels)
        return self._encode(vit, given.tokens, self.prompts, Queries(given.fixed_query))

    def input(
        self, vit: ViT, pixels: Tensor, sampler: Sampler = ALL_PATCHES, noise: Tensor | None = None
    ) -> EmbeddedImages:
        """One embedding serves the query and the prompted pass."""
        query = None if self.other is None else self.other(pixels)
        asks_vit = query is None and self.recipe.query not in (None, OWN)
        tokens = vit.embed(pixels)
        plain_pass = cache(torch.no_grad()(lambda: self._as_read(vit(tokens))))
        query = plain_pass().class_token if asks_vit else query
        with torch.no_grad():
            kept = sampler.kept(plain_pass() if sampler.needs_query else None, noise)
        plain_pass.cache_clear()  # its patches would be held through the whole step
        sampled = tokens if kept is None else keep_patches(tokens, vit.shape.special, kept)
        return EmbeddedImages(sampled, query, plain_pass)

    def queries_of(self, vit: ViT, pixels: Tensor) -> Queries:
        """What these images choose their prompts by, at inference."""
        given = self.input(vit, pixels)
        self._encode(vit, given.tokens, self.prompts, queries := Queries(given.fixed_query))
        return queries

    def prompted(
        self, vit: ViT, given: EmbeddedImages, tasks: Tensor | None = None
    ) -> PromptedPass:
        """`tasks` is given in training alone. Without it, each image chooses by its query."""
        queries = Queries(given.fixed_query, tasks)
        encoding = self._encode(vit, given.tokens, self.prompts, queries)
        return PromptedPass(self.head.read(encoding), queries)

    def arrays(self) -> Arrays:
        """Under their attribute paths, which are thus part of the model file's format."""
        return {name: each.cpu().contiguous().numpy() for name, each in self.state_dict().items()}

    def require_shapes(self, arrays: Arrays, classes: int) -> None:
        """Raise ValueError unless they could fill this new network, whose empty axes may grow."""
        grown = {"head": classes}
        for name, blank in self.state_dict().items():
            if name not in arrays:
                raise ValueError(f"tensor {name} is missing")
            tensor, shape = torch.from_numpy(arrays[name]), tuple(blank.shape)
            if 0 in shape:
                owner, axis = name.rpartition(".")[0], shape.index(0)
                length = grown.setdefault(owner, sum(tensor.shape[axis : axis + 1]))
                shape = tuple(side or length for side in shape)
            if (tensor.shape, tensor.dtype) != (shape, blank.dtype):
                raise ValueError(f"tensor {name} is not {blank.dtype} of shape {shape}")

    def restore(self, arrays: Arrays, classes: int) -> None:
        """Fill a new network with arrays of the right shapes, or raise ValueError."""
        for name, blank in self.state_dict(keep_vars=True).items():
            blank.data = torch.from_numpy(arrays[name]).to(blank.device)
        for part in self._by_class():
            part.restored(classes)

    def _encode(self, vit: ViT, tokens: Tensor, prompts: Prompts, queries: Queries) -> Encoding:
        merge = None
        if isinstance(kind := self.recipe.tokens, Merged):
            merge = TokenMerger(
                kind.pairs(vit.shape.patches), sizes=tokens.new_ones(tokens.shape[:2])
            )
        return self._as_read(vit(tokens, prompts(queries), prompts.joining(queries), merge))

    def _as_read(self, encoding: Encoding) -> Encoding:
        return (
            replace(encoding, class_token=encoding.unnormed) if self.prompts.unnormed else encoding
        )

    def _by_class(self) -> list[Prompts | TorchHead | StoredImages]:
        return [self.prompts, self.head, *([] if self.replay is None else [self.replay])]


def keep_patches(tokens: Tensor, special: int, kept: Tensor) -> Tensor:
    """Tokens [B, S + N, D] and patch numbers [B, K] -> tokens [B, S + K, D]."""
    index = (kept + special)[..., None].expand(-1, -1, tokens.shape[-1])
    return torch.cat([tokens[:, :special], tokens.gather(1, index)], dim=1)


def _build_prompts(kind: Any, shape: Architecture) -> Prompts:
    ours: dict[type, Any] = {NoPrompts: lambda *_: Prompts(), Shared: SharedPrompts, **POOLS}
    return ours[type(kind)](kind, shape) if type(kind) in ours else kind.build(shape)
