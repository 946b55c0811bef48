"""All that one statistics head is worked out from: the parts that count, class by class."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from everlearn.model.arrays import HEAD, Floats, from_upper_triangle
from everlearn.model.migration.inherited import BINS, InheritedHead
from everlearn.model.model import Model
from everlearn.model.parts import (
    CLASS_VIEWS,
    COPY,
    CROP,
    FEW_PHOTOS,
    MOST_CROP_ROWS,
    PHOTO,
    Part,
    Summary,
    spread_of,
)
from everlearn.model.places import Places
from everlearn.stats.moments import Moments

ROWS_AT_A_TIME = 768


@dataclass(frozen=True)
class ClassEvidence:
    parts: Sequence[Part]
    summaries: Sequence[Summary]

    @property
    def photos(self) -> float:
        return sum(each.photos for each in self.summaries)

    @property
    def freedom(self) -> float:
        """The degrees of freedom that its photo rows stand for."""
        return max(sum(each.freedom for each in self.summaries) + (len(self.summaries) - 1), 0)

    @property
    def images(self) -> int:
        return sum(part.images for part in self.parts)

    def mean_and_photo_rows(self) -> tuple[Floats, Floats]:
        """The parts' means differ too. That is what a wrong label spoils, so it is never stored."""
        if len(self.summaries) == 1:
            return self.summaries[0].mean, self.summaries[0].rows_of(PHOTO)
        means = np.stack([each.mean for each in self.summaries])
        between = spread_of(means, [each.photos for each in self.summaries])
        within = (each.rows_of(PHOTO) for each in self.summaries if len(each.rows))
        return between.mean, np.concatenate([*within, between.rows])

    def copy_rows(self) -> Iterator[Floats]:
        return (each.rows_of(COPY) for each in self.summaries if len(each.rows))

    def crop_rows(self) -> Floats:
        """They count by the class's size, and not by that of the tasks that its photos came in."""
        if (photos := self.photos) >= FEW_PHOTOS:
            return np.zeros((0, len(self.summaries[0].mean)), np.float32)
        crops = np.concatenate([each.rows_of(CROP) for each in self.summaries])
        if len(crops) > MOST_CROP_ROWS:
            crops = mixtures_of(crops, MOST_CROP_ROWS) * (len(crops) / MOST_CROP_ROWS) ** 0.5
        return np.asarray(crops * (1 - photos / CLASS_VIEWS) ** 0.5)


@dataclass(frozen=True)
class Evidence:
    model: Model
    head: str
    features: int

    @cached_property
    def classes(self) -> list[ClassEvidence]:
        by_class: list[list[Part]] = [[] for _ in self.model.card.images]
        for label, part in self.model.counted:
            by_class[label].append(part)
        for parts in by_class:  # so that the order in which they were taught cannot matter
            parts.sort(key=lambda part: float(part.summaries[self.head].mean[0]))
        return [ClassEvidence(own, [part.summaries[self.head] for part in own]) for own in by_class]

    @cached_property
    def places(self) -> dict[int, list[Places]]:
        """Those of each class that has any. Only the head on plain features reads them."""
        by_class = ([part.places for part in own.parts if part.places] for own in self.classes)
        return {label: own for label, own in enumerate(by_class) if own and self.head == HEAD}

    @cached_property
    def inherited(self) -> InheritedHead | None:
        """The inherited scatter and histograms count for as long as any of their classes does."""
        return self.model.inherited[0].heads[self.head] if self._inherited_rows else None

    @property
    def old_classes(self) -> list[ClassEvidence]:
        """Those that have an inherited part."""
        return [self.classes[label] for label, _ in self._inherited_rows]

    @property
    def images(self) -> float:
        """How many the scatter sums over."""
        images = sum(own.photos for own in self.classes)
        if self.inherited is None:
            return images
        parts = self.model.inherited[0].parts
        counted = sum(parts[row].summaries[self.head].photos for _, row in self._inherited_rows)
        return images - counted + float(self.inherited.images)

    def inherited_histograms(self) -> Floats:
        """[C, BINS]"""
        histograms = np.zeros((len(self.classes), BINS), np.float32)
        for label, row in self._inherited_rows:
            histograms[label] += self.model.inherited[0].heads[self.head].distances[row]
        return histograms

    def moments(self, new_classes: int = 0) -> Moments:
        moments = Moments.zeros(classes=len(self.classes) + new_classes, features=self.features)
        waiting: list[Floats] = []
        waiting_rows = 0
        for label, own in enumerate(self.classes):
            moments.counts[label] = own.photos
            moments.means[label], photo_rows = own.mean_and_photo_rows()
            for rows in (photo_rows, *own.copy_rows(), own.crop_rows()):
                waiting.append(rows)
                waiting_rows += len(rows)
            if waiting_rows >= ROWS_AT_A_TIME or label == len(self.classes) - 1:
                rows = np.concatenate(waiting)
                moments.scatter[:] += rows.T @ rows
                waiting, waiting_rows = [], 0
        if self.inherited:
            moments.scatter[:] += from_upper_triangle(self.inherited.scatter, symmetric=True)
        return moments._replace(images=self.images)

    @cached_property
    def _inherited_rows(self) -> list[tuple[int, int]]:
        """The class and the place of each inherited part that counts."""
        parts = self.model.inherited[0].parts if self.model.inherited else []
        rows = {part: row for row, part in enumerate(parts)}
        return [(label, rows[part]) for label, part in self.model.counted if part in rows]


def mixtures_of(rows: Floats, most: int) -> Floats:
    """At most so many orthonormal mixtures of the rows, which are the same every time."""
    return _mixing(len(rows), min(len(rows), most)) @ rows


@lru_cache(maxsize=64)
def _mixing(rows: int, mixtures: int) -> Floats:
    directions = np.random.default_rng(rows).standard_normal((rows, mixtures), np.float32)
    return np.linalg.qr(directions)[0].T
