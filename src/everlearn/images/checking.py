"""Finding out which of a task's images can be read, and which are copies."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from everlearn.errors import EverlearnError
from everlearn.images.copies import Hashes, Sorter
from everlearn.images.reader import Reader
from everlearn.images.sources import LabelledImages
from everlearn.results import CHECKING, OnProgress, Skipped

log = logging.getLogger(__name__)


class CheckedImages(NamedTuple):
    readable: LabelledImages
    """With the others as skipped."""
    hashes: Hashes
    originals: list[int]
    """For each image, the place of the first of its near copies."""
    blank_outliers: NDArray[np.bool_]
    """Whether each is a blank frame among proper photos."""

    def only(self, wanted: NDArray[np.bool_]) -> "CheckedImages":
        kept, firsts = np.flatnonzero(wanted).tolist(), dict[int, int]()
        images, labels = self.readable.images, self.readable.labels
        return CheckedImages(
            replace(
                self.readable,
                images=[images[at] for at in kept],
                labels=[labels[at] for at in kept],
            ),
            self.hashes[kept],
            [firsts.setdefault(self.originals[at], place) for place, at in enumerate(kept)],
            self.blank_outliers[kept],
        )


def check_images(
    given: LabelledImages, reader: Reader, progress: OnProgress, *, strict: bool, every_class: bool
) -> CheckedImages:
    unreadable, sorter = dict[int, Skipped](), Sorter()
    for done, view in enumerate(reader.test_views(given.images, unreadable), 1):
        place = done + len(unreadable) - 1
        sorter.add(view, given.labels[place])
        progress(CHECKING, place + 1, len(given.images))
    kept = [place for place in range(len(given.images)) if place not in unreadable]
    readable = LabelledImages(
        images=[given.images[at] for at in kept],
        labels=[given.labels[at] for at in kept],
        skipped=[*unreadable.values(), *given.skipped],
    )
    if every_class and kept:
        _require_every_class(given, readable, unreadable)
    report_skipped(readable.skipped, len(kept) + len(readable.skipped), strict=strict)
    hashes = np.array(sorter.fingerprints, np.int64)
    return CheckedImages(readable, hashes, sorter.originals, sorter.blank_outliers(readable.labels))


def _require_every_class(
    given: LabelledImages, readable: LabelledImages, unreadable: dict[int, Skipped]
) -> None:
    """A task that ends well tells its user that the photos may be deleted."""
    left = set(readable.labels)
    for place, each in unreadable.items():
        if (label := given.labels[place]) not in left:
            raise EverlearnError(
                f"No image of the class {label!r} can be read, so nothing was learned. "
                f"{each.path or 'The first'}: {each.reason}. Replace them, or remove the class."
            )


def report_skipped(skipped: Sequence[Skipped], images: int, *, strict: bool) -> None:
    """Warn of each, and fail if that is all of them or, if strict, any."""
    if len(skipped) == images:
        raise EverlearnError(
            f"There are no images that can be read among {images} file(s); "
            f"{skipped[0].path or 'the first'}: {skipped[0].reason}. Check the data."
        )
    for each in skipped:
        log.warning("Skipped %s: %s.", each.path or "an image", each.reason)
    if strict and skipped:
        raise EverlearnError(
            f"{len(skipped)} of {images} images cannot be used, such as "
            f"{skipped[0].path or 'one in memory'}: {skipped[0].reason}. "
            "Replace or remove them, or leave out --strict."
        )
    if skipped:
        log.warning("Skipped %d of %d images.", len(skipped), images)
