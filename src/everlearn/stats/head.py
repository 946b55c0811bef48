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
from everlearn.model.migration.limits import old_distance
from everlearn.model.parts import CLASS_VIEWS, FEW_PHOTOS
from everlearn.recipes.parts import Statistics
from everlearn.results import Answers
from everlearn.runtime.iterators import chunks
from everlearn.stats.calibration import HeldOutScores
from everlearn.stats.moments import Integers, Moments, add_to_diagonal
from everlearn.stats.place_head import Array, PlaceHead, larger_of, smaller_of

# Logits before calibration, which are also those that prompts train against.
COSINE_SCALE = 16
LINEAR_SCALE = 1 / 16
# A scatter of few views is mostly their luck, and more of a small task's cost little.
TASK_VIEWS, MOST_VIEWS = 256, 6
# Squared distances under the first are rounding. No relative distance is over the second.
LEAST_SQUARE, MOST_DISTANCE = 1e-3, 20
# A fixed camera's frame may lie this much further from its class for each unit of `light_change`.
# It may always lie as far as the second number, since its places notice small things far better.
DISTANCE_BY_LIGHT, LEAST_SCENE_LIMIT = 0.5, 0.2
# Past this, small classes were seen to gain more than their share.
MOST_NOISE = 1.25
# Features under trained prompts were seen to need less whitening than plain ones, until there are
# a few images for each feature.
PROMPTED_SHRINKAGE, IMAGES_A_FEATURE = 0.5, 3
ABSENT = -1e9
SCORED_AT_A_TIME = 64
SMALL_MATRIX = 96

Matmul = Callable[[Array, Array], Array]


class Scores(NamedTuple):
    """Each [B, C]."""

    logits: Array
    """Before calibration."""
    cosines: Array
    """To each class's mean, once whitened and given one more coordinate, `lift`. Without that,
    classes that lie on one line from the centre, such as counts of fingers, would look alike."""
    distances: Array
    """From each class's mean, by `Scorer.distance`."""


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
    reach: float
    has_old_distance: bool

    def converted(self, convert: Callable[[NDArray[Any]], Array]) -> "Scorer":
        return Scorer._make(
            convert(each) if isinstance(each, np.ndarray) else each for each in self
        )

    def __call__(self, features: Array, matmul: Matmul = operator.matmul) -> Scores:
        """Score the features [B, F] against every class."""
        whitened = matmul(features - self.centre, self.whitening)
        token = features[:, : len(self.class_tokens)]
        plain = matmul(token / length_of(token), self.class_tokens)
        products, lengths = matmul(whitened, self.means), length_of(whitened)
        to_means = products * -2 + self.squares + lengths**2
        distances = self.distance(to_means, lengths**2, self.squares, plain, self.certainty)
        cosines = self.cosines(products, lengths)
        return Scores(self.logits(products, cosines, plain), cosines, distances)

    def cosines(self, products: Array, lengths: Array) -> Array:
        """From whitened features' products with the means, and their lengths."""
        return (products * self.gains + self.offsets) / (lengths**2 + self.lift**2) ** 0.5

    def logits(self, products: Array, cosines: Array, plain: Array) -> Array:
        """`plain` has the cosines of the class tokens."""
        if self.score == "cosine":
            logits = cosines * COSINE_SCALE
        elif self.score == "linear":  # discriminants with equal priors
            logits = (products - self.squares / 2) * (LINEAR_SCALE / self.unit)
        else:
            logits = plain * COSINE_SCALE
        return logits + self.absent

    def distance(
        self, to_mean: Array, to_centre: Array, between: Array, plain: Array, certainty: Array = 1
    ) -> Array:
        """What decides "unknown".

        It takes squared whitened distances: to a class's mean, to the centre, and between those.
        Whatever is unusual about a photo takes it further from both, but only a photo of the class
        stays much nearer to its mean. A doubtful photo has moved partly towards other classes, so
        only half of its distance from its mean is taken to show in that from the centre.
        """
        if self.has_old_distance:
            return old_distance(to_mean, plain) * certainty
        to_mean = (abs(to_mean) + LEAST_SQUARE) * certainty
        scale = to_mean * -0.5 + to_centre
        if self.reach:  # or what is far from everything would seem no further than the centre is
            scale = smaller_of(scale, between + self.reach / 2)
        return to_mean / larger_of(scale, to_mean / MOST_DISTANCE)


def read_features(tokens: Array, lengths: Array | None, *, width: int, count: int) -> Array:
    """Tokens [B, P + G, D], where D is the `width` -> the first `count` features [B, F]."""
    read = tokens[:, : count // width]
    if lengths is not None:
        read = read / length_of(read) * lengths[: count // width]
    return read.reshape(-1, count)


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
    reach: float = 0
    """The squared whitened distance from its class at which a photo is at its limit, if known."""
    has_old_distance: float = False
    """True while limits from a file of an earlier format hold, which are of `old_distance`."""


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
        return read_features(tokens, self.lengths, width=self.width, count=self.count)

    def places_in(self, tokens: Array) -> Array:
        """[B, P + G, D] -> [B, G, D]"""
        return tokens[:, 1 + len(self.pools) :]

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
    places: PlaceHead | None = None
    """Only if it was taught by a fixed camera."""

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
            reach=self.tuning.reach,
            has_old_distance=bool(self.tuning.has_old_distance),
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
        if self.calibration.limit is None:
            return None
        if self.calibration.is_relative and self.tuning.typical.any():
            # Images from one afternoon must not teach a fixed camera that dusk is unknown.
            least = self.tuning.limits * self.places.classes.sum(axis=0) if self.places else 0
            return np.maximum(self.tuning.typical * np.float32(self.calibration.limit), least)
        if self.calibration.is_relative:  # all that it was relative to has been taken back
            return None
        return np.full_like(self.tuning.typical, self.calibration.limit)

    @property
    def score_factor(self) -> float:
        calibrated = self.calibration and self.calibration.score_factor
        return calibrated or self.tuning.score_factor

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

    def read(self, tokens: Array) -> Array:
        return read_features(tokens, self.lengths, width=self.design.width, count=self.count)

    def with_places(self, scores: Scores, places: Array) -> Scores:
        """The whole frames' scores, amended by their places [B, G, D] if this head has any."""
        if (head := self.places) is None:
            return scores
        by_place = head.distances(places)
        factor = self.tuning.score_factor
        logits = head.blended(scores.logits * factor, by_place) / factor

        # Light takes a whole frame far from its class, so as much is excused as the places show.
        limits = self.tuning.limits[head.labels]
        excused = (
            scores.distances @ head.classes.T - head.light_change(by_place) * DISTANCE_BY_LIGHT
        )
        by_frame = excused / np.maximum(limits, LEAST_SCENE_LIMIT)
        # As distances, so that one calibration covers both ways of being unknown.
        own = larger_of(by_frame, head.oddness(by_place)) * limits
        in_scene = head.in_scene(by_place)
        others = scores.distances * (in_scene * -head.classes.sum(axis=0) + 1)
        return Scores(logits, scores.cosines, (own * in_scene) @ head.classes + others)

    def deciding_places(
        self, tokens: Floats, best: int, second: int, *, unknown: bool
    ) -> Floats | None:
        """[G] for one image: what made it unknown, or else put one class before the other.

        None if that was the whole frame.
        """
        if (head := self.places) is None or best not in head.labels:
            return None
        by_place, own = head.distances(self.design.places_in(tokens)), head.labels.index(best)
        if head.in_scene(by_place).item() < 0.5:
            return None
        if not unknown:
            return head.deciding(by_place, best, second)
        past_median = (by_place.nearest[0, own] - np.median(by_place.nearest[0, own])).clip(0)
        return past_median if head.oddness(by_place)[0, own] > 1 else None

    def answer(self, tokens: Floats) -> Answers:
        by_frame = self.scorer(self.read(tokens), _quiet_matmul)
        found = self.with_places(by_frame, self.design.places_in(tokens))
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

    def score_held_out(
        self, features: Floats, labels: Integers, places: Floats | None = None
    ) -> HeldOutScores:
        """A few images at a time, since each takes several rows as long as the classes."""
        counts = self.discriminant.counts
        known = np.isin(labels, np.flatnonzero(counts))
        parts = []
        for rows in chunks(range(len(labels)), SCORED_AT_A_TIME):
            scores = self.scorer(features[rows])
            if places is not None:
                scores = self.with_places(scores, places[rows])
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
