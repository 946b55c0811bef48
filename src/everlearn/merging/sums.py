"""Weighted sums of class statistics, one model at a time. Weights may be negative."""

import numpy as np
from numpy.typing import NDArray

from everlearn.merging.ledger import NONE, Share
from everlearn.model.model import HASHES, Arrays, Floats
from everlearn.stats.moments import Integers, Moments
from everlearn.stats.unknown import BINS

ROWS_AT_A_TIME = 128
# What rounding leaves in a bin whose images were taken out again.
LEAST_IN_A_BIN = 1e-4
# A variance less far below zero than this share of the mean one is rounding.
ROUNDING = 1e-3


class HeadSums:
    """Means are summed as shifts from the first one seen, so a class that no model has changed
    costs no time and no precision."""

    def __init__(self, name: str, *, classes: int, features: int) -> None:
        self._name, self._images = name, 0.0
        self._counts, self._seen = np.zeros(classes), np.zeros(classes, bool)
        self._firsts = np.zeros((classes, features), np.float32)
        self._shifts = np.zeros((classes, features), np.float32)
        self._scatter, self._distances = np.zeros((features, features)), np.zeros((classes, BINS))

    def add(self, arrays: Arrays, share: Share) -> None:
        counts, means, scatter, images, distances = (
            arrays[f"{self._name}.{field}"] for field in (*Moments._fields, "distances")
        )
        self._images += share.weight * float(images)
        for some in _blocks(len(scatter)):
            self._scatter[some] += share.weight * scatter[some].astype(float)
        rows = np.flatnonzero((share.classes != NONE) & (share.weights != 0))
        classes, weights = share.classes[rows], share.weights[rows]
        np.add.at(self._counts, classes, weights * counts[rows])
        np.add.at(self._distances, classes, weights[:, None] * distances[rows])
        for row, own in zip(rows, classes, strict=True):
            if not self._seen[own]:
                self._seen[own], self._firsts[own] = True, means[row]
        for some in _blocks(len(rows), 4 * ROWS_AT_A_TIME):
            shifts = means[rows[some]] - self._firsts[classes[some]]
            moved = shifts.any(axis=1)
            weighted = (weights[some] * counts[rows[some]]).astype(np.float32)[moved, None]
            weighted = weighted * shifts[moved]
            for own, shift in zip(classes[some][moved], weighted, strict=True):
                self._shifts[own] += shift
            self._add_products(weighted, shifts[moved])

    def arrays(self) -> dict[str, Floats]:
        """Call it once, as it works in place."""
        for some in _blocks(len(self._counts), 4 * ROWS_AT_A_TIME):
            shifts = (self._shifts[some] / self._counts[some, None]).astype(np.float32)
            moved = shifts.any(axis=1)
            self._add_products(-self._shifts[some][moved], shifts[moved])
            self._firsts[some] += shifts
        del self._shifts
        self._distances[self._distances < LEAST_IN_A_BIN] = 0
        found = (self._counts, self._firsts, self._scatter, self._images, self._distances)
        pairs = zip((*Moments._fields, "distances"), found, strict=True)
        return {f"{self._name}.{field}": np.asarray(array, np.float32) for field, array in pairs}

    def _add_products(self, left: Floats, right: Floats) -> None:
        for some in _blocks(len(self._scatter)) if len(left) else ():
            self._scatter[some] += left[:, some].T @ right


class HashSums:
    """How often each image is counted in each class."""

    def __init__(self) -> None:
        self._hashes, self._times = np.zeros((0, 3), np.int64), np.zeros(0)
        self._in_two_classes = 0.0

    def add(self, arrays: Arrays, share: Share) -> None:
        more = arrays.get(HASHES, self._hashes[:0])
        more = more[(share.classes[more[:, 0]] != NONE) & (share.weights[more[:, 0]] != 0)]
        times = np.concatenate([self._times, share.weights[more[:, 0]]])
        more[:, 0] = share.classes[more[:, 0]]
        self._in_two_classes += share.weight * _in_two_classes(more)
        both = np.concatenate([self._hashes, more])
        _, firsts, places = np.unique(both[:, 1] ^ both[:, 0], True, True)
        self._hashes, self._times = both[firsts], np.bincount(places, times).astype(float)

    def hashes(self) -> NDArray[np.int64]:
        return self._hashes[self._times > 0.5]

    def newly_in_two_classes(self) -> int:
        return max(round(_in_two_classes(self.hashes()) - self._in_two_classes), 0)

    def repeated(self) -> Integers:
        """The class of each image that counts more than once."""
        return self._hashes[self._times > 1.5, 0]


def without_negative_variance(scatter: Floats) -> Floats:
    """The nearest matrix that is a scatter.

    A forgotten class leaves its spread about its mean behind. Models that forgot it with different
    images, or joined to other classes, left different spreads, so a difference of theirs can be
    negative in a few directions. Those means are gone, so it cannot be made exact.
    """
    variances, directions = np.linalg.eigh(scatter)
    below = variances < -ROUNDING * variances.mean()
    return scatter - (directions[:, below] * variances[below]) @ directions[:, below].T


def _in_two_classes(hashes: NDArray[np.int64]) -> int:
    return len(np.unique(hashes[:, 1] ^ hashes[:, 0])) - len(np.unique(hashes[:, 1]))


def _blocks(length: int, size: int = ROWS_AT_A_TIME) -> list[slice]:
    """So that no temporary is as large as the scatter."""
    return [slice(start, start + size) for start in range(0, length, size)]
