"""Probabilities and the limits of "unknown", from how images that were held out scored."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from everlearn.model.model import Floats
from everlearn.stats.moments import Integers
from everlearn.stats.unknown import BINS, UNKNOWN_RATE, Spreads, histograms

FACTORS = tuple(2 ** (step / 8) for step in range(-40, 41))
NO_COSINE = -1
FEWEST_TO_TAKE_OVER = 20


class HeldOutScores(NamedTuple):
    """What a head made of images that it had not learned."""

    labels: Integers
    """[B], the true classes."""
    answers: Integers
    """[B], the best classes."""
    to_label: Floats
    to_answer: Floats
    """[B], the distances to those."""
    losses: Floats
    """[B, len(FACTORS)], the log-loss with the logits multiplied by each factor."""
    known: NDArray[np.bool_]
    """[B], whether the image counts: the head had others of its class, and not this one."""

    @classmethod
    def of(
        cls, *, logits: Floats, distances: Floats, labels: Integers, known: NDArray[np.bool_]
    ) -> "HeldOutScores":
        rows, answers = np.arange(len(labels)), logits.argmax(axis=1)
        below_best = (logits - logits[rows, answers, None])[known]
        true = below_best[np.arange(len(below_best)), labels[known]]
        losses = np.zeros((len(labels), len(FACTORS)), np.float32)
        for place, factor in enumerate(FACTORS):
            losses[known, place] = np.log(np.exp(factor * below_best).sum(axis=1)) - factor * true
        return cls(
            labels=labels,
            answers=answers,
            to_label=distances[rows, labels],
            to_answer=distances[rows, answers],
            losses=losses,
            known=known,
        )

    @classmethod
    def joined(cls, parts: Sequence["HeldOutScores"]) -> "HeldOutScores":
        numbers, losses = np.zeros(0, np.int64), np.zeros((0, len(FACTORS)), np.float32)
        none = cls(numbers, numbers, losses[:, 0], losses[:, 0], losses, np.zeros(0, bool))
        return cls(*map(np.concatenate, zip(none, *parts, strict=True)))


class Calibration(NamedTuple):
    """Running sums, so that tasks too small to calibrate on their own add up."""

    distances: Floats = np.zeros((0, BINS), np.float32)
    """[C, BINS], each class's histogram."""
    losses: Floats = np.zeros(len(FACTORS), np.float32)
    unknown_rate: float = UNKNOWN_RATE
    """The share of known classes' images that may be called unknown."""
    field_limit: float = 0
    """A usual class's limit as field images have set it, or 0. Tasks change neither it nor, once
    it is set, the losses."""
    least_cosine: float = NO_COSINE
    """A model of format 1 has no histograms. Until it has, less similar images are unknown."""

    def grown(self, new_classes: int) -> "Calibration":
        return self._replace(distances=np.pad(self.distances, [(0, new_classes), (0, 0)]))

    def without_classes(self) -> "Calibration":
        return self._replace(distances=self.distances[:0].copy())

    def added(self, scores: HeldOutScores, *, old_weight: float) -> "Calibration":
        if not (known := scores.known).any():
            return self
        more = histograms(scores.to_label[known], scores.labels[known], len(self.distances))
        distances, losses = self.distances + more, scores.losses[known].sum(axis=0)
        return self._replace(
            distances=distances,
            losses=self.losses if self.field_limit else old_weight * self.losses + losses,
            least_cosine=self.least_cosine if distances.sum() < FEWEST_TO_TAKE_OVER else NO_COSINE,
        )

    def to_field(self, scores: HeldOutScores, rate: float) -> "Calibration":
        """Set from images like those that the model will meet."""
        known = scores.known
        offsets = Spreads(self.distances).offsets[scores.answers[known]]
        # The next image is as likely to take any of n + 1 places among these.
        limit = np.quantile(scores.to_answer[known] / np.exp(offsets), 1 - rate, method="weibull")
        return Calibration(
            distances=self.distances,
            losses=scores.losses[known].sum(axis=0),
            unknown_rate=rate,
            field_limit=float(limit) * (1 + 1e-4),  # so that equal images are not split by rounding
        )

    def limits(self, taught: Floats) -> Floats | None:
        """[C], the distances past which an image is unknown. None until some were held out."""
        spreads = Spreads(self.distances)
        if self.field_limit:
            return (self.field_limit * np.exp(spreads.offsets)).astype(np.float32)
        limits = spreads.limits(self.unknown_rate, taught)
        return None if limits is None else limits.astype(np.float32)

    def best_factor(self) -> int:
        """A place in `FACTORS`. The pull towards 1 keeps a few right answers from meaning 100%."""
        return int((self.losses + np.log(FACTORS) ** 2).argmin())

    def loss_of(self, scores: HeldOutScores) -> float:
        """The summed log-loss of these images, once calibrated."""
        return float(scores.losses[scores.known, self.best_factor()].sum())


def pooled(
    parts: Sequence[Calibration], *, images: Sequence[float], distances: Floats
) -> Calibration:
    """For a merged head, whose histograms are summed. The first set by field images decides."""
    for each in parts:
        if each.field_limit:
            return each._replace(distances=distances)
    weights = np.array(images) + 1e-9
    cosines = np.array([each.least_cosine for each in parts])
    old = (cosines != NO_COSINE) & (distances.sum() < FEWEST_TO_TAKE_OVER)
    # A mean, since each model's losses already lean on its latest images and cannot be parted.
    losses = np.average([each.losses for each in parts], axis=0, weights=weights)
    return Calibration(
        distances=distances,
        losses=losses.astype(np.float32),
        unknown_rate=parts[int(weights.argmax())].unknown_rate,
        least_cosine=float(np.average(cosines, weights=weights * old)) if old.any() else NO_COSINE,
    )
