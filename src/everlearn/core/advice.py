"""What a task shows about its labels: classes that look alike, and photos that may be misnamed."""

import logging
from collections import Counter
from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from everlearn.images.checking import Hashes
from everlearn.methods.base import FitResult
from everlearn.results import ADVICE, Confusion, Relabelled, TaskReport, confusions

CONFUSABLE_SHARE = 0.25
MOST_WARNINGS = 5

log = logging.getLogger(__name__)


def relabelled_images(
    hashes: Hashes, labels: Sequence[int], taught: NDArray[np.int64], classes: Sequence[str]
) -> list[Relabelled]:
    """The task's images that the model has under another class. `taught` is its `hashes`.

    What a photo has added to a class cannot be taken out again, so both classes will have it.
    """
    digests = hashes[:, 0]
    taught_again = taught[np.isin(taught[:, 1], digests)].tolist()
    earlier_label = {digest: label for label, digest, _ in taught_again}
    moves = Counter(
        (earlier_label[digest], label)
        for digest, label in zip(digests.tolist(), labels, strict=True)
        if digest in earlier_label
    )
    return [
        Relabelled(classes[now], classes[was], count) for (was, now), count in moves.most_common()
    ]


def confusable_classes(result: FitResult, classes: Sequence[str]) -> list[Confusion]:
    """Mistakes too common to be chance, and then classes that lie very near each other."""
    mistakes = confusions([(classes[truth], classes[answer]) for truth, answer in result.held_out])
    measured = {(each.label, each.taken_for): each for each in mistakes}
    found = [each for each in mistakes if each.images > 1 and each.share >= CONFUSABLE_SHARE]
    listed = {frozenset((each.label, each.taken_for)) for each in found}
    for own, other in result.lookalikes:
        pair = classes[own], classes[other]
        if frozenset(pair) not in listed:
            listed.add(frozenset(pair))
            found.append(measured.get(pair) or Confusion(*pair, images=0, share=0))
    return found


def log_advice(report: TaskReport) -> None:
    warn = partial(log.warning, extra=ADVICE)
    for moved in report.relabelled[:MOST_WARNINGS]:
        warn(
            "%d image(s) of %r were taught as %r before, and now count for both. If those are one "
            "class, `undo` and use that name. If the earlier label was wrong, `forget` that class "
            "and teach it again.",
            moved.images,
            moved.label,
            moved.was,
        )
    for pair in report.confusions[:MOST_WARNINGS]:
        warn(
            "%r is hard to tell from %r. Add photos of both that show the difference.",
            pair.label,
            pair.taken_for,
        )
    if len(report.confusions) > MOST_WARNINGS:
        warn("So are %d more pairs, listed in the report.", len(report.confusions) - MOST_WARNINGS)
    if report.unfamiliar:
        warn(
            "The new photos of %s look unlike the earlier ones. If their label is wrong, `undo`. "
            "If the camera has moved, teach new photos of the other classes too, or they may be "
            "taken for this one.",
            ", ".join(map(repr, report.unfamiliar[:MOST_WARNINGS])),
        )
