"""Token merging (Bolya et al., ICLR 2023): each block joins its most similar pairs of tokens."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from msgspec import Meta
from torch import Tensor

from everlearn.backbone.vit import Architecture
from everlearn.tokens.sampling import AllPatches

# From Table 3 of the CPS-Prompt supplement: the pairs that a block merges, out of 196 patches.
PAIRS = {0: 0, 0.1: 6, 0.2: 9, 0.3: 12, 0.4: 15, 0.5: 19, 0.6: 26, 0.7: 38}


class Matches(NamedTuple):
    """Places among the even-placed tokens, and for `targets` among the odd-placed ones."""

    kept: Tensor
    sources: Tensor
    targets: Tensor


def best_matches(keys: Tensor, pairs: int) -> Matches:
    """Keys [B, T, E] -> the best pairs of an even and an odd token. Token 0 is in none."""
    units = F.normalize(keys, dim=-1)
    similarities, partners = (units[:, ::2] @ units[:, 1::2].mT).max(dim=-1)
    similarities[:, 0] = -torch.inf
    order = similarities.argsort(dim=-1, descending=True, stable=True)
    pairs = min(pairs, (int(keys.shape[1]) - 1) // 2)
    sources, kept = order[:, :pairs], order[:, pairs:]
    return Matches(kept.sort().values, sources, partners.gather(1, sources))


def summed(rows: Tensor, matches: Matches) -> Tensor:
    """[B, T, E] -> the even rows that are left, then the odd ones with their matches added."""
    even, odd = rows[:, ::2], rows[:, 1::2]
    # Indexing, because `gather` would keep all the rows for the backward pass.
    images = torch.arange(rows.shape[0], device=rows.device)[:, None]
    # A product, as `scatter_add` sums in no fixed order on a GPU.
    takes = torch.arange(odd.shape[1], device=rows.device)[:, None] == matches.targets[:, None]
    odd = odd.baddbmm(takes.to(rows), even[images, matches.sources])
    return torch.cat([even[images, matches.kept], odd], dim=1)


class BlockMerge:
    """A block's `Merge`. It keeps its first matches, so that a recomputed block repeats them."""

    def __init__(self, pairs: int, sizes: Tensor) -> None:
        self.pairs, self.sizes = pairs, sizes
        self.matches: Matches | None = None

    def match(self, keys: Tensor) -> None:
        if self.matches is None:
            self.matches = best_matches(keys.detach().float().mean(dim=1), self.pairs)
            self.merged_sizes = summed(self.sizes[..., None], self.matches)

    def __call__(self, tokens: Tensor) -> Tensor:
        assert self.matches is not None
        return summed(tokens * self.sizes[..., None], self.matches) / self.merged_sizes

    def following(self) -> "BlockMerge":
        return BlockMerge(self.pairs, self.merged_sizes[..., 0])


@dataclass(frozen=True)
class Merged(AllPatches):
    """All patches go in, and every prompted pass merges them, in training and at inference."""

    name: ClassVar[str] = "merged"
    drop: Annotated[float, Meta(ge=0, le=0.7)] = 0.4

    def pairs(self, shape: Architecture) -> int:
        return round(np.interp(self.drop, list(PAIRS), list(PAIRS.values())) * shape.patches / 196)

    def first_merge(self, shape: Architecture, tokens: Tensor) -> BlockMerge:
        return BlockMerge(self.pairs(shape), tokens.new_ones(tokens.shape[:2]))

    def removed_share(self, shape: Architecture) -> float:
        """Of the tokens that enter the blocks, summed over them."""
        tokens, entering = shape.tokens, 0
        for _ in range(shape.depth):
            entering += tokens
            tokens -= min(self.pairs(shape), (tokens - 1) // 2)
        return 1 - entering / (shape.depth * shape.tokens)
