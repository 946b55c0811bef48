"""Probabilities and the "unknown" threshold, from how images that were held out scored."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

BINS = 2000
FACTORS = tuple(2 ** (step / 8) for step in range(-40, 41))
UNKNOWN_RATE = 0.05


class Scored(NamedTuple):
    """What a head made of images that it had not learned."""

    labels: Tensor
    """[B], the true classes."""
    answers: Tensor
    """[B], the best classes."""
    similarities: Tensor
    """[B], to the best classes."""
    losses: Tensor
    """[B, len(FACTORS)], the log-loss with the logits multiplied by each factor."""
    known: Tensor
    """[B], whether the head had any image of the true class."""

    @classmethod
    def of(cls, logits: Tensor, similarities: Tensor, labels: Tensor, known: Tensor) -> "Scored":
        answers = logits.argmax(dim=-1)
        losses = [F.cross_entropy(logits * each, labels, reduction="none") for each in FACTORS]
        best = similarities.gather(1, answers[:, None])[:, 0]
        return cls(labels, answers, best, torch.stack(losses, dim=1), known)

    @classmethod
    def joined(cls, parts: "list[Scored]") -> "Scored":
        return cls(*map(torch.cat, zip(*parts, strict=True)))

    def only(self, chosen: Tensor) -> "Scored":
        return Scored(*(field[chosen] for field in self))


class Calibration(nn.Module):
    """Running sums, so that tasks too small to calibrate on their own add up."""

    similarities: Tensor
    """[BINS], a histogram over 0 to 1."""
    losses: Tensor
    unknown_rate: Tensor
    """The share of known classes' images that may be called unknown."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("similarities", torch.zeros(BINS))
        self.register_buffer("losses", torch.zeros(len(FACTORS)))
        self.register_buffer("unknown_rate", torch.tensor(UNKNOWN_RATE))

    def add(self, scored: Scored, *, old_weight: float) -> None:
        scored = scored.only(scored.known)
        if not len(scored.labels):
            return
        bins = (scored.similarities * BINS).long().clamp(0, BINS - 1)
        self.similarities = old_weight * self.similarities + bins.bincount(minlength=BINS)
        self.losses = old_weight * self.losses + scored.losses.sum(dim=0)

    def best_factor(self) -> int:
        """A place in `FACTORS`. The pull towards 1 keeps a few right answers from meaning 100%."""
        return int((self.losses + self.losses.new_tensor(FACTORS).log().square()).argmin())

    def loss_of(self, scored: Scored) -> float:
        """The summed log-loss of these images, once calibrated."""
        return float(scored.losses[scored.known, self.best_factor()].sum())

    def threshold(self) -> float:
        """Less similar images are unknown. Until some were held out, none is."""
        return self.quantile(float(self.unknown_rate)) if self.similarities.any() else -math.inf

    def quantile(self, share: float) -> float:
        """The similarity that this share of known classes' images falls below."""
        below = self.similarities.cumsum(dim=0)
        seen = float(below[-1])
        rank = share * (seen + 1)  # the next image is as likely to take any of n + 1 places
        edge = int((below < min(max(rank, 1), seen)).sum()) / BINS
        return edge * min(rank, 1)  # with too few to reach that far down, back off towards zero
