"""Making one class of two, as if they had been taught under one name."""

import logging

import numpy as np

from everlearn.errors import EverlearnError, require
from everlearn.merging.compatible import require_statistics
from everlearn.merging.ledger import Share
from everlearn.merging.sums import HashSums, HeadSums
from everlearn.methods.trial import head_names
from everlearn.model.model import HASHES, Model
from everlearn.names import known_name

log = logging.getLogger(__name__)


def renamed(model: Model, old: str | int, new: str | int, *, merge: bool) -> Model:
    if not merge:
        return model.renamed(old, new)
    classes = model.card.classes
    old, new = known_name(old, classes), known_name(new, classes)
    require(old != new, f"Name two classes to join, and not {old!r} twice.")
    require_statistics(model.card, "This model", doing="Joining two classes")
    gone, places = classes.index(old), np.arange(len(classes))
    places -= places > gone
    places[gone] = places[classes.index(new)]
    share, arrays, hashes = Share(1, places, np.ones(len(classes))), dict(model.arrays), HashSums()
    for head in head_names(arrays):
        sums = HeadSums(head, classes=len(classes) - 1, features=len(arrays[f"{head}.scatter"]))
        sums.add(arrays, share)
        arrays |= sums.arrays()
    hashes.add(arrays, share)
    if (twice := len(hashes.repeated())) == model.card.images[old]:
        raise EverlearnError(
            f"Each image of {old!r} was also taught as {new!r}, and would count twice. "
            f"Forget {old!r} instead."
        )
    if twice:
        log.warning("%d image(s) were taught under both names, and count twice.", twice)
    return model.joined(old, new, arrays | {HASHES: hashes.hashes()})
