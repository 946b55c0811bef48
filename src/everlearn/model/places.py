"""What a part keeps of a fixed camera's frames: how each place in the frame looked.

A *place* is a few neighbouring patches, and there are G of them. A *look* is a mean for each place,
over frames that were in about the same light.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from everlearn.model.arrays import Arrays, Floats, Int8Rows, require_array

# A model of more classes goes by whole frames alone, since a look takes as much as 16 photos' rows.
MOST_CLASSES = 32
# A model keeps so many looks, or else one part's for each class.
MOST_LOOKS, LOOKS_A_PART = 64, 3

PlacesRecord = tuple[list[int], int]
"""The frames in each look, and the number of rows."""


class Places(NamedTuple):
    frames: list[int]
    """How many each look is the mean of."""
    looks: Int8Rows
    """[looks, G, D]"""
    rows: Int8Rows
    """[R, D]. Their outer products sum to most of the covariance of a place around its look."""
    variances: Floats
    """[2, G]. First, how each place varied as it was taught. Second, how it varies in any light,
    in the directions that the rows do not excuse. The second's mean is the covariance's trace."""

    @property
    def record(self) -> PlacesRecord:
        return self.frames, len(self.rows.levels)

    @property
    def arrays(self) -> dict[str, NDArray[Any]]:
        return {
            "looks": self.looks.levels,
            "look_scales": self.looks.scales,
            "rows": self.rows.levels,
            "row_scales": self.rows.scales,
            "variances": self.variances[None],
        }


def write_places(some: Sequence[Places], prefix: str) -> dict[str, NDArray[Any]]:
    names = some[0].arrays if some else ()
    return {prefix + name: np.concatenate([each.arrays[name] for each in some]) for name in names}


def read_places(records: Sequence[PlacesRecord], arrays: Arrays, prefix: str) -> list[Places]:
    """Raises ValueError or KeyError unless the arrays fit."""
    if not records:
        return []
    if not all(frames and min(frames) > 0 and rows >= 0 for frames, rows in records):
        raise ValueError("a part has an impossible count")
    _, places, width = arrays[f"{prefix}looks"].shape

    def split(name: str, sizes: list[int], *shape: int, kind: str = "float32") -> list[Any]:
        whole = require_array(arrays, prefix + name, (sum(sizes), *shape), [kind])
        return np.split(whole, np.cumsum(sizes)[:-1])

    frames = [own for own, _ in records]
    looks, rows = list(map(len, frames)), [count for _, count in records]
    look_levels = split("looks", looks, places, width, kind="int8")
    all_looks = map(Int8Rows, look_levels, split("look_scales", looks, places))
    all_rows = map(Int8Rows, split("rows", rows, width, kind="int8"), split("row_scales", rows))
    variances = require_array(arrays, f"{prefix}variances", (len(records), 2, places))
    return list(map(Places, frames, all_looks, all_rows, variances))


def needless(some: Sequence[Places], classes: Sequence[Hashable | None]) -> set[int]:
    """Which of these must go to keep within `MOST_LOOKS`.

    First go those that were taken back, whose class is None. Then go the ones that are most like
    another of their class, which keeps its night and its snow, and loses its tenth sunny morning.
    """
    allowed = max(MOST_LOOKS, LOOKS_A_PART * len(set(classes) - {None}))
    if sum(len(each.frames) for each in some) <= allowed:
        return set()
    owners = np.repeat(range(len(some)), [len(each.frames) for each in some])
    frames = np.concatenate([each.frames for each in some])
    looks = np.concatenate([each.looks.values for each in some]).reshape(len(owners), -1)
    products = looks @ looks.T
    distances = products.diagonal() + products.diagonal()[:, None] - 2 * products
    group = np.array([classes.index(each) for each in classes])[owners]
    distances[(group[:, None] != group) | (owners[:, None] == owners)] = 1e9  # a class's last stays

    gone: set[int] = set()
    while (left := ~np.isin(owners, list(gone))).sum() > allowed:
        losses = np.bincount(owners, frames * distances[:, left].min(axis=1))
        losses[[each is None for each in classes]] = -np.inf
        losses[list(gone)] = np.inf
        gone.add(int(losses.argmin()))
    return gone
