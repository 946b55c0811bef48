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
        old, new = self.counts[classes, None], members.sum(dim=1, keepdim=True)
        means = members @ features.mean(dim=1) / new
        shifts = means - self.means[classes]
        within = (features - means[places, None]).flatten(0, 1) / features.shape[1] ** 0.5
        spread = torch.cat([within, shifts * (old * new / (old + new)).sqrt()])
        return Moments(
            self.counts.index_add(0, classes, new[:, 0]),
            self.means.index_add(0, classes, shifts * new / (old + new)),
            self.scatter.addmm(spread.T, spread),
            self.images + len(labels),
        )

    def grown(self, new_classes: int) -> "Moments":
        counts = F.pad(self.counts, (0, new_classes))
        return self._replace(counts=counts, means=F.pad(self.means, (0, 0, 0, new_classes)))

    def kept(self, classes: list[int]) -> "Moments":
        return self._replace(counts=self.counts[classes], means=self.means[classes])
