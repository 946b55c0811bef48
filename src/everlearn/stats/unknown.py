"""How far from a class an image may lie before it is called unknown.

Each class keeps a histogram of how far its own images lay while they were held out. Histograms
add up, so the limits do not depend on how teaching was split among tasks or devices. Only medians
and a moderate quantile are read from them, so that a few odd photos or one odd class do little.
"""

from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from everlearn.model.model import Floats
from everlearn.stats.moments import Integers

UNKNOWN_RATE = 0.05
BINS = 64
LEVELS = np.linspace(np.log(1e-3), np.log(1e3), BINS)
"""The log distance at each bin. All that follows works on log distances."""
STEP = LEVELS[1] - LEVELS[0]

# A class counts in full from this many images on, however many more it has.
FULL_CLASS = 20
# A class this much tighter than the middle one, such as an empty scene, moves no other. A looser
# one fades out from here, since a sudden drop would tighten the rest.
ODD_CLASS = 1.0
# A class's limit follows its own median by this share, and to within these bounds.
OWN_SHARE, MOST_TIGHTER, MOST_SHORT = 0.6, 0.3, 0.25
# The spread of log distances that real classes have, and how many images' worth it counts as.
USUAL_SPREAD, USUAL_IMAGES = 0.25, 10
MEASURED_QUANTILE = 0.85
# Held-out images met a smaller model, and were measured from their own class and not the nearest.
# So this many times more of them pass a limit than new images do.
OVERSTATED = 3.5
# Few photos show little of a class. Their margin is halved at so many images of the class, and at
# so many of all classes.
MARGIN, FEW_IN_CLASS, FEW_IN_ALL = 0.45, 12.5, 60
# Of n photos taken apart, each lies about 1.05·n^0.15 times nearer to its nearest than to the rest.
USUAL_CLUMPING, CLUMPING_POWER = 1.05, 0.15
FEWEST_TO_CLUMP, MOST_WIDENING = 5, 2


def widening(features: Floats) -> float:
    """How much further off than a class's photos [B, F] suggest the next sitting's will lie.

    Photos from a few sittings come in clumps, so each held-out one still has near relatives.
    """
    if (count := len(features)) < FEWEST_TO_CLUMP:
        return 1
    products = (centred := features - features.mean(axis=0)) @ centred.T
    apart = products.diagonal() + products.diagonal()[:, None] - 2 * products
    others = apart[~np.eye(count, dtype=bool)].reshape(count, -1)
    clumping = np.median(others) / max(np.median(others.min(axis=1)), 1e-12)
    return float(np.clip(clumping / USUAL_CLUMPING / count**CLUMPING_POWER, 1, MOST_WIDENING))


def histograms(distances: Floats, labels: Integers, classes: int) -> Floats:
    """[C, BINS]. A distance is shared between two bins, so that rounding moves nothing."""
    places = ((np.log(distances) - LEVELS[0]) / STEP).clip(0, BINS - 1.001)
    counts, lower = np.zeros((classes, BINS), np.float32), np.nan_to_num(places).astype(int)
    np.add.at(counts, (labels, lower), lower + 1 - places)
    np.add.at(counts, (labels, lower + 1), places - lower)
    return counts


class Spreads:
    """What the histograms [C, BINS] say of how widely the classes' images lie."""

    def __init__(self, counts: Floats) -> None:
        self._counts, self._images = counts, counts.sum(axis=1)
        self._weights, self.usual = np.minimum(self._images, FULL_CLASS), 0.0
        """The median of a usual class."""
        self.offsets = np.zeros(len(counts))
        """How much further each class's limit lies than a usual one's."""
        if counts.any():
            medians = self._medians()
            # Of two classes that share the middle, the looser: too wide a limit does less harm.
            middle = -_quantile(-medians, self._weights.round(), 0.5)
            apart = (medians - middle) / ODD_CLASS
            self._weights *= (apart > -1) * (2 - apart).clip(0, 1)
            self.usual = float(np.average(medians, weights=self._weights))
            own = (medians - self.usual) * self._images / (self._images + 2)
            self.offsets = np.maximum(np.maximum(OWN_SHARE * own, -MOST_TIGHTER), own - MOST_SHORT)

    def limits(self, rate: float, taught: Floats) -> NDArray[np.float64] | None:
        """[C], the distances that this share of new images passes, given each class's count."""
        if not (images := float(self._weights.sum())):
            return None
        classes, bins = np.nonzero(self._counts * self._weights[:, None])
        measured = _quantile(
            LEVELS[bins] - self.usual - self.offsets[classes],
            self._counts[classes, bins] * self._weights[classes] / self._images[classes],
            MEASURED_QUANTILE,
        )
        deviations = NormalDist().inv_cdf
        spread = np.average(
            [measured / deviations(MEASURED_QUANTILE), USUAL_SPREAD], weights=[images, USUAL_IMAGES]
        )
        margins = MARGIN / (1 + (taught / FEW_IN_CLASS) ** 4) / (1 + (images / FEW_IN_ALL) ** 2)
        usual = self.usual + spread * deviations(max(1 - OVERSTATED * rate, 0.5))
        return np.exp(usual + self.offsets + margins)

    def _medians(self) -> NDArray[np.float64]:
        below, half = self._counts.cumsum(axis=1), self._images / 2
        rows, bins = np.arange(len(below)), (below < half[:, None]).sum(axis=1)
        within = (below[rows, bins] - half) / np.maximum(self._counts[rows, bins], 1e-9)
        return LEVELS[bins] + STEP * (0.5 - within)


def _quantile(values: NDArray[np.float64], weights: Floats, share: float) -> float:
    order = values.argsort()
    below = weights[order].cumsum(dtype=np.float64)
    return float(values[order[np.searchsorted(below, share * below[-1])]])
