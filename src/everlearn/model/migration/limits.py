"""The limits of "unknown" that format 2 worked out from each class's histogram of distances."""

import math
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

from everlearn.model.arrays import Floats
from everlearn.model.migration.inherited import BINS

LEVELS = np.linspace(np.log(1e-3), np.log(1e3), BINS)
"""The log distance at each bin."""

Doubles = NDArray[np.float64]


def old_distance(to_mean: Any, plain_cosine: Any) -> Any:
    """From the squared whitened distance to a class, and the plain cosine of the class tokens."""
    return (abs(to_mean) + 1e-3) ** 0.6 * (abs(plain_cosine - 1) + 1e-3) ** 0.4


def distance_unit(whitening: Floats, images: float) -> float:
    """Format 2 multiplied distances by this, which guessed how they shrink as a scatter fills."""
    filled = math.sqrt(max(1 - float(np.einsum("ij,ij->i", whitening, whitening).mean()), 0))
    return math.exp(1.7 * filled - 0.4 * filled / (1 + (images / len(whitening)) ** 2))


class OldLimits:
    """From the histograms [C, BINS], which must not be all empty. All is in log distances."""

    def __init__(self, histograms: Floats) -> None:
        self._histograms = histograms
        self._images = images = histograms.sum(axis=1)
        self._weights = np.minimum(images, 20)
        medians = self._medians()
        apart = medians + _quantile(-medians, self._weights.round(), 0.5)
        self._weights *= (apart > -1) * (2 - apart).clip(0, 1)
        self.usual = float(np.average(medians, weights=self._weights))
        own = (medians - self.usual) * images / (images + 2)
        self.typical = self.usual + np.maximum(np.maximum(0.6 * own, -0.3), own - 0.25)

    def limits(self, photos: Floats) -> Doubles:
        images = float(self._weights.sum())
        classes, bins = np.nonzero(self._histograms * self._weights[:, None])
        shares = self._histograms[classes, bins] * self._weights[classes] / self._images[classes]
        measured = _quantile(LEVELS[bins] - self.typical[classes], shares, 0.85)
        deviations = NormalDist().inv_cdf
        spread = np.average([measured / deviations(0.85), 0.25], weights=[images, 10])
        margins = 0.45 / (1 + (photos / 12.5) ** 4) / (1 + (images / 60) ** 2)
        return np.asarray(self.typical + spread * deviations(0.825) + margins)

    def _medians(self) -> Doubles:
        below = self._histograms.cumsum(axis=1)
        half = self._images / 2
        rows, bins = np.arange(len(below)), (below < half[:, None]).sum(axis=1)
        within = (below[rows, bins] - half) / np.maximum(self._histograms[rows, bins], 1e-9)
        return LEVELS[bins] + (LEVELS[1] - LEVELS[0]) * (0.5 - within)


def _quantile(values: Doubles, weights: Floats, share: float) -> float:
    order = values.argsort()
    below = weights[order].cumsum(dtype=np.float64)
    return float(values[order[np.searchsorted(below, share * below[-1])]])
