"""What a model can tell of itself: how well it knows each class, and which parts look wrong."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from everlearn.model.arrays import Floats
from everlearn.model.parts import Part
from everlearn.runtime.iterators import chunks
from everlearn.stats.evidence import Evidence
from everlearn.stats.head import SCORED_AT_A_TIME, StatisticsHead, length_of
from everlearn.stats.moments import Integers
from everlearn.stats.place_head import fitted_places
from everlearn.stats.probes import MOST_A_CLASS, PROBES_AT_A_TIME, held_out, shifts_of

# How many probes estimate the accuracies, though each class gets one. Each is tried both ways.
PROBES = 8192
# A class is like another if this share of its photos is expected to be taken for that one.
LOOKALIKE_SHARE = 1 / 6
# A part is like another class if it lies this much nearer to that one than to the rest of its own.
NEARER = 0.5


class Estimate(NamedTuple):
    label: int
    accuracy: float
    rival: int
    """The class that it is most often taken for."""
    share: float
    """How often."""


class OddPart(NamedTuple):
    label: int
    part: Part
    photos: float
    like: int | None
    oddness: float
    """Its distance from the rest of its class, as a share of the distance that is allowed."""


def estimates(
    head: StatisticsHead, evidence: Evidence, classes: Iterable[int]
) -> Iterator[Estimate]:
    """For those of these classes that have probes, if there is another to take them for."""
    count = len(evidence.classes)
    each = min(max(PROBES // max(count, 1), 1), MOST_A_CLASS)
    tried = [label for label in classes if count > 1 and evidence.classes[label].freedom]
    for some in chunks(tried, PROBES_AT_A_TIME // each):
        by_class = []
        for label in some:
            shifts, weight = shifts_of(evidence.classes[label])
            # A shift is as likely one way as the other.
            by_class.append((label, np.concatenate([shifts[:each], -shifts[:each]]), weight))
        probes = held_out(head, by_class)
        logits = probes.logits(head, head.tuning.probe_size) * head.tuning.score_factor
        if head.places:
            logits = head.places.blended_as_taught(logits, probes.labels)
        chances = np.exp(logits - logits.max(axis=1, keepdims=True))
        chances /= chances.sum(axis=1, keepdims=True)
        for label in some:
            shares = chances[probes.labels == label].mean(axis=0)
            accuracy = float(shares[label])
            shares[label] = -1
            yield Estimate(label, accuracy, int(shares.argmax()), float(shares.max()))


def nearest_classes(head: StatisticsHead, classes: Iterable[int]) -> set[int]:
    """For each of these classes, the other that its mean scores best for."""
    nearest = set()
    for some in chunks(classes, SCORED_AT_A_TIME):
        logits = head.scorer(head.discriminant.means[some]).logits
        logits[range(len(some)), some] = -np.inf
        nearest.update(logits.argmax(axis=1).tolist())
    return nearest


def odd_parts(head: StatisticsHead, evidence: Evidence) -> list[OddPart]:
    """Those that lie far from the rest of their class, or much nearer to another. Oddest first."""
    candidates = [
        (label, part, summary.mean, summary.photos)
        for label, own in enumerate(evidence.classes)
        for part, summary in zip(own.parts, own.summaries, strict=True)
        if len(own.parts) > 1 and len(part.cells) == 1
    ]
    limits = np.full(len(evidence.classes), np.inf) if head.limits is None else head.limits
    counts = head.discriminant.counts
    order = {task: at for at, task in enumerate(evidence.model.assignment.tasks)}
    newest = dict(sorted(evidence.model.counted, key=lambda each: order[each[1].cells[0][0]]))
    found = []
    for some in chunks(candidates, SCORED_AT_A_TIME):
        labels, parts, means, photos = zip(*some, strict=True)
        own, nearest, others = _distances(
            head, np.array(labels), np.stack(means), np.array(photos, np.float32)
        )
        for at, (label, part) in enumerate(zip(labels, parts, strict=True)):
            # A limit is for one photo. A mean lies nearer, though photos of a sitting stray alike.
            reach = limits[nearest[at]] / max(photos[at], 1) ** 0.5
            like = int(nearest[at]) if others[at] < min(NEARER * own[at], reach) else None
            if head.places and label in head.places.labels:
                like = _like_by_places(head, evidence, label, part, like)
                is_odd, oddness = like is not None, 1 / NEARER
            else:
                # Of two sides that disagree, the larger and the older is more likely the class.
                is_doubted = 2 * photos[at] < counts[label] * 0.999 or part is newest[label]
                is_odd = like is not None or (is_doubted and own[at] > limits[label])
                oddness = own[at] / min(limits[label], others[at] / NEARER)
            if is_odd:
                found.append(OddPart(label, part, photos[at], like, oddness))
    return _unexplained(found, counts)


def _unexplained(parts: Iterable[OddPart], counts: Floats) -> list[OddPart]:
    """Without those that are odd only because the rest of their class is mostly another class."""
    kept = []
    mislabelled = defaultdict[int, float](float)
    for each in sorted(parts, key=lambda each: (each.like is None, -each.oddness)):
        if 2 * mislabelled[each.label] <= counts[each.label] - each.photos:
            kept.append(each)
            if each.like is not None:
                mislabelled[each.label] += each.photos
    return kept


def _like_by_places(
    head: StatisticsHead, evidence: Evidence, label: int, part: Part, by_frame: int | None
) -> int | None:
    """The other class that a fixed camera's part seems to show, given what whole frames say.

    Night makes whole frames odd, so they are believed only where the places cannot tell.
    """
    rest = [each for each in evidence.places[label] if each is not part.places]
    # Without the part, whose own look would vouch for it. A smaller rest may be the one at fault.
    if part.places and sum(sum(each.frames) for each in rest) >= sum(part.places.frames):
        judge = fitted_places(evidence.places | {label: rest}, head.discriminant.means)
        main_look = part.places.looks.values[[np.argmax(part.places.frames)]]
        if judge and (winner := judge.winner_against(label, main_look)) is not None:
            return winner
    assert head.places is not None
    return None if by_frame is None or head.places.decides(label, by_frame) else by_frame


def _distances(
    head: StatisticsHead, labels: Integers, means: Floats, photos: Floats
) -> tuple[Floats, Floats, Floats]:
    """For parts' means: the distance to the rest of their class, the nearest other, and that to it.

    A wrong part has taught the whitening to overlook its own difference, so that is taken out.
    """
    scorer, discriminant = head.scorer, head.discriminant
    counts, photos = discriminant.counts[labels, None], photos[:, None]
    rest = np.maximum(counts - photos, 1e-3)
    shifts = (means - discriminant.means[labels]) * counts / rest
    whitened = shifts @ scorer.whitening
    square = length_of(whitened) ** 2
    weight = discriminant.row_weight * photos * rest / counts
    stretch = weight / np.maximum(1 - weight * square, 1e-5)

    tokens = len(scorer.class_tokens)
    token, rest_token = means[:, :tokens], (means - shifts)[:, :tokens]
    token = token / length_of(token)
    plain = (token * rest_token / length_of(rest_token)).sum(axis=1, keepdims=True)
    centred = (means - scorer.centre) @ scorer.whitening
    centred_along = (centred * whitened).sum(axis=1, keepdims=True)
    to_centre = length_of(centred) ** 2 + stretch * centred_along**2
    to_rest, between = square * (1 + stretch * square), scorer.squares[labels, None]
    own = scorer.distance(to_rest, to_centre, between, plain, rest / (rest + 1))

    squared = length_of(centred) ** 2 - 2 * centred @ scorer.means + scorer.squares
    along = centred_along - whitened @ scorer.means
    to_others, plain = squared + stretch * along**2, token @ scorer.class_tokens
    others = scorer.distance(to_others, to_centre, scorer.squares, plain, scorer.certainty)
    others[range(len(labels)), labels] = np.inf
    return own[:, 0], others.argmin(axis=1), others.min(axis=1)
