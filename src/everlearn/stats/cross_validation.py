"""Trying a head on images that it has not learned, with one pass over them and bounded memory."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from everlearn.runtime.runtime import FLOAT
from everlearn.stats.calibration import HeldOutScores
from everlearn.stats.head import SCORED_AT_A_TIME, StatisticsHead
from everlearn.stats.moments import Floats, Moments
from everlearn.streams import stacked

FOLDS = range(4)
UNSEEN = FOLDS[-1]
"""The fold that prompts never train on."""
OUTSIDE = -1
LARGEST_SAMPLE = 1024
CHUNK = 256
# Alive at once while a fold's head is fitted: copies of the scatter, of the means, and of the
# features that are held. Each allows for the holes that they leave in the heap.
SCATTERS, MEANS, SAMPLES = 7, 8, 4


def folds_of(labels: Sequence[int], rng: np.random.Generator) -> list[int]:
    """Each image's fold, or OUTSIDE for those past the largest sample.

    A class's fold is a run of neighbours, since photos taken in a burst lie next to each other
    and would otherwise vouch for one another.
    """
    sample = sorted(rng.permutation(len(labels))[:LARGEST_SAMPLE].tolist())
    sizes, placed = Counter(labels[image] for image in sample), Counter[int]()
    folds = [OUTSIDE] * len(labels)
    for image in sample:
        label = labels[image]
        folds[image] = placed[label] * len(FOLDS) // sizes[label]
        placed[label] += 1
    return folds


def fitting_bytes(*, classes: int, features: int, images: int, views: int) -> int:
    """The most that fitting a head to a task takes."""
    held = min(images, LARGEST_SAMPLE + CHUNK) * views
    rows = SCATTERS * features + MEANS * classes + SAMPLES * held
    return FLOAT * (rows * features + MEANS * SCORED_AT_A_TIME * classes)


class CrossValidation:
    """A task's features: those in folds are held until it ends, and the rest summed at once."""

    def __init__(
        self,
        head: StatisticsHead,
        features: Iterator[Floats],
        *,
        labels: Sequence[int],
        folds: Sequence[int],
    ) -> None:
        """`features` has the views [V, F] of each image, the test view first."""
        self.head, self._earlier = head, head.moments
        self._rest: Moments | None = None
        classes, places = np.array(labels, np.int64), np.array(folds)
        self._labels, self._folds = classes[places != OUTSIDE], places[places != OUTSIDE]

        def held() -> Iterator[Floats]:
            for start in range(0, len(labels), CHUNK):
                outside = places[start : start + CHUNK] == OUTSIDE
                views = stacked(features, len(outside))
                if outside.any():
                    zeros = Moments.zeros(classes=len(head.moments.counts), features=head.count)
                    added = classes[start : start + CHUNK][outside]
                    self._rest = (self._rest or zeros).added(views[outside], added)
                yield from (views[at] for at in np.flatnonzero(~outside))

        self.features = stacked(rows := held(), len(self._labels))
        next(rows, None)  # the images after the last one held are summed too

    def moments(self, without: int = OUTSIDE) -> Moments:
        """Of earlier tasks and this one, less one fold if named."""
        kept = self._folds != without
        others = self._earlier if self._rest is None else self._earlier.merged(self._rest)
        return others.added(self.features[kept], self._labels[kept])

    def follow_drift(self, before: "CrossValidation") -> None:
        """Move earlier tasks' moments as this task's features have moved since `before`."""
        self._earlier = self._earlier.drifted(before.features[:, 0], self.features[:, 0])

    def scores(self, folds: Iterable[int] = FOLDS) -> HeldOutScores:
        """Each of these folds' images, by a head that learned all but that fold."""

        def of(fold: int) -> HeldOutScores:
            held, head = self._folds == fold, replace(self.head, moments=self.moments(fold))
            return head.score_held_out(self.features[held, 0], self._labels[held])

        return HeldOutScores.joined([of(fold) for fold in folds if fold in self._folds])

    def fitted(self, scores: HeldOutScores) -> StatisticsHead:
        """The head on all the images, calibrated by those scores."""
        return self.head.after_task(self.moments(), scores)
