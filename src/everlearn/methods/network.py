"""The parts that a method learns, and how an image passes through them and the backbone."""

from collections.abc import Mapping
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from everlearn.backbone.vit import Architecture, ViT
from everlearn.heads.linear import LinearHead
from everlearn.heads.statistics import Statistics, StatisticsHead
from everlearn.keyed import Key
from everlearn.methods.recipe import Recipe
from everlearn.prompts.shared import SharedPrompts
from everlearn.tokens.sampling import AllPatches, Sampler

ALL_PATCHES = AllPatches()


class Network(nn.Module):
    """The backbone is passed in, not held: it is never copied or stored with the parts."""

    def __init__(self, recipe: Recipe, shape: Architecture) -> None:
        super().__init__()
        self.prompts = recipe.prompts.build(shape)
        self.head = recipe.head.build(shape)
        self.fallback: StatisticsHead | None = None
        """The same classes by plain features, kept for as long as prompts are on trial."""
        if recipe.prompts_on_trial:
            assert isinstance(recipe.head, Statistics)
            self.fallback = recipe.head.build(shape)

    def begin_task(self, new_classes: int, key: Key) -> None:
        self.prompts.begin_task(key)
        for head in self._heads():
            head.begin_task(new_classes, key.rng("head"))

    def keep(self, classes: list[int]) -> None:
        """Forget all other classes."""
        for head in self._heads():
            head.keep(classes)

    def fall_back(self) -> None:
        """Drop the prompts for good."""
        assert isinstance(self.prompts, SharedPrompts)
        assert self.fallback is not None
        self.prompts.drop()
        self.head, self.fallback = self.fallback, None

    def trained(self) -> dict[str, list[nn.Parameter]]:
        """The weights that the current task may change, by part."""
        return {"prompts": self.prompts.trained(), "head": self.head.trained()}

    @property
    def nbytes(self) -> int:
        """The parts' weights, statistics aside."""
        return sum(weight.nbytes for weight in self.parameters())

    def train_only(self, parts: tuple[str, ...]) -> list[Tensor]:
        """Freeze all other parts. With the prompts frozen, no backward enters the backbone."""
        self.requires_grad_(False)
        return [weight.requires_grad_() for part in parts for weight in self.trained()[part]]

    def features(
        self, vit: ViT, pixels: Tensor, sampler: Sampler = ALL_PATCHES, noise: Tensor | None = None
    ) -> Tensor:
        """[B, 3, size, size] -> [B, F]. One embedding serves the query and the prompted pass."""
        tokens = vit.embed(pixels)
        with torch.no_grad():
            query = vit(tokens) if self.prompts.queries or sampler.queries else None
        tokens, prefixes = sampler(tokens, query, noise), self.prompts(query)
        del query  # it holds a block's worth of tokens
        return self.head.read(vit(tokens, prefixes))

    def arrays(self) -> dict[str, NDArray[Any]]:
        return {name: tensor.cpu().numpy() for name, tensor in self.state_dict().items()}

    def restore(self, arrays: Mapping[str, NDArray[Any]], classes: int) -> None:
        """Fill a new network, or raise ValueError. Its empty axes are those that grow."""
        if not any(name.startswith("fallback.") for name in arrays):
            self.fallback = None
        empty = self.state_dict(keep_vars=True)
        if odd := empty.keys() ^ arrays.keys():
            raise ValueError(f"tensor {min(odd)} is missing or unexpected")
        grown = {"head": classes, "fallback": classes}
        for name, blank in empty.items():
            tensor, shape = torch.tensor(arrays[name]), tuple(blank.shape)
            if 0 in shape:
                owner, axis = name.rpartition(".")[0], shape.index(0)
                length = grown.setdefault(owner, sum(tensor.shape[axis : axis + 1]))
                shape = tuple(side or length for side in shape)
            if tensor.shape != shape or tensor.dtype != blank.dtype or not tensor.isfinite().all():
                raise ValueError(f"tensor {name} is not finite float32 of shape {shape}")
            blank.data = tensor.to(blank.device)
        for head in self._heads():
            if isinstance(head, StatisticsHead):
                try:
                    head.moments = head.moments
                except RuntimeError as error:
                    raise ValueError("its scatter is not that of any features") from error

    def _heads(self) -> list[LinearHead | StatisticsHead]:
        return [self.head] if self.fallback is None else [self.head, self.fallback]
