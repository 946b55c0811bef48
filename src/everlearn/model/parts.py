"""Parts: what one task taught one class, kept apart so that it can be taken back.

A part's rows are mixtures of its photos' differences from their mean, whose outer products sum to
its scatter. They depend on that scatter alone, so no photo can be read from a part of three or
more. Each row is as good as another, so dropping some and scaling up the rest adds no bias.
"""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from everlearn.model.arrays import Arrays, Floats, Int8Rows, require_array
from everlearn.model.history import Cell
from everlearn.model.places import Places, PlacesRecord, read_places, write_places

PHOTO, COPY, CROP = KINDS = range(3)
"""The kinds of row. A `PHOTO` row can stand in for a photo that was held out. A `COPY` row cannot,
as it is of near copies or the like. A `CROP` row is of the differences among one photo's views."""
# A class of fewer photos than the first number is made up to about the second with crops.
FEW_PHOTOS, CLASS_VIEWS = 14, 20
MOST_CROP_ROWS = 12
MIXED_AT_A_TIME = 256

AffineMaps = Mapping[str, tuple[Floats, Floats]]
"""For each head whose features have changed, the matrix and the shift that they changed by."""


class Summary(NamedTuple):
    """What one head keeps of a part's photos."""

    photos: float
    """Near copies count as less than one each."""
    freedom: float
    """The degrees of freedom that its `PHOTO` rows stand for. It is -1 if it has only copies."""
    mean: Floats
    rows: NDArray[Any]
    """[K, F], in int8 or, where they must be exact, in float32."""
    scales: Floats
    kinds: NDArray[np.uint8]

    @classmethod
    def of(
        cls,
        photos: float,
        freedom: float,
        mean: Floats,
        rows: Sequence[Floats],
        rng: np.random.Generator,
        *,
        exact: bool,
        most_rows: int,
    ) -> "Summary":
        """`rows` has those of each kind, unmixed. Unless exact, at most so many of each stay."""
        caps = {PHOTO: most_rows, COPY: most_rows, CROP: min(most_rows, MOST_CROP_ROWS)}
        mixed = [_mixed(rows[kind], None if exact else caps[kind], rng) for kind in KINDS]
        kinds = np.repeat(KINDS, list(map(len, mixed))).astype(np.uint8)
        return cls(photos, freedom, mean, *_stored(np.concatenate(mixed), exact=exact), kinds)

    @property
    def is_exact(self) -> bool:
        return bool(self.rows.dtype == np.float32)

    @property
    def nbytes(self) -> int:
        return self.mean.nbytes + self.rows.nbytes

    def rows_of(self, kind: int) -> Floats:
        own = np.flatnonzero(self.kinds == kind)
        return self.rows[own] * self.scales[own, None]

    def with_fewer_rows(self, caps: Sequence[int]) -> "Summary":
        """With at most so many of each kind."""
        counts = np.bincount(self.kinds, minlength=len(KINDS))
        if self.is_exact or (counts <= caps).all():
            return self
        kept = np.minimum(counts, caps)
        rows = np.concatenate([np.flatnonzero(self.kinds == kind)[: kept[kind]] for kind in KINDS])
        kinds = self.kinds[rows]
        scales = self.scales[rows] * np.sqrt(counts[kinds] / kept[kinds], dtype=np.float32)
        return self._replace(rows=self.rows[rows], scales=scales, kinds=kinds)

    def mapped(self, matrix: Floats, shift: Floats) -> "Summary":
        """As it would be if every feature vector f had been f·matrix + shift."""
        rows, scales = _stored((self.rows * self.scales[:, None]) @ matrix, exact=self.is_exact)
        return self._replace(mean=self.mean @ matrix + shift, rows=rows, scales=scales)


class Spread(NamedTuple):
    weight: float
    mean: Floats
    rows: Floats
    """One fewer than the points. Their outer products sum to the points' weighted scatter."""


def spread_of(points: Floats, weights: Sequence[float] | Floats) -> Spread:
    """By Helmert's contrasts: each point's difference from the mean of those before it."""
    own = np.asarray(weights, np.float32)[:, None]
    so_far = own.cumsum(axis=0)
    shifts = points - points[0]
    means = (shifts * own).cumsum(axis=0) / so_far
    rows = (shifts[1:] - means[:-1]) * np.sqrt(own[1:] * so_far[:-1] / so_far[1:])
    return Spread(float(so_far[-1, 0]), points[0] + means[-1], rows)


def pooled(summaries: Sequence[Summary], most_rows: int, rng: np.random.Generator) -> Summary:
    """One summary of all their photos."""
    if len(summaries) == 1:
        return summaries[0]
    between = spread_of(np.stack([at.mean for at in summaries]), [at.photos for at in summaries])
    rows = [np.concatenate([each.rows_of(kind) for each in summaries]) for kind in KINDS]
    rows[PHOTO] = np.concatenate([rows[PHOTO], between.rows])
    freedom = sum(each.freedom for each in summaries) + len(between.rows)
    exact = summaries[0].is_exact
    return Summary.of(
        between.weight, freedom, between.mean, rows, rng, exact=exact, most_rows=most_rows
    )


def _mixed(rows: Floats, most: int | None, rng: np.random.Generator) -> Floats:
    """At most so many mixtures of the rows or, with None, as many as it takes to be exact."""
    if most is None and len(rows) > rows.shape[1]:
        rows = np.asarray(np.linalg.qr(rows, mode="r"))  # as many rows as features are enough
    mixed = np.empty_like(rows)
    blocks = math.ceil(len(rows) / MIXED_AT_A_TIME)
    for first in range(blocks):
        block = rows[first::blocks]
        # They are turned to lie as near as they can to random directions. Any other rows with
        # the same scatter would end up the same, and a small change in them stays small.
        directions = rng.standard_normal(block.shape[::-1], np.float32)
        left, _, right = np.linalg.svd(np.nan_to_num(block @ directions))
        mixed[first::blocks] = (left @ right).T @ block
    if most is None or len(rows) <= most:
        return mixed
    return mixed[:most] * (len(rows) / most) ** 0.5


def _stored(rows: Floats, *, exact: bool) -> tuple[NDArray[Any], Floats]:
    return (rows, np.ones(len(rows), np.float32)) if exact else Int8Rows.of(rows)


@dataclass(frozen=True, eq=False)
class Part:
    cells: list[Cell]
    """One, unless old parts were pooled."""
    images: int
    hashes: NDArray[np.int64]
    """[images, 2], in the order of its cells. Files of format 1 kept none."""
    summaries: Mapping[str, Summary]
    """By the name of each statistics head."""
    traces: Sequence[Cell] = ()
    """Cells that were pooled in it, but that it no longer stands for."""
    places: Places | None = None
    """Only if its photos are frames of a fixed camera."""

    @property
    def record(self) -> "PartRecord":
        heads = {head: (at.photos, at.freedom, len(at.rows)) for head, at in self.summaries.items()}
        places = self.places.record if self.places else None
        return PartRecord(
            self.cells, self.images, len(self.hashes), heads, list(self.traces), places
        )

    def mapped(self, maps: AffineMaps) -> "Part":
        if not maps:
            return self
        own = self.summaries.items()
        summaries = {head: at.mapped(*maps[head]) if head in maps else at for head, at in own}
        return replace(self, summaries=summaries)

    def copy(self) -> "Part":
        """It holds on to no larger array, as one that was read from a model does."""
        summaries = {
            head: Summary._make(map(copy.copy, each)) for head, each in self.summaries.items()
        }
        places = copy.deepcopy(self.places)
        return replace(self, hashes=self.hashes.copy(), summaries=summaries, places=places)


class PartRecord(Struct, frozen=True, gc=False, array_like=True):
    """A part without its arrays."""

    cells: list[Cell]
    images: int
    hashes: int
    heads: dict[str, tuple[float, float, int]]
    """Each summary's `photos`, its `freedom`, and its number of rows."""
    traces: list[Cell]
    places: PlacesRecord | None


def write_parts(
    parts: Sequence[Part], prefix: str
) -> tuple[list[PartRecord], dict[str, NDArray[Any]]]:
    """The parts' arrays are joined, so that a file has only a few."""
    records = [part.record for part in parts]
    if not parts:
        return records, {}
    arrays: dict[str, NDArray[Any]] = {
        f"{prefix}hashes": np.concatenate([at.hashes for at in parts])
    }
    for head in {head for part in parts for head in part.summaries}:
        summaries = [part.summaries[head] for part in parts if head in part.summaries]
        arrays[f"{prefix}{head}.means"] = np.stack([each.mean for each in summaries])
        arrays[f"{prefix}{head}.rows"] = np.concatenate([each.rows for each in summaries])
        arrays[f"{prefix}{head}.scales"] = np.concatenate([each.scales for each in summaries])
        arrays[f"{prefix}{head}.kinds"] = np.concatenate([each.kinds for each in summaries])
    places = [part.places for part in parts if part.places]
    return records, arrays | write_places(places, f"{prefix}places.")


def read_parts(records: Sequence[PartRecord], arrays: Arrays, prefix: str) -> list[Part]:
    """Their arrays are views of the given ones. Raises ValueError or KeyError unless those fit."""
    _check_parts(records, arrays, prefix)
    parts = []
    with_places = [record.places for record in records if record.places]
    all_places = iter(read_places(with_places, arrays, f"{prefix}places."))
    hashes_read = 0
    read_so_far: dict[str, tuple[int, int]] = {}  # each head's means and rows
    for record in records:
        summaries = {}
        for head, (photos, freedom, row_count) in record.heads.items():
            place, first_row = read_so_far.get(head, (0, 0))
            read_so_far[head] = place + 1, first_row + row_count
            own = slice(first_row, first_row + row_count)
            rows = (arrays[f"{prefix}{head}.{name}"][own] for name in ("rows", "scales", "kinds"))
            summaries[head] = Summary(
                photos, freedom, arrays[f"{prefix}{head}.means"][place], *rows
            )
        hashes = arrays[f"{prefix}hashes"][hashes_read : hashes_read + record.hashes]
        hashes_read += record.hashes
        places = next(all_places) if record.places else None
        parts.append(Part(record.cells, record.images, hashes, summaries, record.traces, places))
    return parts


def _check_parts(records: Sequence[PartRecord], arrays: Arrays, prefix: str) -> None:
    if not records:
        return
    require_array(arrays, f"{prefix}hashes", (sum(each.hashes for each in records), 2), ["int64"])
    for head in {head for record in records for head in record.heads}:
        own = [record.heads[head] for record in records if head in record.heads]
        if not all(photos > 0 and rows >= 0 for photos, _, rows in own):
            raise ValueError("a part has an impossible count")
        rows = sum(rows for _, _, rows in own)
        features = arrays[f"{prefix}{head}.means"].shape[-1:]
        require_array(arrays, f"{prefix}{head}.means", (len(own), *features))
        require_array(arrays, f"{prefix}{head}.rows", (rows, *features), ["int8", "float32"])
        require_array(arrays, f"{prefix}{head}.scales", (rows,))
        require_array(arrays, f"{prefix}{head}.kinds", (rows,), ["uint8"])
