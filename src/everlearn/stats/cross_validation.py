"""Trying a head on a task's own images, with one pass over them and bounded memory."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from everlearn.images.checking import MOST_DUPLICATES
from everlearn.model.arrays import Floats, Int8Rows
from everlearn.model.places import Places
from everlearn.runtime.iterators import chunks, stacked
from everlearn.runtime.runtime import FLOAT
from everlearn.stats.calibration import HeldOutScores
from everlearn.stats.evidence import Evidence
from everlearn.stats.head import SCORED_AT_A_TIME, StatisticsHead
from everlearn.stats.moments import Integers, Moments, drift_between
from everlearn.stats.place_head import PlaceHead, fitted_places

FOLDS = range(4)
UNSEEN = FOLDS[-1]
"""The fold that prompts never train on."""
OUTSIDE = -1
LARGEST_SAMPLE = 1024
CHUNK = 256
FEWEST_UNFAMILIAR, UNFAMILIAR_SHARE = 3, 0.8
# Of a stray blank frame, or a copy of a taught photo. Not 0, as a short hash may be mistaken.
DUPLICATE_WEIGHT = 0.1
# Alive at once while a fold's head is fitted: copies of the scatter, of the means, and of the
# features that are held. Each allows for the holes that they leave in the heap.
SCATTERS, MEANS, SAMPLES = 7, 8, 4


class Split(NamedTuple):
    """How a task is held out. Each array has a value for each image."""

    folds: Integers
    """OUTSIDE for one that is never held out."""
    scored: NDArray[np.bool_]
    """Whether it speaks for its group of near copies."""
    weights: Floats
    photos: Integers
    """The same number for images that are held out together, or -1 if it is to be no probe."""

    def of(self, images: Integers | NDArray[np.bool_]) -> "Split":
        return Split._make(each[images] for each in self)

    def with_unseen_probes(self) -> "Split":
        """Images that prompts have trained on lie too near their class to stand for new ones."""
        return self._replace(photos=np.where(self.folds == UNSEEN, self.photos, -1))


class SceneSample(NamedTuple):
    """The frames of one class that its places were learned from."""

    images: list[int]
    frames: Floats
    """[frames, G, D]"""
    looks: Integers
    """The look that each went into."""
    places: Places

    def only(self, kept: NDArray[np.bool_]) -> list[Places]:
        """Its places with the looks of these frames alone, or nothing if there are none."""
        groups = [self.frames[kept & (self.looks == look)] for look in np.unique(self.looks[kept])]
        if not groups:
            return []
        looks = Int8Rows.of(np.stack([each.mean(axis=0) for each in groups]))
        return [self.places._replace(frames=list(map(len, groups)), looks=looks)]


def split_of(
    labels: Sequence[int], originals: Sequence[int], known: int, rng: np.random.Generator
) -> Split:
    """Near copies are held out together, as they would vouch for one another.

    For the same reason a class's fold is a run of neighbours. Those whose `originals` are negative
    hardly count. The classes from `known` on are new.
    """
    count = len(labels)
    groups: dict[int, list[int]] = defaultdict(list)
    for image, original in enumerate(originals or range(count)):
        if original >= 0:
            groups[original].append(image)
    weights = np.full(count, DUPLICATE_WEIGHT, np.float32)
    split = Split(np.full(count, OUTSIDE), np.zeros(count, bool), weights, np.full(count, -1))
    in_class = Counter(labels[first] for first in groups)
    units: list[list[int]] = []  # the images that are held out together
    for first, images in groups.items():
        # Copies of a photo count as one. A long scene does change a little, and counts as a few.
        split.weights[images] = max(1, len(images) ** 0.5 - 1) / len(images)
        # From a fixed camera, one scene may be all that there is to a class.
        whole_class = labels[first] >= known and in_class[labels[first]] == 1
        if whole_class and len(images) > MOST_DUPLICATES:
            units += [[image] for image in images]
        else:
            units.append(images)
    for images in units:
        split.photos[images] = images[0]
    sample = []
    room = LARGEST_SAMPLE
    for unit in rng.permutation(len(units)):
        if len(units[unit]) <= room:
            sample.append(units[unit])
            room -= len(units[unit])
    sizes = Counter(labels[images[0]] for images in sample)
    placed: Counter[int] = Counter()
    for images in sorted(sample):
        label = labels[images[0]]
        split.folds[images] = placed[label] * len(FOLDS) // sizes[label]
        split.scored[images[0]] = True
        placed[label] += 1
    return split


def fitting_bytes(*, classes: int, features: int, images: int, views: int) -> int:
    """The most that trying and fitting a head takes, beside the parts."""
    held = min(images, LARGEST_SAMPLE + CHUNK) * views
    rows = SCATTERS * features + MEANS * classes + SAMPLES * held
    return FLOAT * (rows * features + MEANS * SCORED_AT_A_TIME * classes)


class CrossValidation:
    """A task's features: those in folds are held until it ends, and the rest summed at once."""

    def __init__(
        self,
        head: StatisticsHead,
        evidence: Evidence,
        features: Iterator[Floats],
        *,
        labels: Sequence[int],
        split: Split,
    ) -> None:
        """`head` and `evidence` are from before the task.

        `features` has the views [V, F] of each image, the test view first.
        """
        self.head = head
        self.drift: tuple[Floats, Floats] | None = None
        """The affine map that earlier tasks' features are to follow."""
        self.scenes: Mapping[int, SceneSample] = {}
        self._by_places: Mapping[int, SceneSample] = {}
        self._folds = split.folds
        self._evidence = evidence
        self._classes = max(len(evidence.classes), max(labels) + 1)
        self._rest: Moments | None = None
        classes = np.array(labels, np.int64)
        inside = split.folds != OUTSIDE
        self._images = np.flatnonzero(inside)
        self._labels = classes[inside]
        self._split = split.of(inside)
        self.scored = self._split.scored
        """Which of the held images are scored. Heads that are compared must have the same."""

        def held() -> Iterator[Floats]:
            for start in range(0, len(labels), CHUNK):
                outside = ~inside[start : start + CHUNK]
                views = stacked(features, len(outside))
                if outside.any():
                    zeros = Moments.zeros(classes=self._classes, features=head.count)
                    images = start + np.flatnonzero(outside)
                    self._rest = (self._rest or zeros).added(
                        views[outside], classes[images], split.weights[images]
                    )
                yield from (views[at] for at in np.flatnonzero(~outside))

        rows = held()
        none = np.zeros((0, 1, head.count), np.float32)
        self.features = stacked(rows, len(self._labels)) if inside.any() else none
        next(rows, None)  # the images after the last one held are summed too

    def moments(self, without: int = OUTSIDE) -> Moments:
        """The moments of earlier tasks and this one, less one fold if it is named."""
        moments = self._earlier.mapped(*self.drift) if self.drift else self._earlier
        if self._rest is not None:
            moments = moments.merged(self._rest)
        for some in chunks(np.flatnonzero(self._split.folds != without), CHUNK):
            moments = moments.added(
                self.features[some], self._labels[some], self._split.weights[some]
            )
        return (
            moments._replace(scatter=moments.scatter.copy())
            if moments is self._earlier
            else moments
        )

    def add_scenes(self, scenes: Mapping[int, SceneSample]) -> None:
        """Those that a fixed camera saw. If a class will go by places, only these are scored."""
        self.scenes = scenes
        if not scenes:
            return
        # Which classes go by places does not depend on their means.
        head = self._place_head(np.zeros((self._classes, self.head.count), np.float32), None)
        self._by_places = {at: own for at, own in scenes.items() if head and at in head.labels}
        sampled = [image for scene in self._by_places.values() for image in scene.images]
        by_frames = ~np.isin(self._labels, list(self._by_places))
        self.scored = self.scored & (by_frames | np.isin(self._images, sampled))

    def follow_drift(self, before: "CrossValidation") -> None:
        """Move earlier tasks' features as this task's have moved since `before`."""
        if len(self.features):
            self.drift = drift_between(before.features[:, 0], self.features[:, 0])

    def scores(self, folds: Iterable[int] = FOLDS) -> HeldOutScores:
        """Score each of these folds with a head that learned all the images but that fold's."""

        def of(fold: int) -> HeldOutScores:
            in_fold = self._split.folds == fold
            held = in_fold & self.scored
            # As in a task of one photo, there may be nothing to add to the head from before.
            is_whole_task = in_fold.all() and self._rest is None and self.drift is None
            if is_whole_task and self._evidence.classes:
                head = self.head
            else:
                head = self.head.design.fitted(self.moments(fold))
            if self._by_places and head is not self.head:
                head = replace(head, places=self._place_head(head.discriminant.means, fold))
            return HeldOutScores.joined(
                [
                    head.score_held_out(self.features[rows, 0], self._labels[rows], places)
                    for rows, places in self._batches(held)
                ]
            )

        return HeldOutScores.joined([of(fold) for fold in folds if fold in self._split.folds])

    def unfamiliar_classes(self) -> list[int]:
        """The known classes whose new images nearly all looked unknown before this task."""
        tried = self.scored & (self._labels < len(self._evidence.classes))
        if tried.sum() < FEWEST_UNFAMILIAR or (limits := self.head.limits) is None:
            return []
        images, far = np.zeros((2, len(limits)))
        for rows, places in self._batches(tried):
            for some in chunks(range(len(rows)), SCORED_AT_A_TIME):
                labels = self._labels[rows[some]]
                scores = self.head.scorer(self.features[rows[some], 0])
                if places is not None:
                    scores = self.head.with_places(scores, places[some])
                np.add.at(images, labels, 1)
                np.add.at(far, labels, scores.distances[range(len(some)), labels] > limits[labels])
        return np.flatnonzero(
            (images >= FEWEST_UNFAMILIAR) & (far >= UNFAMILIAR_SHARE * images)
        ).tolist()

    def _place_head(self, means: Floats, without: int | None) -> PlaceHead | None:
        """From the places of earlier tasks, and of this one's frames that are not in that fold."""
        parts = dict(self._evidence.places)
        for label, scene in self.scenes.items():
            parts[label] = parts.get(label, []) + scene.only(self._folds[scene.images] != without)
        return fitted_places({at: own for at, own in parts.items() if own}, means)

    def _batches(self, wanted: NDArray[np.bool_]) -> Iterator[tuple[Integers, Floats | None]]:
        """Some of the held images at a time, and their places if their class goes by those."""
        yield np.flatnonzero(wanted & ~np.isin(self._labels, list(self._by_places))), None
        for scene in self._by_places.values():
            rows = np.flatnonzero(wanted & np.isin(self._images, scene.images))
            yield rows, scene.frames[np.isin(scene.images, self._images[rows])]

    @cached_property
    def _earlier(self) -> Moments:
        return self._evidence.moments(self._classes - len(self._evidence.classes))
