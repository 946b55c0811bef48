"""How images that were held out scored, and the probabilities that follow from that."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from everlearn.model.arrays import Floats
from everlearn.stats.moments import Integers

UNKNOWN_RATE = 0.05
FACTORS = (2 ** np.linspace(-5, 5, 81)).astype(np.float32)
"""What logits may be multiplied by."""
# The loss is summed over the best classes alone, as the others add next to nothing to it.
MOST_RIVALS = 64


class HeldOutScores(NamedTuple):
    """What a head made of images that it had not learned."""

    labels: Integers
    """[B], the true classes."""
    answers: Integers
    """[B], the best classes."""
    to_answer: Floats
    """[B], the distances to those."""
    losses: Floats
    """[B, len(FACTORS)], the log-loss with the logits multiplied by each factor."""
    known: NDArray[np.bool_]
    """[B], whether the image counts, as the head had others of its class."""

    @classmethod
    def of(
        cls, logits: Floats, distances: Floats, labels: Integers, known: NDArray[np.bool_]
    ) -> "HeldOutScores":
        answers = logits.argmax(axis=1)
        losses = np.zeros((len(labels), len(FACTORS)), np.float32)
        losses[known] = log_losses(logits[known], labels[known])
        return cls(labels, answers, distances[np.arange(len(labels)), answers], losses, known)

    @classmethod
    def joined(cls, parts: Sequence["HeldOutScores"]) -> "HeldOutScores":
        numbers, losses = np.zeros(0, np.int64), np.zeros((0, len(FACTORS)), np.float32)
        none = cls(numbers, numbers, losses[:, 0], losses, np.zeros(0, bool))
        return cls(*map(np.concatenate, zip(none, *parts, strict=True)))

    @property
    def summed_losses(self) -> Floats:
        return self.losses[self.known].sum(axis=0)


def log_losses(logits: Floats, labels: Integers) -> Floats:
    """[B, len(FACTORS)]"""
    below_best = logits - logits.max(axis=1, keepdims=True)
    true = below_best[np.arange(len(labels)), labels]
    rivals = np.sort(below_best, axis=1)[:, None, -MOST_RIVALS:]
    return np.log(np.exp(FACTORS[:, None] * rivals).sum(axis=2)) - FACTORS * true[:, None]


def best_factor(losses: Floats, usual: float = 1) -> int:
    """A place in `FACTORS`. The pull to the usual keeps a few right answers from meaning 100%."""
    return int((losses + np.log(FACTORS / usual) ** 2).argmin())
