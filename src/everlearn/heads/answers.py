"""What every head makes of a batch."""

from typing import NamedTuple

import torch
from torch import Tensor


class Answers(NamedTuple):
    """Also the outputs of an exported graph, under these names."""

    label: Tensor
    """[B], the best class."""
    scores: Tensor
    """[B, C]"""
    similarity: Tensor
    """[B], to the best class. A head that cannot tell says 1."""
    unknown: Tensor
    """[B]"""

    @classmethod
    def all_known(cls, logits: Tensor, scores: Tensor) -> "Answers":
        similarity = torch.ones_like(scores[:, 0])
        return cls(logits.argmax(dim=-1), scores, similarity, similarity < 0)
