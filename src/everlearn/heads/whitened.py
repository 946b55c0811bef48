"""Comparing features with class means, once the spread within classes is made round."""

import torch
from torch import Tensor

from everlearn.heads.moments import Moments

# Past this, small classes were seen to gain more than their share.
MOST_NOISE = 1.25
ABSENT = -1e9


class Whitened:
    def __init__(self, moments: Moments, shrinkage: float) -> None:
        counts, means = moments.counts, moments.means
        covariance = moments.scatter / moments.images.clamp(min=1)
        level = float(covariance.diagonal().mean())
        covariance *= 1 - shrinkage
        # With one image a class there is no spread, and plain distances are all that is left.
        covariance.diagonal().add_(shrinkage * level if level > 1e-12 else 1)
        factor = torch.linalg.cholesky(covariance, upper=True)
        del covariance
        identity = torch.eye(len(factor), dtype=factor.dtype, device=factor.device)
        self.whitening = torch.linalg.solve_triangular(factor, identity, upper=True, out=identity)
        self.absent = counts == 0
        # The origin counts as a class, or a lone class's mean would have no direction.
        self.centre = means.sum(dim=0) / ((counts > 0).sum() + 1)
        self.means = (means - self.centre) @ self.whitening
        self.lengths = torch.linalg.vector_norm(self.means, dim=-1).clamp(min=1e-12)
        # A mean of n images is the true one plus noise, which lowers every cosine to it by about
        # √(n / (n + noise)). Left so, large classes would take the images of small ones.
        signal = counts @ (means - self.centre).square().sum(dim=-1) / counts.sum().clamp(min=1)
        noise = (level * len(factor) / signal.clamp(min=1e-12)).clamp(max=MOST_NOISE)
        gains = (1 + noise / counts.clamp(min=1)).sqrt()
        # Nor do a few images say much of a mean's length, so it is drawn towards the usual one.
        lengths = self.lengths / gains
        self.lift = (counts @ lengths.square() / counts.sum().clamp(min=1)).sqrt().clamp(min=1e-12)
        lengths = lengths.lerp(self.lift, 1 / counts.clamp(min=1))
        lifted = lengths.hypot(self.lift)
        self.scales, self.offsets = gains * lengths / self.lengths / lifted, self.lift**2 / lifted

    def __deepcopy__(self, memo: object) -> "Whitened":
        """It never changes, so copies of a head share it."""
        return self

    def similarities(self, features: Tensor) -> Tensor:
        """[B, F] -> the cosine to each class's mean [B, C].

        Both get one more coordinate, `lift`. Without it, classes that lie on one line from the
        centre, such as counts of fingers, would look alike.
        """
        whitened = (features - self.centre) @ self.whitening
        lengths = torch.linalg.vector_norm(whitened, dim=-1, keepdim=True).hypot(self.lift)
        cosines = (whitened @ self.means.T * self.scales + self.offsets) / lengths
        return cosines.masked_fill(self.absent, ABSENT)

    def discriminants(self, features: Tensor) -> Tensor:
        """[B, F] -> linear discriminants with equal priors [B, C]."""
        products = (features - self.centre) @ self.whitening @ self.means.T
        return (products - self.lengths.square() / 2).masked_fill(self.absent, ABSENT)
