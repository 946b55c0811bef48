"""From a task's features to what its parts keep of them, a few photos at a time."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np

from everlearn.model.arrays import Floats
from everlearn.model.parts import COPY, CROP, KINDS, PHOTO, Summary, pooled, spread_of
from everlearn.model.reduction import row_cap, rows_allowed
from everlearn.runtime.iterators import chunks
from everlearn.stats.cross_validation import CHUNK, Split
from everlearn.stats.head import HeadDesign
from everlearn.stats.moments import Integers


class Summariser:
    """The images must come class by class, with near copies side by side."""

    def __init__(
        self, design: HeadDesign, labels: Sequence[int], split: Split, digests: Sequence[int]
    ) -> None:
        """The images' `digests` key the draws, so that photos give the same part in any task."""
        self._digests = digests
        self._design = design
        self._labels = labels
        self._split = split
        self.summaries: dict[int, Summary] = {}
        """By class. A class is here once its last image has passed."""

    def passing(self, features: Iterator[Floats]) -> Iterator[Floats]:
        """Pass on the views [V, F] of each image, the test view first."""
        sizes = Counter(self._labels)
        most_rows = row_cap(list(sizes.values()), rows_allowed(len(self._labels)))
        for label, images in groupby(range(len(self._labels)), self._labels.__getitem__):
            summaries = []
            for some in chunks(images, CHUNK):
                rng = np.random.default_rng(min(self._digests[at] for at in some) % 2**64)
                views = np.stack([next(features) for _ in some])
                own_rows = -(-most_rows * len(some) // sizes[label])
                summaries.append(self._summary(views, np.array(some), own_rows, rng))
                if some[-1] + 1 == len(self._labels) or self._labels[some[-1] + 1] != label:
                    self.summaries[label] = pooled(summaries, most_rows, rng)
                yield from views

    def _summary(
        self, views: Floats, images: Integers, most_rows: int, rng: np.random.Generator
    ) -> Summary:
        weights, photos = self._split.weights[images], self._split.photos[images]
        rows = {kind: [views[:0, 0]] for kind in KINDS}

        def joined(
            kind: int, points: Floats, own: Sequence[float] | Floats
        ) -> tuple[Floats, float]:
            spread = spread_of(points, own)
            rows[kind].append(spread.rows)
            return spread.mean, spread.weight

        # Near copies would vouch for one another, so they are one photo to the probes.
        places = defaultdict[int, list[int]](list)
        for place, photo in enumerate(photos.tolist()):
            if photo >= 0:
                places[photo].append(place)
        others = [(views[at, 0], float(weights[at])) for at in np.flatnonzero(photos < 0)]
        freedom = -1.0
        if places:
            means, own = zip(
                *(joined(COPY, views[at, 0], weights[at]) for at in places.values()), strict=True
            )
            others.append(joined(PHOTO, np.stack(means), own))
            freedom = sum(own) * (1 - 1 / len(own))
        means, own = zip(*others, strict=True)
        mean, weight = joined(COPY, np.stack(means), own)

        if (count := views.shape[1]) > 1:
            # Views that the user asked for count in a class of any size.
            kind, shared_by = (COPY, count) if self._design.settings.views else (CROP, count - 1)
            for own_views, own_weight in zip(views, weights, strict=True):
                joined(kind, own_views, [own_weight / shared_by] * count)
        by_kind = [np.concatenate(rows[kind]) for kind in KINDS]
        exact = self._design.is_exact
        return Summary.of(weight, freedom, mean, by_kind, rng, exact=exact, most_rows=most_rows)
