"""A head worked out from class statistics, so that old and new classes meet on equal terms.

An image is compared with each class's mean once the spread within classes has been made round.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from everlearn.card import Features
from everlearn.model import Arrays
from everlearn.recipes.parts import Statistics
from everlearn.results import Answers
from everlearn.stats.calibration import FACTORS, Calibration, HeldOutScores
from everlearn.stats.moments import Floats, Integers, Moments, add_to_diagonal
from everlearn.streams import chunks

# Logits before calibration, which are also those that prompts train against.
COSINE_SCALE, LINEAR_SCALE = 16, 1 / 16
# Scores shift as a model grows. At this power, its latest quarter of images carries most weight.
AGEING = 3
# A scatter of few views is mostly their luck, and more of a small task's cost little.
TASK_VIEWS, MOST_VIEWS = 256, 6
# Past this, small classes were seen to gain more than their share.
MOST_NOISE = 1.25
ABSENT = -1e9
SCORED_AT_A_TIME = 64
SMALL_MATRIX = 96

# The names in the model file, after the head's own, in the order of each tuple's fields.
MOMENT_NAMES = ("counts", "means", "scatter", "images")
CALIBRATION_NAMES = ("calibration.similarities", "calibration.losses", "calibration.unknown_rate")
BY_CLASS = (".counts", ".means")

Array = Any
"""NumPy's, torch's or a value in an ONNX graph. `Scorer` uses only what the three share."""
Self = TypeVar("Self", bound="StatisticsHead")


class Scorer(NamedTuple):
    """A head's fitted arrays. Training and exports run these same lines on arrays of their own."""

    score: str
    centre: Array
    whitening: Array
    directions: Array
    offsets: Array
    lift: float
    weight: Array | None
    bias: Array | None
    """Both for the scores that are not the whitened cosine."""

    def converted(self, convert: Callable[[NDArray[Any]], Array]) -> "Scorer":
        return Scorer._make(
            convert(each) if isinstance(each, np.ndarray) else each for each in self
        )

    def __call__(
        self, features: Array, matmul: Callable[[Array, Array], Array] = operator.matmul
    ) -> tuple[Array, Array]:
        """[B, F] -> logits before calibration, and the cosine to each class's mean, both [B, C].

        For the cosine, both get one more coordinate, `lift`. Without it, classes that lie on one
        line from the centre, such as counts of fingers, would look alike.
        """
        whitened = matmul(features - self.centre, self.whitening)
        cosines = (matmul(whitened, self.directions) + self.offsets) / _length(whitened, self.lift)
        if self.score == "cosine":
            return cosines * COSINE_SCALE, cosines
        rows = whitened if self.score == "linear" else features / _length(features)
        return matmul(rows, self.weight) + self.bias, cosines


def read_features(tokens: Array, lengths: Array | None, *, width: int, count: int) -> Array:
    """Pooled tokens [B, P, D], which are P·D = `width` numbers -> the first `count` [B, F]."""
    scaled = tokens if lengths is None else tokens / _length(tokens) * lengths
    return scaled.reshape(-1, width)[:, :count]


@dataclass(frozen=True)
class StatisticsHead:
    """It never changes. It reads as many of the leading features as its moments have."""

    settings: Statistics
    features: Features
    moments: Moments
    calibration: Calibration = Calibration()

    @classmethod
    def empty(cls: type[Self], settings: Statistics, features: Features, count: int) -> Self:
        return cls(settings, features, Moments.zeros(classes=0, features=count))

    @property
    def count(self) -> int:
        return len(self.moments.scatter)

    @property
    def shrinkage(self) -> float:
        return self.settings.shrinkage

    @property
    def lengths(self) -> Floats | None:
        """[P, 1], to which the pooled tokens are scaled. With None they stay as they are."""
        patches = [self.features.patch_length] * len(self.features.pooled_after)
        joined = self.settings.features == "joined"
        return np.array([1, *patches], np.float32)[:, None] if joined else None

    @cached_property
    def scorer(self) -> Scorer:
        return _fitted(self.moments, self.shrinkage, self.settings.score)

    def views_for(self, images: int) -> int:
        """Of each image of a task. One that is asked for stays one, which means no crops."""
        views = self.settings.views
        if views == 1 or self.moments.images >= self.count:
            return views
        return max(views, min(TASK_VIEWS // images, MOST_VIEWS))

    def read(self, tokens: Floats) -> Floats:
        return read_features(tokens, self.lengths, width=tokens[0].size, count=self.count)

    def answer(self, tokens: Floats) -> Answers:
        logits, cosines = self.scorer(self.read(tokens), _quiet_matmul)
        labels = logits.argmax(axis=1)
        factor = FACTORS[self.calibration.best_factor()]
        scores = np.exp(factor * (logits - logits.max(axis=1, keepdims=True)))
        scores /= scores.sum(axis=1, keepdims=True)
        similarity = cosines[np.arange(len(labels)), labels]
        return Answers(labels, scores, similarity, similarity < self.calibration.threshold())

    def score_held_out(self, features: Floats, labels: Integers) -> HeldOutScores:
        """A few images at a time, since each takes several rows as long as the classes."""
        parts = []
        for rows in chunks(range(len(labels)), SCORED_AT_A_TIME):
            logits, cosines = self.scorer(features[rows])
            known = self.moments.counts[labels[rows]] > 0
            parts.append(
                HeldOutScores.of(
                    logits=logits, similarities=cosines, labels=labels[rows], known=known
                )
            )
        return HeldOutScores.joined(parts)

    def grown(self: Self, new_classes: int) -> Self:
        return replace(self, moments=self.moments.grown(new_classes))

    def after_task(self: Self, moments: Moments, held_out: HeldOutScores) -> Self:
        """With a task's images added, and what those held out showed."""
        old_weight = (self.moments.images / moments.images) ** AGEING
        calibration = self.calibration.added(held_out, old_weight=old_weight)
        return replace(self, moments=moments, calibration=calibration)

    def arrays(self, name: str = "head") -> dict[str, NDArray[Any]]:
        pairs = zip(MOMENT_NAMES + CALIBRATION_NAMES, self.moments + self.calibration, strict=True)
        return {f"{name}.{field}": np.asarray(array, np.float32) for field, array in pairs}

    def restored(self: Self, arrays: Arrays, classes: int, name: str = "head") -> Self:
        """This empty head, filled. Raises ValueError unless the arrays are those of such a head."""
        found: list[Any] = []
        for key, blank in self.grown(classes).arrays(name).items():
            array = arrays.get(key)
            if array is None or (array.shape, array.dtype) != (blank.shape, blank.dtype):
                raise ValueError(f"tensor {key} is not float32 of shape {blank.shape}")
            found.append(array if array.ndim else float(array))
        split = len(MOMENT_NAMES)
        head = replace(
            self, moments=Moments(*found[:split]), calibration=Calibration(*found[split:])
        )
        try:
            head.scorer  # noqa: B018 (fitted now, so that a file that opens can also answer)
        except np.linalg.LinAlgError:
            raise ValueError("its scatter is not that of any features") from None
        return head


def feature_count(settings: Statistics, features: Features, width: int) -> int:
    return width * (1 + len(features.pooled_after) if settings.features == "joined" else 1)


def keep_classes(arrays: Arrays, classes: list[int]) -> Arrays:
    """The arrays of a model's statistics heads, with all other classes forgotten."""
    return {name: at[classes] if name.endswith(BY_CLASS) else at for name, at in arrays.items()}


def _fitted(moments: Moments, shrinkage: float, score: str) -> Scorer:
    counts, present = moments.counts, moments.counts > 0
    covariance = moments.scatter / max(moments.images, 1)
    level = float(covariance.diagonal().mean())
    covariance *= 1 - shrinkage
    # With one image a class there is no spread, and plain distances are all that is left.
    add_to_diagonal(covariance, shrinkage * level if level > 1e-12 else 1)
    whitening = _whiten_in_place(covariance)
    # The origin counts as a class, or a lone class's mean would have no direction.
    centre = moments.means.sum(axis=0) / (int(present.sum()) + 1)
    centred = moments.means - centre
    shares, at_least_one = counts / max(float(counts.sum()), 1), np.maximum(counts, 1)
    # A mean of n images is the true one plus noise, which lowers every cosine to it by about
    # √(n / (n + noise)). Left so, large classes would take the images of small ones.
    signal = float(shares @ np.einsum("cf,cf->c", centred, centred))
    noise = min(level * len(whitening) / max(signal, 1e-12), MOST_NOISE)
    gains = np.sqrt(1 + noise / at_least_one)
    means = (centred @ whitening).T
    del centred
    norms = np.maximum(np.sqrt(np.einsum("fc,fc->c", means, means)), 1e-12)
    # Nor do a few images say much of a mean's length, so it is drawn towards the usual one.
    lengths = norms / gains
    lift = max(float(shares @ lengths**2) ** 0.5, 1e-12)
    lengths += (lift - lengths) / at_least_one
    lifted = np.hypot(lengths, lift)
    absent = np.where(present, np.float32(0), np.float32(ABSENT))
    weight = bias = None
    if score == "linear":  # discriminants with equal priors
        weight, bias = LINEAR_SCALE * means, absent - LINEAR_SCALE * norms**2 / 2
    elif score == "plain-cosine":
        weight, bias = COSINE_SCALE * (moments.means / _length(moments.means)).T, absent
    means *= gains * lengths / norms / lifted
    return Scorer(
        score=score,
        centre=centre,
        whitening=whitening,
        directions=means,
        offsets=lift**2 / lifted + absent,
        lift=lift,
        weight=weight,
        bias=bias,
    )


def _whiten_in_place(covariance: Floats) -> Floats:
    """Turn it into the upper triangular W with Wᵀ·covariance·W = I, its Cholesky factor's inverse.

    By halves, since NumPy has no triangular solver and would work on three float64 copies.
    """
    if len(covariance) <= SMALL_MATRIX:
        covariance[:] = np.linalg.inv(np.linalg.cholesky(covariance)).T
        return covariance
    half = len(covariance) // 2
    first = _whiten_in_place(covariance[:half, :half])
    shared = first.T @ covariance[:half, half:]
    covariance[half:, half:] -= shared.T @ shared
    second = _whiten_in_place(covariance[half:, half:])
    covariance[:half, half:], covariance[half:, :half] = -(first @ shared @ second), 0
    return covariance


def _length(rows: Array, extra: float = 1e-12) -> Array:
    return ((rows * rows).sum(-1, keepdims=True) + extra**2) ** 0.5


def _quiet_matmul(rows: Floats, matrix: Floats) -> Floats:
    """One image goes without BLAS, whose threads would go on spinning through the next pass."""
    return np.einsum("bf,fc->bc", rows, matrix) if len(rows) == 1 else rows @ matrix
