"""What a task shows about its labels: classes that look alike, and photos that may be misnamed."""

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial

import numpy as np

from everlearn.core.info import lookalikes_among
from everlearn.core.loaded_model import LoadedModel
from everlearn.images.checking import Hashes
from everlearn.methods.base import FitResult
from everlearn.model.history import id_of
from everlearn.model.model import Model
from everlearn.names import listed
from everlearn.results import ADVICE, Confusion, Relabelled, TaskReport, confusions
from everlearn.stats.assessment import Estimate, estimates, nearest_classes
from everlearn.stats.evidence import Evidence

MOST_WARNINGS = 5

log = logging.getLogger(__name__)


def relabelled_images(hashes: Hashes, labels: Sequence[str], model: Model) -> list[Relabelled]:
    """The task's images that the model has under another class."""
    if not np.isin(hashes[:, 0], model.hashes[:, 1]).any():
        return []
    classes = model.card.classes
    label_of = dict(zip(hashes[:, 0].tolist(), labels, strict=True))
    moves = Counter[tuple[str, str]]()
    tasks = defaultdict[tuple[str, str], dict[str, None]](dict)
    for was, part in model.counted:
        for photo in filter(label_of.__contains__, part.hashes[:, 0].tolist()):
            move = label_of[photo], classes[was]
            moves[move] += 1
            if len(part.cells) == 1:
                tasks[move][id_of(part.cells[0][0])] = None
    return [Relabelled(*move, count, list(tasks[move])) for move, count in moves.most_common()]


def estimates_of(loaded: LoadedModel, classes: Sequence[int]) -> list[Estimate]:
    """For these classes, and for any that is most often taken for one of them."""
    if not (loaded.method.calibrated and classes):
        return []
    name, classifier = next(iter(loaded.method.calibrated.items()))
    head, own = classifier.head, set(classes)
    # A class of one photo has no probes, but may take those of its neighbour.
    tried = sorted(own | nearest_classes(head, classes))
    found = estimates(head, Evidence(loaded.model, name, head.count), tried)
    return [each for each in found if own & {each.label, each.rival}]


def confusable_classes(
    loaded: LoadedModel, classes: Sequence[int], names: Sequence[str], result: FitResult
) -> list[Confusion]:
    """Each pair once, from the side of the task's class, with any mistakes of its own images."""
    mistakes = confusions([(names[truth], names[answer]) for truth, answer in result.held_out])
    measured = {(each.label, each.taken_for): each for each in mistakes}
    own = {names[number] for number in classes}
    found: dict[frozenset[str], Confusion] = {}
    numbers = [number for number, name in enumerate(loaded.classes) if name in own]
    for each in lookalikes_among(estimates_of(loaded, numbers), loaded.classes):
        pair = (each.label, each.taken_for) if each.label in own else (each.taken_for, each.label)
        found.setdefault(frozenset(pair), measured.get(pair) or Confusion(*pair, images=0, share=0))
    return list(found.values())


def log_advice(report: TaskReport, *, can_unlearn: bool) -> None:
    warn = partial(log.warning, extra=ADVICE)
    for moved in report.relabelled[:MOST_WARNINGS]:
        mend = "`forget` that class and teach it again"
        if can_unlearn and moved.tasks:
            mend = f"`unlearn` {listed(moved.tasks, quoted=False)} with --label {moved.was!r}"
        warn(
            "%d image(s) of %r were taught as %r before, and now count for both. If those are one "
            "class, `undo` and use that name. If the earlier label was wrong, %s.",
            moved.images,
            moved.label,
            moved.was,
            mend,
        )
    for pair in report.confusions[:MOST_WARNINGS]:
        warn(
            "%r is hard to tell from %r. If the labels are right, add photos of both that show "
            "the difference.",
            pair.label,
            pair.taken_for,
        )
    if len(report.confusions) > MOST_WARNINGS:
        warn("So are %d more pairs, listed in the report.", len(report.confusions) - MOST_WARNINGS)
    if report.unfamiliar:
        warn(
            "The new photos of %s look unlike the earlier ones. If their label is wrong, `undo`. "
            "If the camera has moved or night has come, teach new photos of the other classes too, "
            "or they may be taken for this one.",
            ", ".join(map(repr, report.unfamiliar[:MOST_WARNINGS])),
        )
