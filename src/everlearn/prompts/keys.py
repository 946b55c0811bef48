"""Choosing prompts by their keys, as L2P and DualPrompt do."""

from collections.abc import Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

OverBlocks = Literal["mean", "sum"]


def cosines(query: Tensor, keys: Tensor) -> Tensor:
    """[B, D] and [M, D] -> [B, M]. Only the keys can learn from it."""
    return F.normalize(query.detach(), dim=-1) @ F.normalize(keys, dim=-1).T


def pull(chosen: Sequence[Tensor], batch: int, over_blocks: OverBlocks) -> Tensor:
    """Each block's cosines to the keys that each image chose [B, K] -> the key loss.

    It is a sum over the batch, so a micro-batch's mean is scaled up to that.
    """
    losses = batch * (1 - torch.stack(list(chosen))).sum(dim=-1).mean(dim=-1)
    return losses.mean() if over_blocks == "mean" else losses.sum()
