"""CODA-Prompt's pool (Smith et al., CVPR 2023), growing by a set number of components a task."""

from dataclasses import dataclass
from typing import Annotated, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from msgspec import Meta
from torch import Tensor, nn

from everlearn.backbone.vit import Architecture, Encoding, Prefixes
from everlearn.keyed import Key
from everlearn.prompts.base import Prompts


@dataclass(frozen=True)
class Coda:
    name: ClassVar[str] = "coda"
    components: Annotated[int, Meta(ge=1, le=1000)] = 10
    length: Annotated[int, Meta(ge=2, le=256, multiple_of=2)] = 8
    blocks: Annotated[int, Meta(ge=1)] = 5
    orthogonality: Annotated[float, Meta(ge=0)] = 0.0

    def build(self, shape: Architecture) -> "CodaPool":
        return CodaPool(self, min(self.blocks, shape.depth), shape.width)


class Components(nn.Module):
    """For each prompted block: keys [M, D], attention [M, D] and flattened prompts [M, L·D]."""

    def __init__(self, keys: Tensor, attention: Tensor, prompts: Tensor) -> None:
        super().__init__()
        self.keys = nn.Parameter(keys, requires_grad=False)
        self.attention = nn.Parameter(attention, requires_grad=False)
        self.prompts = nn.Parameter(prompts, requires_grad=False)

    def forward(self, query: Tensor) -> Tensor:
        """[B, D] -> Σ_m cos(q ⊙ a_m, k_m)·P_m for each block, [blocks, B, L·D]."""
        # Both sums of the cosine are products with the query, so q ⊙ a [B, M, D] is never formed.
        dots = query @ (self.attention * F.normalize(self.keys, dim=-1)).mT
        squares = query.square() @ self.attention.square().mT
        return (dots * squares.clamp(min=1e-24).rsqrt()) @ self.prompts


class CodaPool(Prompts):
    """Earlier tasks' components are held apart, so that no gradient is ever worked out for them."""

    queries = True

    def __init__(self, settings: Coda, blocks: int, width: int) -> None:
        super().__init__()
        self.settings = settings
        widths = (width, width, settings.length * width)
        self.earlier = Components(*(torch.empty(blocks, 0, across) for across in widths))
        self.current = Components(*(torch.empty(blocks, 0, across) for across in widths))

    def begin_task(self, key: Key) -> None:
        """Freeze what there is, and add this task's components."""
        known, rng = self._joined(), key.rng("prompts")
        self.earlier = Components(*known)
        self.current = Components(*(new_rows(x, self.settings.components, rng) for x in known))

    def trained(self) -> list[nn.Parameter]:
        return list(self.current.parameters())

    def forward(self, query: Encoding | None) -> Prefixes:
        assert query is not None
        mixed = self.earlier(query.class_token) + self.current(query.class_token)
        prefixes = dict(enumerate(mixed.unflatten(-1, (self.settings.length, -1))))
        return lambda block, tokens: prefixes.get(block)

    def penalty(self) -> Tensor | None:
        """μ·mean((XXᵀ − I)²) for each of the three matrices, averaged over blocks."""
        if not self.settings.orthogonality:
            return None
        grams = torch.stack([rows @ rows.mT for rows in self._joined()])
        errors = grams - torch.eye(grams.shape[-1], device=grams.device)
        return self.settings.orthogonality * errors.square().mean(dim=(1, 2, 3)).sum()

    def _joined(self) -> list[Tensor]:
        pairs = zip(self.earlier.parameters(), self.current.parameters(), strict=True)
        return [torch.cat(pair, dim=1) for pair in pairs]


def new_rows(known: Tensor, count: int, rng: np.random.Generator) -> Tensor:
    """Unit rows [blocks, count, W], each orthogonal to all before it while there is room."""
    blocks, taken, width = known.shape
    rows = torch.from_numpy(rng.standard_normal((blocks, count, width), dtype=np.float32))
    room = min(count, width - taken)
    if room > 0:
        for old, new in zip(known.cpu(), rows, strict=True):
            basis, triangle = torch.linalg.qr(torch.cat([old, new[:room]]).T)
            new[:room] = (basis[:, taken:] * triangle.diagonal()[taken:].sign()).T
    return F.normalize(rows, dim=-1).to(known.device)
