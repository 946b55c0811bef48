"""All that a statistics head keeps of its images: class means and one pooled scatter."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Moments(NamedTuple):
    counts: Tensor
    """[C], the images of each class."""
    means: Tensor
    """[C, F]"""
    scatter: Tensor
    """[F, F], the summed outer products of each image's distance from its class's mean."""
    images: Tensor
    """How many the scatter sums over, those of forgotten classes included."""

    def added(self, features: Tensor, labels: Tensor) -> "Moments":
        """With the views [B, V, F] of more images, each image weighing 1 in all.

        However images are split among calls, the result is that of one call (Chan's update).
        """
        classes, places = labels.unique(return_inverse=True)
        # A product, as `index_add` sums in no fixed order on a GPU.
        members = (places == torch.arange(len(classes), device=labels.device)[:, None]).float()
        counts = members.sum(dim=1)
        means = members @ features.mean(dim=1) / counts[:, None]
        within = (features - means[places, None]).flatten(0, 1) / features.shape[1] ** 0.5
        return self._joined(classes, Moments(counts, means, within.T @ within, counts.sum()))

    def merged(self, other: "Moments") -> "Moments":
        """With those of other images of the same classes."""
        [classes] = other.counts.nonzero().T
        return self._joined(classes, other.kept(classes.tolist()))

    def drifted(self, before: Tensor, after: Tensor) -> "Moments":
        """As they would be had the features changed as these [B, F] of other images did.

        The change is fitted by a ridge-regularised affine map, which moves moments exactly.
        """
        centre, shift = before.mean(dim=0), (after - before).mean(dim=0)
        spread = before - centre
        gram = spread @ spread.T
        gram.diagonal().add_(gram.diagonal().mean() + 1e-12)
        slope = spread.T @ torch.linalg.solve(gram, after - before - shift)
        means = (self.means + shift + (self.means - centre) @ slope) * (self.counts[:, None] > 0)
        slope.diagonal().add_(1)
        return self._replace(means=means, scatter=slope.T @ self.scatter @ slope)

    def grown(self, new_classes: int) -> "Moments":
        counts = F.pad(self.counts, (0, new_classes))
        return self._replace(counts=counts, means=F.pad(self.means, (0, 0, 0, new_classes)))

    def kept(self, classes: list[int]) -> "Moments":
        return self._replace(counts=self.counts[classes], means=self.means[classes])

    def leading(self, features: int) -> "Moments":
        scatter = self.scatter[:features, :features]
        return self._replace(means=self.means[:, :features], scatter=scatter)

    def _joined(self, classes: Tensor, other: "Moments") -> "Moments":
        """`other` has a row for each of these classes."""
        old, new = self.counts[classes, None], other.counts[:, None]
        shifts = other.means - self.means[classes]
        between = shifts * (old * new / (old + new)).sqrt()
        return Moments(
            self.counts.index_add(0, classes, other.counts),
            self.means.index_add(0, classes, shifts * new / (old + new)),
            (self.scatter + other.scatter).addmm_(between.T, between),
            self.images + other.images,
        )
