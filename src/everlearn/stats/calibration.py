"""Probabilities and the "unknown" threshold, from how images that were held out scored."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from everlearn.stats.moments import Floats, Integers

BINS = 2000
FACTORS = tuple(2 ** (step / 8) for step in range(-40, 41))
UNKNOWN_RATE = 0.05


class HeldOutScores(NamedTuple):
    """What a head made of images that it had not learned."""

    labels: Integers
    """[B], the true classes."""
    answers: Integers
    """[B], the best classes."""
    similarities: Floats
    """[B], to the best classes."""
    losses: Floats
    """[B, len(FACTORS)], the log-loss with the logits multiplied by each factor."""
    known: NDArray[np.bool_]
    """[B], whether the head had any image of the true class."""

    @classmethod
    def of(
        cls, *, logits: Floats, similarities: Floats, labels: Integers, known: NDArray[np.bool_]
    ) -> "HeldOutScores":
        rows, answers = np.arange(len(labels)), logits.argmax(axis=1)
        below_best = (logits - logits[rows, answers, None])[known]
        true = below_best[np.arange(len(below_best)), labels[known]]
        losses = np.zeros((len(labels), len(FACTORS)), np.float32)
        for place, factor in enumerate(FACTORS):
            losses[known, place] = np.log(np.exp(factor * below_best).sum(axis=1)) - factor * true
        return cls(labels, answers, similarities[rows, answers], losses, known)

    @classmethod
    def joined(cls, parts: Sequence["HeldOutScores"]) -> "HeldOutScores":
        numbers, losses = np.zeros(0, np.int64), np.zeros((0, len(FACTORS)), np.float32)
        none = cls(numbers, numbers, losses[:, 0], losses, np.zeros(0, bool))
        return cls(*map(np.concatenate, zip(none, *parts, strict=True)))


class Calibration(NamedTuple):
    """Running sums, so that tasks too small to calibrate on their own add up."""

    similarities: Floats = np.zeros(BINS, np.float32)
    """A histogram over 0 to 1."""
    losses: Floats = np.zeros(len(FACTORS), np.float32)
    unknown_rate: float = UNKNOWN_RATE
    """The share of known classes' images that may be called unknown."""

    def added(self, scores: HeldOutScores, *, old_weight: float) -> "Calibration":
        if not scores.known.any():
            return self
        bins = (scores.similarities[scores.known] * BINS).astype(int).clip(0, BINS - 1)
        counts = np.bincount(bins, minlength=BINS).astype(np.float32)
        losses = old_weight * self.losses + scores.losses[scores.known].sum(axis=0)
        return Calibration(old_weight * self.similarities + counts, losses, self.unknown_rate)

    def best_factor(self) -> int:
        """A place in `FACTORS`. The pull towards 1 keeps a few right answers from meaning 100%."""
        return int((self.losses + np.log(FACTORS) ** 2).argmin())

    def loss_of(self, scores: HeldOutScores) -> float:
        """The summed log-loss of these images, once calibrated."""
        return float(scores.losses[scores.known, self.best_factor()].sum())

    def threshold(self) -> float:
        """Less similar images are unknown. Until some were held out, none is."""
        return self.quantile(self.unknown_rate) if self.similarities.any() else -math.inf

    def quantile(self, share: float) -> float:
        """The similarity that this share of known classes' images falls below."""
        below = self.similarities.cumsum(dtype=np.float64).astype(np.float32)
        seen = float(below[-1])
        rank = share * (seen + 1)  # the next image is as likely to take any of n + 1 places
        edge = int((below < np.float32(min(max(rank, 1), seen))).sum()) / BINS
        return edge * min(rank, 1)  # with too few to reach that far down, back off towards zero
