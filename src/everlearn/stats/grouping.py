"""Sorting unlabelled pictures into groups that probably show one thing."""

import numpy as np

from everlearn.model.arrays import Floats
from everlearn.stats.head import StatisticsHead, length_of

# Groups join while the mean cosine between them is above this. With more, fewer pictures stray into
# another thing's group, and a thing is split into more groups.
ALIKE = 0.25
# Pictures are compared from a point between their own mean and that of the classes. At their own
# mean, pictures of one thing would point every way. At the classes', all of one answer point alike.
OWN_SHARE = 0.6


def directions_of(features: Floats, head: object) -> Floats:
    """For pictures that get one answer: [n, F] -> [n, F] at unit length, less what all share."""
    centre = features.mean(axis=0)
    if isinstance(head, StatisticsHead):
        centre = OWN_SHARE * centre + (1 - OWN_SHARE) * head.discriminant.means.mean(axis=0)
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
