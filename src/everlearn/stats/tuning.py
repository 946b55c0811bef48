"""The limits of "unknown" and the scale of scores, measured on the whole model's probes."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from everlearn.model.arrays import Floats
from everlearn.model.migration.inherited import NO_COSINE
from everlearn.model.migration.limits import OldLimits, distance_unit
from everlearn.runtime.iterators import chunks
from everlearn.stats.calibration import FACTORS, best_factor, log_losses
from everlearn.stats.evidence import Evidence
from everlearn.stats.head import StatisticsHead, Tuning
from everlearn.stats.probes import MOST_A_CLASS, PROBES_AT_A_TIME, Probes, held_out, shifts_of

# How many probes measure distances, though each class gets two, and how many measure scores.
PROBES, SCORED_PROBES = 2048, 512
# A class counts in full from this many degrees of freedom on, however many more it has.
FULL_CLASS = 20
# A class whose log distances are this far from the middle one's, as an empty scene's are, moves no
# other class's limit.
ODD_CLASS = 1.0
# A class's typical log distance follows its own by this share, and to within these bounds.
OWN_SHARE, MOST_TIGHTER, MOST_SHORT = 0.6, 0.3, 0.25
# A class's *clumping* is 2/d if it varies in d ways alike. Photos that were each taken apart had
# about the first value, and photos from a few sittings about the second. The next sitting then lies
# further off than any held-out photo. The second is assumed until a few photos say otherwise.
APART, USUAL_CLUMPING, MOST_CLUMPING = 0.06, 0.14, 0.22
# A limit lies this far past the typical log distance, and further by the second for each unit of
# clumping past `APART`. Raising either loses fewer known photos, and rejects fewer untaught ones.
MARGIN, MARGIN_BY_CLUMPING = 0.44, 5.5
# Likewise, the log of how much a probe is enlarged to stand for a photo from the next sitting.
SIZE_BY_CLUMPING = 3.5
# Few photos show little of a class. This margin is halved at so many degrees of freedom in all.
FEW_MARGIN, FEW_IN_ALL = 0.3, 15
# Frames of one scene show nothing of how it will differ when it comes again, so they get twice the
# distance. They are known by counting for less than this share of a photo each.
SCENE_WEIGHT = 0.3
# A model of format 1 keeps its threshold until it has so many degrees of freedom.
FEWEST_TO_TAKE_OVER = 20

Doubles = NDArray[np.float64]


class _Measured(NamedTuple):
    """[C] each, and 0 for a class without probes."""

    freedom: Doubles
    probes: Doubles
    log_distances: Doubles
    clumping: Doubles


def tuned(head: StatisticsHead, evidence: Evidence) -> StatisticsHead:
    """The head with its limits, and the scale of its scores."""
    measured, scored = _measure(head, evidence)
    typical = limits = np.full(len(evidence.classes), -np.inf)
    clumping = 0.0
    if measured.probes.any():
        typical, limits, clumping = _log_limits(measured, evidence)
    size = math.exp(SIZE_BY_CLUMPING * clumping)
    losses = np.zeros(len(FACTORS), np.float32)
    for probes in scored:
        losses += log_losses(probes.scores(head, size).logits, probes.labels).sum(axis=0)

    least_cosine: float = NO_COSINE
    if inherited := evidence.inherited:
        losses += inherited.losses
        typical, limits = _with_inherited(typical, limits, measured.freedom, head, evidence)
        if measured.freedom.sum() < FEWEST_TO_TAKE_OVER:
            least_cosine = float(inherited.least_cosine)
    tuning = Tuning(
        typical=np.exp(typical).astype(np.float32),
        limits=np.exp(limits).astype(np.float32),
        score_factor=float(FACTORS[best_factor(losses)]),
        probe_size=size,
        least_cosine=least_cosine,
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
    scored = []
    for some in chunks(np.flatnonzero(found.freedom).tolist(), PROBES_AT_A_TIME // each):
        by_class = []
        for label in some:
            shifts, weight = shifts_of(evidence.classes[label])
            by_class.append((label, shifts[:each], weight))
            found.clumping[label] = min(clumping_of(shifts), MOST_CLUMPING)
        probes = held_out(head, by_class)
        np.add.at(found.probes, probes.labels, 1)
        np.add.at(found.log_distances, probes.labels, probes.distances(head))
        scored.append(Probes._make(array[::stride].copy() for array in probes))
    has_probes = found.probes > 0
    means = found.log_distances[has_probes] / found.probes[has_probes]
    found.log_distances[has_probes] = np.log(means)
    return found, scored


def _log_limits(measured: _Measured, evidence: Evidence) -> tuple[Doubles, Doubles, float]:
    """Each class's typical log distance and its limit, and the model's clumping past `APART`."""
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
    freedom = weights.sum()
    clumping = max((measured.clumping @ weights + 2 * USUAL_CLUMPING) / (freedom + 2) - APART, 0)
    margin = MARGIN + MARGIN_BY_CLUMPING * clumping + FEW_MARGIN / (1 + (freedom / FEW_IN_ALL) ** 2)
    return typical, typical + margin, clumping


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
