"""Token merging (Bolya et al., ICLR 2023): each block joins its most similar pairs of tokens."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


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
