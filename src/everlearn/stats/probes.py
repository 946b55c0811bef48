"""Trying a head on photos that it has not learned, when the photos themselves are gone.

A *probe* is a random mixture of a class's rows, added to its mean. For photos that are spread as a
Gaussian, it is as good as one of them. Leaving it out of the scatter changes the whitening in one
direction only, so it is scored as if it were held out without fitting anything again (Sherman and
Morrison).
"""

from typing import NamedTuple

import numpy as np

from everlearn.model.arrays import Floats
from everlearn.stats.evidence import ClassEvidence, mixtures_of
from everlearn.stats.head import StatisticsHead, length_of
from everlearn.stats.moments import Integers

MOST_A_CLASS = 32
PROBES_AT_A_TIME = 128


class Probes(NamedTuple):
    labels: Integers
    """[P]"""
    shifts: Floats
    """[P, F], from its class's mean. Its variance is that of one photo."""
    whitened: Floats
    """[P, F], the same shifts."""
    stretch: Floats
    """[P, 1]. Without the probe, whitened products x·y gain this times (x·shift)(y·shift)."""

    @property
    def squares(self) -> Floats:
        """[P, 1], the squared whitened distance from its own class."""
        squares = _dot(self.whitened, self.whitened)
        return squares * (1 + self.stretch * squares)

    def distances(self, head: StatisticsHead) -> Floats:
        """[P], from its own class."""
        scorer = head.scorer
        between = scorer.squares[self.labels, None]
        shift_square = _dot(self.whitened, self.whitened)
        along = _dot(self.whitened, scorer.means.T[self.labels])
        to_centre = between + 2 * along + shift_square + self.stretch * (along + shift_square) ** 2
        tokens = len(scorer.class_tokens)
        means = head.discriminant.means[self.labels, :tokens]
        plain = _cosines(means + self.shifts[:, :tokens], means)
        return np.asarray(scorer.distance(self.squares, to_centre, between, plain)[:, 0])

    def logits(self, head: StatisticsHead, size: float) -> Floats:
        """[P, C], against every class, with each shift multiplied by `size`."""
        scorer = head.scorer
        own = np.arange(len(self.labels)), self.labels
        # A photo has drawn its class's mean towards itself. Held out, it lies further from it.
        counts = np.maximum(head.discriminant.counts[self.labels, None], 2)
        back = 1 / np.sqrt(counts * (counts - 1))
        out = size * back * counts - back

        classes, places = np.unique(self.labels, return_inverse=True)
        between = (scorer.means[:, classes].T @ scorer.means)[places]  # own mean · each mean
        along = self.whitened @ scorer.means  # shift · each mean
        squares = np.tile(scorer.squares, (len(along), 1))
        shift_square = _dot(self.whitened, self.whitened)
        own_along, own_square = along[own][:, None], squares[own][:, None]

        probe_along = own_along + out * shift_square
        probe_square = own_square + out * (own_along + probe_along)
        products = between + out * along
        products[own] -= (back * probe_along)[:, 0]
        along[own] -= (back * shift_square)[:, 0]
        squares[own] -= (back * (2 * own_along - back * shift_square))[:, 0]

        products += self.stretch * probe_along * along
        squares += self.stretch * along**2
        lengths = np.sqrt(np.abs(probe_square + self.stretch * probe_along**2))

        tokens = len(scorer.class_tokens)
        means, shifts = head.discriminant.means[self.labels, :tokens], self.shifts[:, :tokens]
        token = means + out * shifts
        plain = token / length_of(token) @ scorer.class_tokens
        plain[own] = _cosines(token, means - back * shifts)[:, 0]
        scorer = scorer._replace(**head.terms_for(squares, scorer.lift))
        return np.asarray(scorer.logits(products, scorer.cosines(products, lengths), plain))


def shifts_of(own: ClassEvidence) -> tuple[Floats, float]:
    """A class's probes [P, F] without their mean, and the weight of each in the scatter.

    The class must have some `freedom`.
    """
    rows = own.mean_and_photo_rows()[1]
    scale = (len(rows) / own.freedom) ** 0.5
    shifts = mixtures_of(rows, MOST_A_CLASS) * scale
    # An exact part's rows may stand for more photos than there are rows, and are then not samples.
    is_sample = not own.summaries[0].is_exact or scale > 1
    return shifts, 1 / scale**2 if is_sample else 1


def held_out(head: StatisticsHead, by_class: list[tuple[int, Floats, float]]) -> Probes:
    """From each class's number, its shifts, and the weight that these have in the scatter."""
    classes, own_shifts, weights = zip(*by_class, strict=True)
    sizes = list(map(len, own_shifts))
    shifts = np.concatenate(own_shifts)
    whitened = shifts @ head.discriminant.whitening
    weight = np.repeat(np.array(weights, np.float32), sizes)[:, None] * head.discriminant.row_weight
    leverage = weight * _dot(whitened, whitened)
    return Probes(
        np.repeat(classes, sizes), shifts, whitened, weight / np.maximum(1 - leverage, 1e-5)
    )


class HeldOutSquares(NamedTuple):
    """The mean squared whitened distance of a class's probes, with more and more held out."""

    alone: float
    with_crops: float
    """A photo's crops share its noise, and so vouch for it."""
    with_class: float


def held_out_squares(head: StatisticsHead, own: ClassEvidence) -> HeldOutSquares:
    shifts, weight = shifts_of(own)
    row_weight, whitening = head.discriminant.row_weight, head.discriminant.whitening
    whitened, crops = shifts @ whitening, own.crop_rows() @ whitening
    products, along = whitened @ whitened.T, crops @ whitened.T
    # Woodbury's identity, which is Sherman and Morrison's for several rows.
    sizes, directions = np.linalg.eigh(np.nan_to_num(crops @ crops.T))
    along = directions.T @ along
    stretches = row_weight / np.maximum(1 - row_weight * sizes, 1e-5)
    without_crops = products + (along.T * stretches) @ along

    def held(squares: Floats) -> float:
        return float(np.mean(squares / np.maximum(1 - weight * row_weight * squares, 1e-5)))

    together = np.linalg.eigvalsh(np.nan_to_num(without_crops))
    return HeldOutSquares(held(products.diagonal()), held(without_crops.diagonal()), held(together))


def _dot(left: Floats, right: Floats) -> Floats:
    return np.einsum("pf,pf->p", left, right)[:, None]


def _cosines(left: Floats, right: Floats) -> Floats:
    return np.asarray(_dot(left, right) / length_of(left) / length_of(right))
