"""CODA-Prompt's pool (Smith et al., CVPR 2023), growing by a set number of components a task.

Without attention vectors, and asked by each block's own class token, it is OS-Prompt's.
"""

from dataclasses import dataclass
from typing import Annotated, ClassVar

import torch
import torch.nn.functional as F
from msgspec import Meta
from torch import Tensor, nn

from everlearn.backbone.vit import Architecture, Prefixes
from everlearn.prompts.base import PoolKind, Prompts, Queries, frozen, new_rows
from everlearn.task import Task


@dataclass(frozen=True)
class Coda(PoolKind):
    name: ClassVar[str] = "coda"
    components: Annotated[int, Meta(ge=1, le=1000)] = 10
    length: Annotated[int, Meta(ge=2, le=256, multiple_of=2)] = 8
    blocks: Annotated[int, Meta(ge=1)] = 5
    attention: bool = True
    orthogonality: Annotated[float, Meta(ge=0)] = 0.0

    def build(self, shape: Architecture) -> "CodaPool":
        return CodaPool(self, min(self.blocks, shape.depth), shape.width)


class Components(nn.Module):
    """For each prompted block: keys [M, D], attention [M, D] and flattened prompts [M, L·D]."""

    keys: nn.Parameter
    attention: nn.Parameter
    prompts: nn.Parameter

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        super().__init__()
        for name, tensor in tensors.items():
            self.register_parameter(name, frozen(tensor))


class CodaPool(Prompts):
    """Earlier tasks' components are held apart, so that no gradient is ever worked out for them."""

    def __init__(self, settings: Coda, blocks: int, width: int) -> None:
        super().__init__()
        self.settings = settings
        widths = {"keys": width, "attention": width, "prompts": settings.length * width}
        if not settings.attention:
            del widths["attention"]
        empty = {name: torch.empty(blocks, 0, across) for name, across in widths.items()}
        self.names, self.earlier, self.current = list(widths), Components(empty), Components(empty)

    def begin_task(self, task: Task) -> None:
        """Freeze what there is, and add this task's components."""
        known = {name: self.joined(name) for name in self.names}
        count, rng = self.settings.components, task.key.rng("prompts")
        self.earlier = Components(known)
        self.current = Components({name: new_rows(known[name], count, rng) for name in known})

    def trained(self) -> list[nn.Parameter]:
        return list(self.current.parameters())

    def forward(self, queries: Queries) -> Prefixes:
        """A block's prefix is Σ_m cos(q ⊙ a_m, k_m)·P_m."""
        keys = F.normalize(self.joined("keys"), dim=-1)
        attention = self.joined("attention") if self.settings.attention else torch.ones_like(keys)
        # Both sums of the cosine are products with the query, so q ⊙ a [B, M, D] is never formed.
        tensors = ((attention * keys).mT, attention.square().mT)
        pools = list(zip(*tensors, self.earlier.prompts, self.current.prompts, strict=True))

        def prefix(block: int, tokens: Tensor) -> Tensor | None:
            if block >= len(pools):
                return None
            query, (dots, squares, earlier, current) = queries.of(block, tokens), pools[block]
            cosines = (query @ dots) * (query.square() @ squares).clamp(min=1e-24).rsqrt()
            of_earlier, of_current = cosines.split([len(earlier), len(current)], dim=1)
            mixed = (of_earlier @ earlier).addmm(of_current, current)
            return mixed.unflatten(-1, (self.settings.length, -1))

        return prefix

    def penalty(self) -> Tensor | None:
        """μ·mean((XXᵀ − I)²) for each of the three matrices, averaged over blocks."""
        if not self.settings.orthogonality:
            return None
        grams = torch.stack([rows @ rows.mT for rows in map(self.joined, self.names)])
        errors = grams - torch.eye(grams.shape[-1], dtype=grams.dtype, device=grams.device)
        return self.settings.orthogonality * errors.square().mean(dim=(1, 2, 3)).sum()

    def joined(self, name: str) -> Tensor:
        """That tensor of all components so far."""
        return torch.cat([getattr(self.earlier, name), getattr(self.current, name)], dim=1)
