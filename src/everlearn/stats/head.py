"""A head worked out from class statistics, so that old and new classes meet on equal terms.

An image is compared with each class's mean once the spread within classes has been made round.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from everlearn.model.arrays import Floats
from everlearn.model.card import HeadCalibration, Pool
from everlearn.model.migration.inherited import NO_COSINE
from everlearn.model.parts import CLASS_VIEWS, FEW_PHOTOS
from everlearn.recipes.parts import Statistics
from everlearn.results import Answers
from everlearn.runtime.iterators import chunks
from everlearn.stats.calibration import HeldOutScores
from everlearn.stats.moments import Integers, Moments, add_to_diagonal

# Logits before calibration, which are also those that prompts train against.
COSINE_SCALE = 16
LINEAR_SCALE = 1 / 16
# A scatter of few views is mostly their luck, and more of a small task's cost little.
TASK_VIEWS, MOST_VIEWS = 256, 6
# In the distance that decides "unknown": the power of its plain part, and the least of each part.
PLAIN_SHARE, LEAST_DISTANCE = 0.4, 1e-3
# Past this, small classes were seen to gain more than their share.
MOST_NOISE = 1.25
# Features under trained prompts were seen to need less whitening than plain ones, until there are
# a few images for each feature.
PROMPTED_SHRINKAGE, IMAGES_A_FEATURE = 0.5, 3
ABSENT = -1e9
SCORED_AT_A_TIME = 64
SMALL_MATRIX = 96

Array = Any
"""NumPy's, torch's or a value in an ONNX graph. `Scorer` uses only what the three share."""


class Scores(NamedTuple):
    """Each [B, C]."""

    logits: Array
    """Before calibration."""
    cosines: Array
    """To each class's mean, once whitened and given one more coordinate, `lift`. Without that,
    classes that lie on one line from the centre, such as counts of fingers, would look alike."""
    distances: Array
    """From each class's mean, by `distance_of`."""


class Scorer(NamedTuple):
    """A head's fitted arrays. Training and exports run these same lines on arrays of their own."""

    score: str
    centre: Array
    whitening: Array
    means: Array
    """[F, C], centred and whitened."""
    squares: Array
    """[C], their squared lengths."""
    gains: Array
    offsets: Array
    lift: float
    class_tokens: Array
    """[D, C], the directions of the means' class tokens."""
    certainty: Array
    """[C]. A mean of n images is itself off, which adds a share 1/n to each distance from it. This
    takes that out."""
    unit: float
    absent: Array

    def converted(self, convert: Callable[[NDArray[Any]], Array]) -> "Scorer":
        return Scorer._make(
            convert(each) if isinstance(each, np.ndarray) else each for each in self
        )

    def __call__(
        self, features: Array, matmul: Callable[[Array, Array], Array] = operator.matmul
    ) -> Scores:
        """Score the features [B, F] against every class."""
        whitened = matmul(features - self.centre, self.whitening)
        token = features[:, : len(self.class_tokens)]
        plain = matmul(token / length_of(token), self.class_tokens)
        return self.scores(matmul(whitened, self.means), length_of(whitened), plain)

    def scores(self, products: Array, lengths: Array, plain: Array) -> Scores:
        """From whitened features' products with the means and their lengths, and plain cosines."""
        cosines = (products * self.gains + self.offsets) / (lengths**2 + self.lift**2) ** 0.5
        if self.score == "cosine":
            logits = cosines * COSINE_SCALE
        elif self.score == "linear":  # discriminants with equal priors
            logits = (products - self.squares / 2) * (LINEAR_SCALE / self.unit)
        else:
            logits = plain * COSINE_SCALE
        distances = distance_of(products * -2 + self.squares + lengths**2, plain)
        return Scores(logits + self.absent, cosines, distances * self.certainty)


def distance_of(squared: Array, plain_cosine: Array) -> Array:
    """The geometric mean of the squared whitened distance, which notices fine differences, and of
    one less the class token's plain cosine, which no other class affects."""
    whitened, plain = abs(squared) + LEAST_DISTANCE, abs(plain_cosine - 1) + LEAST_DISTANCE
    return whitened ** (1 - PLAIN_SHARE) * plain**PLAIN_SHARE


def read_features(tokens: Array, lengths: Array | None, *, width: int, count: int) -> Array:
    """Pooled tokens [B, P, D], which are P·D = `width` numbers -> the first `count` [B, F]."""
    scaled = tokens if lengths is None else tokens / length_of(tokens) * lengths
    return scaled.reshape(-1, width)[:, :count]


class Discriminant(NamedTuple):
    """What scoring needs of the moments. A model file names its cached arrays by these fields."""

    counts: Floats
    means: Floats
    whitening: Floats
    """[F, F], upper triangular. It keeps the length of a direction in which no class varies."""
    unit: float
    """The variance that is 1 after whitening."""
    variance: float
    """That within a class, summed over the features."""
    row_weight: float
    """The covariance that is whitened is the identity, plus the scatter times this."""


class Tuning(NamedTuple):
    """What was measured by holding photos out. A model file names its arrays by these fields."""

    typical: Floats
    """[C], how far a class's photos lie from it. Zeros, until some could be held out."""
    limits: Floats
    """[C], past which they are unknown. Likewise."""
    score_factor: float = 1
    probe_size: float = 1
    """What a probe is enlarged by, to stand for a photo from another day."""
    least_cosine: float = NO_COSINE
    """While a model of format 1 has no limits yet, less similar images are unknown."""


@dataclass(frozen=True)
class HeadDesign:
    """What is fixed for a statistics head's life."""

    settings: Statistics
    pools: tuple[Pool, ...]
    width: int
    is_prompted: bool = False
    """Whether it reads the features under prompts on trial."""

    @property
    def count(self) -> int:
        """F, the number of features that it reads. Under prompts, later pools add nothing."""
        vectors = 1 + len(self.pools) if self.settings.features == "joined" else 1
        return self.width * min(vectors, 2 if self.is_prompted else vectors)

    @property
    def lengths(self) -> Floats | None:
        """[P, 1], to which the pooled tokens are scaled. With None they stay as they are."""
        lengths = np.array([1, *(pool.length for pool in self.pools)], np.float32)[:, None]
        return lengths if self.settings.features == "joined" else None

    @property
    def is_exact(self) -> bool:
        """The textbook methods keep their rows whole, so that they give the textbook's answers."""
        return self.settings.score != "cosine"

    def read(self, tokens: Floats) -> Floats:
        return read_features(tokens, self.lengths, width=tokens[0].size, count=self.count)

    def views_for(self, images: int, classes: int, *, earlier_images: int) -> int:
        """How many views to take of each image. `head.views=1` always means no crops."""
        views = self.settings.views
        affordable = min(TASK_VIEWS // images, MOST_VIEWS)
        if views:
            return views if views == 1 or earlier_images >= self.count else max(views, affordable)
        if images >= FEW_PHOTOS * classes:
            return 1
        return min(round(CLASS_VIEWS * classes / images), max(affordable, 2))

    def fitted(self, moments: Moments) -> "StatisticsHead":
        """A head that is not tuned yet. The scatter is overwritten."""
        shrinkage = self.settings.shrinkage
        if self.is_prompted:
            plenty = moments.images / (IMAGES_A_FEATURE * len(moments.scatter))
            shrinkage = max(shrinkage, PROMPTED_SHRINKAGE / max(plenty, 1))
        images = max(moments.images, 1)
        covariance = moments.scatter
        variance = float(covariance.trace()) / images
        level = variance / len(covariance)
        # With one image a class there is no spread, and plain distances are all that is left.
        unit = shrinkage * level if level > 1e-12 else 1
        row_weight = (1 - shrinkage) / unit / images
        covariance *= row_weight
        add_to_diagonal(covariance, 1)
        whitening = _whiten_in_place(covariance)
        found = Discriminant(moments.counts, moments.means, whitening, unit, variance, row_weight)
        unmeasured = np.zeros_like(moments.counts)
        return StatisticsHead(self, found, Tuning(unmeasured, unmeasured))

    def blank(self, classes: int) -> "StatisticsHead":
        return self.fitted(Moments.zeros(classes=classes, features=self.count))


@dataclass(frozen=True)
class StatisticsHead:
    """It never changes. It reads as many of the leading features as its discriminant has."""

    design: HeadDesign
    discriminant: Discriminant
    tuning: Tuning
    calibration: HeadCalibration | None = None

    @property
    def count(self) -> int:
        return len(self.discriminant.whitening)

    @property
    def lengths(self) -> Floats | None:
        return self.design.lengths

    @cached_property
    def scorer(self) -> Scorer:
        counts, means, whitening, unit, *_ = self.discriminant
        whitened = ((means - self._centre) @ whitening).T
        squares = np.einsum("fc,fc->c", whitened, whitened)
        shares = counts / max(float(counts.sum()), 1)
        lift = max(float(shares @ (squares / self._noise_gains**2)) ** 0.5, 1e-12)
        score = self.design.settings.score
        tokens = means if score == "plain-cosine" else means[:, : self.design.width]
        at_least_one = np.maximum(counts, 1)
        return Scorer(
            score=score,
            centre=self._centre,
            whitening=whitening,
            means=whitened,
            lift=lift,
            class_tokens=(tokens / length_of(tokens)).T,
            certainty=at_least_one / (at_least_one + 1),
            unit=unit,
            absent=np.where(counts > 0, np.float32(0), np.float32(ABSENT)),
            **self.terms_for(squares, lift),
        )

    def terms_for(self, squares: Floats, lift: float) -> dict[str, Array]:
        """The scorer's fields that follow from the whitened means' squared lengths [..., C]."""
        norms = np.maximum(np.sqrt(np.abs(squares)), 1e-12)
        # A few images say little of a mean's length, so it is drawn towards the usual one.
        lengths = norms / self._noise_gains
        lengths += (lift - lengths) / np.maximum(self.discriminant.counts, 1)
        lifted = np.sqrt(lengths**2 + lift**2)
        gains = self._noise_gains * lengths / norms / lifted
        return {"squares": squares, "gains": gains, "offsets": lift**2 / lifted}

    @cached_property
    def limits(self) -> Floats | None:
        """[C], the distances past which an image is unknown."""
        if self.calibration is None:
            return self.tuning.limits if self.tuning.limits.any() else None
        if self.calibration.is_relative and self.tuning.typical.any():
            return self.tuning.typical * np.float32(self.calibration.limit)
        if self.calibration.is_relative:  # all that it was relative to has been taken back
            return None
        return np.full_like(self.tuning.typical, self.calibration.limit)

    @property
    def score_factor(self) -> float:
        return (self.calibration or self.tuning).score_factor

    @property
    def threshold(self) -> float:
        """Less similar images are unknown."""
        if self._goes_by_cosine:
            return self.tuning.least_cosine
        return -math.inf if self.limits is None else 0.5

    def similarities(self, scores: Scores) -> Array:
        """[B, C]: 1 at a class's mean, and a half at its limit."""
        if self._goes_by_cosine:
            return scores.cosines
        return (scores.distances / (1 if self.limits is None else self.limits) + 1) ** -1

    def read(self, tokens: Floats) -> Floats:
        return read_features(tokens, self.lengths, width=tokens[0].size, count=self.count)

    def answer(self, tokens: Floats) -> Answers:
        found = self.scorer(self.read(tokens), _quiet_matmul)
        logits = found.logits * self.score_factor
        labels = logits.argmax(axis=1)
        best = np.arange(len(logits)), labels
        scores = np.exp(logits - logits[best][:, None])
        similarities = self.similarities(found)
        return Answers(
            label=labels,
            scores=scores / scores.sum(axis=1, keepdims=True),
            similarity=similarities[best],
            unknown=similarities[best] < self.threshold,
            logits=logits,
            unlike=similarities < self.threshold,
        )

    def score_held_out(self, features: Floats, labels: Integers) -> HeldOutScores:
        """A few images at a time, since each takes several rows as long as the classes."""
        counts = self.discriminant.counts
        known = np.isin(labels, np.flatnonzero(counts))
        parts = []
        for rows in chunks(range(len(labels)), SCORED_AT_A_TIME):
            scores = self.scorer(features[rows])
            parts.append(
                HeldOutScores.of(scores.logits, scores.distances, labels[rows], known[rows])
            )
        return HeldOutScores.joined(parts)

    @property
    def _goes_by_cosine(self) -> bool:
        return self.calibration is None and self.tuning.least_cosine != NO_COSINE

    @cached_property
    def _centre(self) -> Floats:
        # The origin counts as a class, or a lone class's mean would have no direction.
        counts, means, *_ = self.discriminant
        return means.sum(axis=0) / (int(np.count_nonzero(counts)) + 1)

    @cached_property
    def _noise_gains(self) -> Floats:
        """A mean of n images is the true one plus noise, which lowers every cosine to it by about
        √(n / (n + noise)). Left so, large classes would take the images of small ones."""
        counts, means, *_ = self.discriminant
        centred = means - self._centre
        signal = float(counts @ np.einsum("cf,cf->c", centred, centred)) / max(
            float(counts.sum()), 1
        )
        noise = min(self.discriminant.variance / max(signal, 1e-12), MOST_NOISE)
        return np.sqrt(1 + noise / np.maximum(counts, 1))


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


def length_of(rows: Array) -> Array:
    return ((rows * rows).sum(-1, keepdims=True) + 1e-24) ** 0.5


def _quiet_matmul(rows: Floats, matrix: Floats) -> Floats:
    """One image goes without BLAS, whose threads would go on spinning through the next pass."""
    return np.einsum("bf,fc->bc", rows, matrix) if len(rows) == 1 else rows @ matrix
