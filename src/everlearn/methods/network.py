"""The parts that a method learns, and how an image passes through them and the backbone."""

from collections.abc import Mapping
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from everlearn.backbone.vit import Architecture, ViT
from everlearn.keyed import Key
from everlearn.methods.recipe import Recipe
from everlearn.tokens.sampling import AllPatches, Sampler

ALL_PATCHES = AllPatches()


class Network(nn.Module):
    """The backbone is passed in, not held: it is never copied or stored with the parts."""

    def __init__(self, recipe: Recipe, shape: Architecture) -> None:
        super().__init__()
        self.prompts = recipe.prompts.build(shape)
        self.head = recipe.head.build(shape)

    def begin_task(self, new_classes: int, key: Key) -> None:
        self.prompts.begin_task(key.rng("prompts"))
        self.head.begin_task(new_classes, key.rng("head"))

    def trained(self) -> dict[str, list[nn.Parameter]]:
        """The weights that the current task may change, by part."""
        return {"prompts": self.prompts.trained(), "head": self.head.trained()}

    @property
    def nbytes(self) -> int:
        return sum(weight.nbytes for weight in self.parameters())

    def train_only(self, parts: tuple[str, ...]) -> list[Tensor]:
        """Freeze all other parts. With the prompts frozen, no backward enters the backbone."""
        self.requires_grad_(False)
        return [weight.requires_grad_() for part in parts for weight in self.trained()[part]]

    def features(
        self, vit: ViT, pixels: Tensor, sampler: Sampler = ALL_PATCHES, noise: Tensor | None = None
    ) -> Tensor:
        """[B, 3, size, size] -> [B, D]. One embedding serves the query and the prompted pass."""
        tokens = vit.embed(pixels)
        with torch.no_grad():
            query = vit(tokens)
        tokens, prefixes = sampler(tokens, query, noise), self.prompts(query.class_token)
        del query  # it holds a block's worth of tokens
        return vit(tokens, prefixes).class_token

    def forward(self, vit: ViT, pixels: Tensor) -> Tensor:
        """[B, 3, size, size] -> logits of every known class [B, C]."""
        return self.head(self.features(vit, pixels))

    def arrays(self) -> dict[str, NDArray[Any]]:
        return {name: tensor.cpu().numpy() for name, tensor in self.state_dict().items()}

    def restore(self, arrays: Mapping[str, NDArray[Any]], classes: int) -> None:
        """Fill a new network, or raise ValueError. Its empty axes are those that grow."""
        empty = dict(self.named_parameters())
        if odd := empty.keys() ^ arrays.keys():
            raise ValueError(f"tensor {min(odd)} is missing or unexpected")
        grown = {"head": classes}
        for name, blank in empty.items():
            owner, tensor = name.rpartition(".")[0], torch.tensor(arrays[name])
            axis = blank.shape.index(0)
            length = grown.setdefault(owner, sum(tensor.shape[axis : axis + 1]))
            shape = tuple(side or length for side in blank.shape)
            if tensor.shape != shape or tensor.dtype != blank.dtype or not tensor.isfinite().all():
                raise ValueError(f"tensor {name} is not finite float32 of shape {shape}")
            blank.data = tensor.to(blank.device)
