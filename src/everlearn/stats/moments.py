"""All that a statistics head keeps of its images: class means and one pooled scatter."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from everlearn.model.model import Floats

Integers = NDArray[np.int64]


class Moments(NamedTuple):
    counts: Floats
    """[C], the images of each class. Near copies share a count."""
    means: Floats
    """[C, F]"""
    scatter: Floats
    """[F, F], the summed outer products of each image's distance from its class's mean."""
    images: float
    """How many the scatter sums over, those of forgotten classes included."""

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

    def drifted(self, before: Floats, after: Floats) -> "Moments":
        """As they would be had the features changed as these [B, F] of other images did.

        The change is fitted by a ridge-regularised affine map, which moves moments exactly.
        """
        centre, shift = before.mean(axis=0), (after - before).mean(axis=0)
        spread = before - centre
        gram = spread @ spread.T
        add_to_diagonal(gram, float(gram.diagonal().mean()) + 1e-12)
        slope = spread.T @ np.linalg.solve(gram, after - before - shift)
        means = (self.means + shift + (self.means - centre) @ slope) * (self.counts[:, None] > 0)
        add_to_diagonal(slope, 1)
        return self._replace(means=means, scatter=slope.T @ self.scatter @ slope)

    def grown(self, new_classes: int) -> "Moments":
        counts = np.pad(self.counts, (0, new_classes))
        return self._replace(counts=counts, means=np.pad(self.means, [(0, new_classes), (0, 0)]))

    def leading(self, features: int) -> "Moments":
        scatter = self.scatter[:features, :features]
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


def add_to_diagonal(matrix: Floats, amount: float) -> None:
    matrix[np.diag_indices_from(matrix)] += amount
