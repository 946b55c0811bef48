"""A head worked out from class statistics, so that old and new classes meet on equal terms.

An image is compared with each class's mean once the spread within classes has been made round.
"""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from everlearn.model.card import Pool
from everlearn.model.model import Arrays, Floats
from everlearn.recipes.parts import Statistics
from everlearn.results import Answers
from everlearn.runtime.iterators import chunks
from everlearn.stats.calibration import FACTORS, NO_COSINE, Calibration, HeldOutScores
from everlearn.stats.moments import Integers, Moments, add_to_diagonal
from everlearn.stats.unknown import Spreads

# Logits before calibration, which are also those that prompts train against.
COSINE_SCALE = 16
LINEAR_SCALE = 1 / 16
# Logits shift as a model grows. At this power, its latest quarter of images carries most weight.
AGEING = 3
# A scatter of few views is mostly their luck, and more of a small task's cost little.
TASK_VIEWS, MOST_VIEWS = 256, 6
# Crops were seen to add nothing once a class has this many images.
CLASS_VIEWS = 20
# In the distance that decides "unknown": the power of its plain part, and the least of each part.
PLAIN_SHARE, LEAST_DISTANCE = 0.4, 1e-3
# Whitening shortens distances as a scatter fills, and a limit must mean the same at any size. The
# log distance falls by about this times the root of the share of directions that are whitened away.
SHORTENING = 1.7
# It falls by this much less for the next sitting's images, until there is an image a feature.
NEW_SITTING = 0.4
# An image that is in the scatter lies this much nearer once whitened.
IN_SCATTER = 0.04
# One class is like another if its mean lies within this share of that one's median distance.
LOOKALIKE = 0.25
# Past this, small classes were seen to gain more than their share.
MOST_NOISE = 1.25
ABSENT = -1e9
SCORED_AT_A_TIME = 64
SMALL_MATRIX = 96

# In a model file, a head's arrays are named HEAD.FIELD, by the fields of `Moments` and
# `Calibration`. Renaming such a field therefore needs a new format.
HEAD = "head"
BY_CLASS = ("counts", "means", "distances")
"""The fields that have a row for each class."""

Array = Any
"""NumPy's, torch's or a value in an ONNX graph. `Scorer` uses only what the three share."""
Self = TypeVar("Self", bound="StatisticsHead")


class Scores(NamedTuple):
    """Each [B, C]."""

    logits: Array
    """Before calibration."""
    cosines: Array
    """To each class's mean, once whitened and given one more coordinate, `lift`. Without that,
    classes that lie on one line from the centre, such as counts of fingers, would look alike."""
    distances: Array
    """From each class's mean: the geometric mean of the whitened distance, which notices fine
    differences, and one less the class token's plain cosine, which no other class affects."""


class Scorer(NamedTuple):
    """A head's fitted arrays. Training and exports run these same lines on arrays of their own."""

    score: str
    centre: Array
    whitening: Array
    """[F, F]. It keeps the length of a direction in which no class varies."""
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
    takes that out, and what whitening has shortened."""
    allowance: float
    """What distances are divided by, since a new sitting's lie further off than held-out ones."""
    unit: float
    """The variance that is 1 after whitening."""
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
        products = matmul(whitened, self.means)
        token = features[:, : len(self.class_tokens)]
        cosines = (products * self.gains + self.offsets) / _length(whitened, self.lift)
        plain = matmul(token / _length(token), self.class_tokens)
        if self.score == "cosine":
            logits = cosines * COSINE_SCALE
        elif self.score == "linear":  # discriminants with equal priors
            logits = (products - self.squares / 2) * (LINEAR_SCALE / self.unit)
        else:
            logits = plain * COSINE_SCALE
        squared = abs(products * -2 + self.squares + _length(whitened) ** 2) + LEAST_DISTANCE
        distances = squared ** (1 - PLAIN_SHARE) * (abs(plain - 1) + LEAST_DISTANCE) ** PLAIN_SHARE
        return Scores(logits + self.absent, cosines, distances * self.certainty)


def read_features(tokens: Array, lengths: Array | None, *, width: int, count: int) -> Array:
    """Pooled tokens [B, P, D], which are P·D = `width` numbers -> the first `count` [B, F]."""
    scaled = tokens if lengths is None else tokens / _length(tokens) * lengths
    return scaled.reshape(-1, width)[:, :count]


@dataclass(frozen=True)
class StatisticsHead:
    """It never changes. It reads as many of the leading features as its moments have."""

    settings: Statistics
    pools: tuple[Pool, ...]
    width: int
    moments: Moments
    calibration: Calibration = Calibration()

    @classmethod
    def empty(cls: type[Self], settings: Statistics, pools: tuple[Pool, ...], width: int) -> Self:
        pools = pools if settings.features == "joined" else ()
        moments = Moments.zeros(classes=0, features=width * (1 + len(pools)))
        return cls(settings, pools, width, moments)

    @property
    def count(self) -> int:
        """F, the number of features that it reads."""
        return len(self.moments.scatter)

    @property
    def shrinkage(self) -> float:
        return self.settings.shrinkage

    @property
    def lengths(self) -> Floats | None:
        """[P, 1], to which the pooled tokens are scaled. With None they stay as they are."""
        lengths = np.array([1, *(pool.length for pool in self.pools)], np.float32)[:, None]
        return lengths if self.settings.features == "joined" else None

    @cached_property
    def scorer(self) -> Scorer:
        return _fitted(self.moments, self.shrinkage, self.settings.score, self.width)

    @cached_property
    def limits(self) -> Floats | None:
        return self.calibration.limits(self.moments.counts)

    @property
    def threshold(self) -> float:
        """Less similar images are unknown."""
        if self.calibration.least_cosine != NO_COSINE:
            return self.calibration.least_cosine
        return -math.inf if self.limits is None else 0.5

    def similarities(self, scores: Scores) -> Array:
        """[B, C]: 1 at a class's mean, and a half at its limit."""
        if self.calibration.least_cosine != NO_COSINE:
            return scores.cosines
        return (scores.distances / (1 if self.limits is None else self.limits) + 1) ** -1

    def views_for(self, images: int, classes: int) -> int:
        """How many views to take of each image. `head.views=1` always means no crops."""
        views = self.settings.views
        affordable = min(TASK_VIEWS // images, MOST_VIEWS)
        if views == 0:
            return max(1, min(round(CLASS_VIEWS * classes / images), max(affordable, 2)))
        return views if views == 1 or self.moments.images >= self.count else max(views, affordable)

    def read(self, tokens: Floats) -> Floats:
        return read_features(tokens, self.lengths, width=tokens[0].size, count=self.count)

    def answer(self, tokens: Floats) -> Answers:
        found = self.scorer(self.read(tokens), _quiet_matmul)
        logits = found.logits * FACTORS[self.calibration.best_factor()]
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
        counts = self.moments.counts
        parts = []
        for rows in chunks(range(len(labels)), SCORED_AT_A_TIME):
            logits, _, distances = self.scorer(features[rows])
            known = counts[labels[rows]] > 0
            if self.moments.images > counts.sum() + 0.5:  # forgotten images may have come again
                plain = features[rows] - self.moments.means[labels[rows]]
                known &= _length(plain @ self.scorer.whitening)[:, 0] ** 2 > (
                    IN_SCATTER * _length(plain)[:, 0] ** 2
                )
            parts.append(
                HeldOutScores.of(
                    logits=logits, distances=distances, labels=labels[rows], known=known
                )
            )
        return HeldOutScores.joined(parts)

    def lookalikes(self, classes: Sequence[int]) -> list[tuple[int, int]]:
        """Each of these classes that lies very near another, and that other. Nearest first."""
        if not self.calibration.distances.any():  # no image has been held out yet
            return []
        spreads = Spreads(self.calibration.distances)
        found: list[tuple[float, int, int]] = []
        for some in chunks(classes, SCORED_AT_A_TIME):
            distances = self.scorer(self.moments.means[some]).distances
            # A mean of n images lies off by a share 1/n, even in a class that is the very same.
            shares = distances / np.exp(spreads.usual + spreads.offsets)
            shares -= 1 / np.maximum(self.moments.counts[some, None], 1)
            shares[range(len(some)), some] = np.inf
            found += zip(shares.min(axis=1), some, shares.argmin(axis=1).tolist(), strict=True)
        return [(own, other) for share, own, other in sorted(found) if share < LOOKALIKE]

    def grown(self: Self, new_classes: int) -> Self:
        moments = self.moments.grown(new_classes)
        return replace(self, moments=moments, calibration=self.calibration.grown(new_classes))

    def after_task(self: Self, moments: Moments, held_out: HeldOutScores) -> Self:
        """With a task's images added, and what those held out showed."""
        old_weight = (self.moments.images / moments.images) ** AGEING
        calibration = self.calibration.added(held_out, old_weight=old_weight)
        return replace(self, moments=moments, calibration=calibration)

    def arrays(self, name: str = HEAD) -> dict[str, NDArray[Any]]:
        return named_arrays(self.moments, name) | named_arrays(self.calibration, name)

    def restored(self: Self, arrays: Arrays, classes: int, name: str = HEAD) -> Self:
        """This empty head, filled. Raises ValueError unless the arrays are those of such a head."""
        moments, calibration = stored_head(arrays, name, classes=classes, features=self.count)
        head = replace(self, moments=moments, calibration=calibration)
        try:
            head.scorer  # noqa: B018 (fitted now, so that a file that opens can also answer)
        except np.linalg.LinAlgError:
            raise ValueError("its scatter is not that of any features") from None
        return head


def named_arrays(part: Moments | Calibration, head: str) -> dict[str, NDArray[Any]]:
    return {f"{head}.{at}": np.asarray(each, np.float32) for at, each in part._asdict().items()}


def stored_head(
    arrays: Arrays, name: str, *, classes: int, features: int
) -> tuple[Moments, Calibration]:
    """Raises ValueError unless the arrays have the shapes of such a head."""

    def filled(blanks: Moments | Calibration) -> Iterator[Any]:
        for key, blank in named_arrays(blanks, name).items():
            array = arrays.get(key)
            if array is None or (array.shape, array.dtype) != (blank.shape, blank.dtype):
                raise ValueError(f"tensor {key} is not float32 of shape {blank.shape}")
            yield array if array.ndim else float(array)

    moments = Moments._make(filled(Moments.zeros(classes=classes, features=features)))
    return moments, Calibration._make(filled(Calibration().grown(classes)))


def keep_classes(arrays: Arrays, classes: list[int], head: str = HEAD) -> Arrays:
    """The arrays, with all other classes forgotten by the statistics head of this name."""
    kept = dict(arrays)
    for name, array in arrays.items():
        owner, _, field = name.rpartition(".")
        if owner != head:
            continue
        if field in BY_CLASS:
            kept[name] = array[classes]
        elif not classes:  # with the last class goes all that the images left in the sums
            kept[name] = np.full_like(array, Calibration._field_defaults.get(field, 0))
    return kept


def _fitted(moments: Moments, shrinkage: float, score: str, width: int) -> Scorer:
    counts = moments.counts
    present = counts > 0
    covariance = moments.scatter / max(moments.images, 1)
    level = float(covariance.diagonal().mean())
    # With one image a class there is no spread, and plain distances are all that is left.
    unit = shrinkage * level if level > 1e-12 else 1
    covariance *= (1 - shrinkage) / unit
    add_to_diagonal(covariance, 1)
    whitening = _whiten_in_place(covariance)
    # The origin counts as a class, or a lone class's mean would have no direction.
    centre = moments.means.sum(axis=0) / (int(present.sum()) + 1)
    centred = moments.means - centre
    shares = counts / max(float(counts.sum()), 1)
    at_least_one = np.maximum(counts, 1)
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
    filled = math.sqrt(max(1 - float(np.einsum("ij,ij->i", whitening, whitening).mean()), 0))
    allowance = math.exp(NEW_SITTING * filled / (1 + (moments.images / len(whitening)) ** 2))
    tokens = moments.means if score == "plain-cosine" else moments.means[:, :width]
    return Scorer(
        score=score,
        centre=centre,
        whitening=whitening,
        means=means,
        squares=norms**2,
        gains=gains * lengths / norms / lifted,
        offsets=lift**2 / lifted,
        lift=lift,
        class_tokens=(tokens / _length(tokens)).T,
        certainty=at_least_one / (at_least_one + 1) * (math.exp(SHORTENING * filled) / allowance),
        allowance=allowance,
        unit=unit,
        absent=np.where(present, np.float32(0), np.float32(ABSENT)),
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
