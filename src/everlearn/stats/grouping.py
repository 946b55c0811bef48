"""Sorting unlabelled pictures into groups that probably show one thing."""

import numpy as np

from everlearn.model.arrays import Floats
from everlearn.stats.head import StatisticsHead, length_of

# Groups join while the mean cosine between them is above this. With more, fewer pictures stray into
# another thing's group, and a thing is split into more groups.
ALIKE = 0.35


def directions_of(features: Floats, head: object) -> Floats:
    """[n, F] -> [n, F] at unit length, without the scene and the light that all of them share."""
    centre = features.mean(axis=0)
    if isinstance(head, StatisticsHead):
        # From their own mean alone, pictures that are all of one thing would point every way.
        centre = (centre + head.discriminant.means.mean(axis=0)) / 2
        shifts = (features - centre) @ head.discriminant.whitening
    else:
        shifts = features - centre
    return shifts / length_of(shifts)


def groups_of(directions: Floats) -> list[list[int]]:
    """Clustering with average linkage."""
    groups = [[number] for number in range(len(directions))]
    likeness = directions @ directions.T
    np.fill_diagonal(likeness, -np.inf)
    while likeness.max() > ALIKE:
        kept, joined = sorted(divmod(int(likeness.argmax()), len(groups)))
        sizes = len(groups[kept]), len(groups[joined])
        mean = np.average(likeness[[kept, joined]], axis=0, weights=sizes)
        likeness[kept] = likeness[:, kept] = mean
        likeness[joined] = likeness[:, joined] = -np.inf
        groups[kept], groups[joined] = sorted(groups[kept] + groups[joined]), []
    return list(filter(None, groups))
