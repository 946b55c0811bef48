"""Class means and one pooled scatter, from which a statistics head is fitted."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from everlearn.model.arrays import Floats

Integers = NDArray[np.int64]


class Moments(NamedTuple):
    counts: Floats
    """[C], the images of each class. Near copies share a count."""
    means: Floats
    """[C, F]"""
    scatter: Floats
    """[F, F], the summed outer products of each image's distance from its class's mean."""
    images: float
    """How many the scatter sums over."""

    @classmethod
    def zeros(cls, *, classes: int, features: int) -> "Moments":
        shapes = [(classes,), (classes, features), (features, features)]
        counts, means, scatter = (np.zeros(shape, np.float32) for shape in shapes)
        return cls(counts, means, scatter, 0)

    def added(self, features: Floats, labels: Integers, weights: Floats | None = None) -> "Moments":
        """With the views [B, V, F] of more images, each image weighing 1 in all unless given.

        However images are split among calls, the result is that of one call (Chan's update).
        """
        weights = np.ones(len(labels), np.float32) if weights is None else weights
        classes, places = np.unique(labels, return_inverse=True)
        counts = np.bincount(places, weights).astype(np.float32)
        means = np.zeros((len(classes), features.shape[2]), np.float32)
        np.add.at(means, places, features.mean(axis=1) * weights[:, None])
        means /= counts[:, None]
        within = features - means[places, None]
        within *= (weights[:, None, None] / features.shape[1]) ** 0.5
        rows = within.reshape(-1, features.shape[2])
        return self._joined(classes, Moments(counts, means, rows.T @ rows, float(weights.sum())))

    def merged(self, other: "Moments") -> "Moments":
        """With those of other images of the same classes."""
        classes = np.flatnonzero(other.counts)
        counts, means = other.counts[classes], other.means[classes]
        return self._joined(classes, other._replace(counts=counts, means=means))

    def mapped(self, matrix: Floats, shift: Floats) -> "Moments":
        """As they would be if every feature vector f had been f·matrix + shift."""
        means = (self.means @ matrix + shift) * (self.counts[:, None] > 0)
        return self._replace(means=means, scatter=matrix.T @ self.scatter @ matrix)

    def leading(self, features: int) -> "Moments":
        scatter = self.scatter[:features, :features].copy()
        return self._replace(means=self.means[:, :features], scatter=scatter)

    def _joined(self, classes: Integers, other: "Moments") -> "Moments":
        """`other` has a row for each of these classes."""
        old, new = self.counts[classes, None], other.counts[:, None]
        shifts = other.means - self.means[classes]
        between = shifts * np.sqrt(old * new / (old + new))
        counts, means, scatter = self.counts.copy(), self.means.copy(), between.T @ between
        counts[classes] += other.counts
        means[classes] += shifts * (new / (old + new))
        scatter += self.scatter
        scatter += other.scatter
        return Moments(counts, means, scatter, self.images + other.images)


def drift_between(before: Floats, after: Floats) -> tuple[Floats, Floats]:
    """The matrix and the shift of a ridge-regularised affine map between features [B, F]."""
    centre, shift = before.mean(axis=0), (after - before).mean(axis=0)
    spread = before - centre
    gram = spread @ spread.T
    add_to_diagonal(gram, float(gram.diagonal().mean()) + 1e-12)
    matrix = spread.T @ np.linalg.solve(gram, after - before - shift)
    shift -= centre @ matrix
    add_to_diagonal(matrix, 1)
    return matrix, shift


def add_to_diagonal(matrix: Floats, amount: float) -> None:
    matrix[np.diag_indices_from(matrix)] += amount
