"""The limits of "unknown" and the scale of scores, measured on the whole model's probes."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from everlearn.model.arrays import Floats
from everlearn.model.migration.inherited import NO_COSINE
from everlearn.model.migration.limits import OldLimits, distance_unit
from everlearn.runtime.iterators import chunks
from everlearn.stats.calibration import FACTORS, best_factor, log_losses
from everlearn.stats.evidence import Evidence
from everlearn.stats.head import StatisticsHead, Tuning
from everlearn.stats.probes import (
    MOST_A_CLASS,
    PROBES_AT_A_TIME,
    Probes,
    held_out,
    held_out_squares,
    shifts_of,
)

# How many probes measure distances, though each class gets two, and how many measure scores.
PROBES, SCORED_PROBES = 2048, 512
# Scoring a batch reads every class's mean, so small ones are joined up to this size.
JOINED_PROBES = 16
# A class counts in full from this many degrees of freedom on, however many more it has.
FULL_CLASS = 20
# A class whose log distances are this far from the middle one's, as an empty scene's are, moves no
# other class's limit.
ODD_CLASS = 1.0
# A class's typical log distance follows its own by this share, and to within these bounds.
OWN_SHARE, MOST_TIGHTER, MOST_SHORT = 0.6, 0.3, 0.25
# A limit lies this far past the typical log distance, which about one photo in twenty does if each
# was taken apart. The second is added over the usual class's degrees of freedom, as few photos show
# little. Raising either loses fewer known photos, and rejects fewer untaught ones.
MARGIN, FEW_MARGIN = 0.35, 0.4
# A class's *clumping* is 2/d if it varies in d ways alike. Photos that were each taken apart had
# under the first value, and photos from a few sittings over the second. The third is assumed until
# a few photos say otherwise, and no class counts for more than the last.
APART, IN_SITTINGS, USUAL_CLUMPING, MOST_CLUMPING = 0.09, 0.13, 0.14, 0.22
# A fixed camera's background hides some clumping, so its frames were apart only under this.
APART_IF_FIXED = 0.06
# Photos that vary in few ways stray further, by this log distance for each unit past `APART`.
MARGIN_BY_CLUMPING = 2.0
# So many classes measure what a photo's log distance owes to its class, which is at most so much.
GAIN_CLASSES, MOST_GAIN = 32, 0.9
# New photos gain about this much from crops too. Any more comes from a photo's own noise.
CROP_GAIN = 0.2
# Frames of one scene show nothing of how it will differ when it comes again, so they get twice the
# distance. They are known by counting for less than this share of a photo each.
SCENE_WEIGHT = 0.3
# Where nothing could be measured. Another scene lies at about twice this distance.
UNMEASURED_LIMIT = 1.0
# A model of format 1 keeps its threshold until it has so many degrees of freedom.
FEWEST_TO_TAKE_OVER = 20
# A model of an earlier format keeps its distance until each class from then has so many.
FEWEST_TO_BE_RELATIVE = 4

Doubles = NDArray[np.float64]


class _Measured(NamedTuple):
    """[C] each, and 0 for a class without probes."""

    freedom: Doubles
    probes: Doubles
    log_distances: Doubles
    squares: Doubles
    """The mean squared whitened distance."""
    clumping: Doubles


def tuned(head: StatisticsHead, evidence: Evidence) -> StatisticsHead:
    """The head with its limits, and the scale of its scores."""
    has_old_distance = any(own.freedom < FEWEST_TO_BE_RELATIVE for own in evidence.old_classes)
    head = replace(head, tuning=head.tuning._replace(has_old_distance=has_old_distance))
    measured, scored = _measure(head, evidence)
    typical = limits = np.full(len(evidence.classes), -np.inf)
    size, reach = 1.0, 0.0
    if measured.probes.any():
        typical, weights = _log_typical(measured, evidence)
        freedom = max(float(np.average(weights, weights=weights)), 1)  # the usual class's
        by_crops, by_class = _log_gains(head, evidence)
        clumping = (measured.clumping @ weights + 2 * USUAL_CLUMPING) / (weights.sum() + 2)
        is_fixed = 2 * len(evidence.places) > len(evidence.classes)
        sitting = _log_sitting(clumping, by_class, freedom, is_fixed_camera=is_fixed)
        limits = typical + MARGIN + FEW_MARGIN / freedom + sitting + max(by_crops - CROP_GAIN, 0)
        size = math.exp(sitting / 2)
        squares = measured.squares * np.exp(limits - measured.log_distances)
        reach = float(np.average(squares, weights=weights))
    losses = np.zeros(len(FACTORS), np.float32)
    for probes in scored:
        losses += log_losses(probes.logits(head, size), probes.labels).sum(axis=0)

    least_cosine: float = NO_COSINE
    if inherited := evidence.inherited:
        losses += inherited.losses
    if inherited and has_old_distance:
        typical, limits = _with_inherited(typical, limits, measured.freedom, head, evidence)
        if measured.freedom.sum() < FEWEST_TO_TAKE_OVER:
            least_cosine = float(inherited.least_cosine)
    if head.places and np.isinf(limits).all():  # one frame a class, whose places still need limits
        limits = np.full_like(limits, math.log(UNMEASURED_LIMIT))
        typical = limits - MARGIN
    tuning = Tuning(
        typical=np.exp(typical).astype(np.float32),
        limits=np.exp(limits).astype(np.float32),
        score_factor=float(FACTORS[best_factor(losses)]),
        probe_size=size,
        least_cosine=least_cosine,
        reach=reach,
        has_old_distance=has_old_distance,
    )
    return replace(head, tuning=tuning)


def clumping_of(shifts: Floats) -> float:
    """Twice the mean squared cosine between a class's probes, which is 2/d however many there are.

    It is by Srivastava's estimates of tr(Σ²) and tr(Σ)², which no mixing of the rows changes.
    """
    if (count := len(shifts)) < 2:
        return USUAL_CLUMPING
    products = (shifts @ shifts.T).astype(np.float64)
    total, squares = products.trace() ** 2, (products**2).sum()
    return float(2 * (count * squares - total) / max((count + 1) * total - 2 * squares, 1e-30))


def _measure(head: StatisticsHead, evidence: Evidence) -> tuple[_Measured, list[Probes]]:
    """Also an even sample of the probes, to score."""
    classes = len(evidence.classes)
    each = min(max(PROBES // classes, 2), MOST_A_CLASS)
    found = _Measured._make(np.zeros(classes) for _ in _Measured._fields)
    found.freedom[:] = [own.freedom for own in evidence.classes]
    stride = math.ceil(np.minimum(found.freedom, each).sum() / SCORED_PROBES)
    scored: list[Probes] = []
    for some in chunks(np.flatnonzero(found.freedom).tolist(), PROBES_AT_A_TIME // each):
        by_class = []
        for label in some:
            shifts, weight = shifts_of(evidence.classes[label])
            by_class.append((label, shifts[:each], weight))
            found.clumping[label] = min(clumping_of(shifts), MOST_CLUMPING)
        probes = held_out(head, by_class)
        np.add.at(found.probes, probes.labels, 1)
        np.add.at(found.log_distances, probes.labels, probes.distances(head))
        np.add.at(found.squares, probes.labels, probes.squares[:, 0])
        sample = Probes._make(array[::stride].copy() for array in probes)
        if scored and len(scored[-1].labels) + len(sample.labels) <= JOINED_PROBES:
            pairs: Iterator[tuple[Any, Any]] = zip(scored.pop(), sample, strict=True)
            sample = Probes._make(np.concatenate(pair) for pair in pairs)
        scored.append(sample)
    has_probes = found.probes > 0
    means = found.log_distances[has_probes] / found.probes[has_probes]
    found.log_distances[has_probes] = np.log(means)
    found.squares[has_probes] /= found.probes[has_probes]
    return found, scored


def _log_typical(measured: _Measured, evidence: Evidence) -> tuple[Doubles, Doubles]:
    """Each class's typical log distance, and how much it counts towards what is usual."""
    is_scene = [own.photos < SCENE_WEIGHT * own.images for own in evidence.classes]
    distances = measured.log_distances + np.log(2) * np.array(is_scene)
    weights = np.minimum(measured.freedom, FULL_CLASS)
    # Of two classes that share the middle, the looser: too wide a limit does less harm.
    falling = np.argsort(-distances)
    middle = distances[falling[np.searchsorted(weights[falling].cumsum(), weights.sum() / 2)]]
    # A looser class fades out, since a sudden drop would tighten the rest.
    apart = (distances - middle) / ODD_CLASS
    weights *= (apart > -1) * (2 - apart).clip(0, 1)
    usual = np.average(distances, weights=weights)

    samples = np.minimum(measured.probes, measured.freedom)
    own = (distances - usual) * samples / (samples + 2)
    typical = usual + np.maximum(np.maximum(OWN_SHARE * own, -MOST_TIGHTER), own - MOST_SHORT)
    return typical, weights


def _log_gains(head: StatisticsHead, evidence: Evidence) -> tuple[float, float]:
    """What a held-out photo's log distance owes to its class's crops, and to its other photos."""
    measurable = [own for own in evidence.classes if own.freedom]
    # So that the order in which classes were taught cannot decide which are measured.
    measurable.sort(key=lambda own: sum(float(at.mean[0]) * at.photos for at in own.summaries))
    sample = measurable[:: math.ceil(len(measurable) / GAIN_CLASSES)]
    squares = np.sum([held_out_squares(head, own) for own in sample], axis=0)
    by_crops, by_class = np.diff(np.log(squares + 1e-30)).clip(0, MOST_GAIN)
    return float(by_crops), float(by_class)


def _log_sitting(
    clumping: float, by_class: float, freedom: float, *, is_fixed_camera: bool
) -> float:
    """How much further than a held-out photo the next one lies, if photos came in a few sittings.

    The next sitting will differ from its class as much as those did, but in ways that they did not
    show. So it loses what a photo gains `by_class`, and more if the photos were few.
    """
    share = np.interp(clumping, [APART, IN_SITTINGS], [0, 1])
    further = share * (by_class + 1 / freedom) + MARGIN_BY_CLUMPING * max(clumping - APART, 0)
    if is_fixed_camera:
        further = max(further, by_class * np.interp(clumping, [APART_IF_FIXED, APART], [0, 1]))
    return float(further)


def _with_inherited(
    typical: Doubles, limits: Doubles, freedom: Doubles, head: StatisticsHead, evidence: Evidence
) -> tuple[Doubles, Doubles]:
    """A class's old limit gives way to the measured one as it is taught more."""
    histograms = evidence.inherited_histograms()
    if not histograms.any():
        return typical, limits
    old = OldLimits(histograms)
    unit = np.log(distance_unit(head.discriminant.whitening, evidence.images))
    old_typical, old_limits = old.typical - unit, old.limits(head.discriminant.counts) - unit
    if not freedom.any():
        return old_typical, old_limits
    old_images = histograms.sum(axis=1)
    # A class that has next to nothing of its own goes by the whole model's share.
    overall = freedom.sum() / (freedom.sum() + old_images.sum())
    new_share = (freedom + 2 * overall) / (freedom + old_images + 2)
    return (
        old_typical + new_share * (typical - old_typical),
        old_limits + new_share * (limits - old_limits),
    )
