"""Statistics that came from a file of format 1 or 2.

Those formats summed all tasks into one scatter. So a class comes as one part with a mean and no
rows, beside a scatter that cannot be split. Having no rows to hold out, such a class keeps the
histogram of distances that its limit of "unknown" came from.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from everlearn.model.arrays import (
    Arrays,
    Floats,
    from_upper_triangle,
    require_array,
    upper_triangle,
)
from everlearn.model.history import Cell
from everlearn.model.parts import AffineMaps, Part, PartRecord, Summary, read_parts, write_parts

INHERITED = "inherited."
BINS, TEMPERATURES = 64, 81
NO_COSINE = -1


class InheritedHead(NamedTuple):
    """A model file names the arrays by these fields."""

    scatter: Floats
    """The upper triangle of one around the parts' means. Forgotten classes are in it too."""
    images: Floats
    """How many are in the scatter."""
    distances: Floats
    """[parts, BINS]"""
    losses: Floats
    """[TEMPERATURES], the log-loss of held-out images."""
    least_cosine: Floats
    """Format 1 had no histograms, and called less similar images unknown. Or `NO_COSINE`."""


class InheritedRecord(Struct, frozen=True):
    """An `Inherited` without its arrays."""

    tasks: list[str]
    parts: list[PartRecord]
    heads: list[str]
    lead: float


@dataclass(frozen=True)
class Inherited:
    """All of an old model's statistics, at one moment of its life."""

    tasks: Sequence[str]
    """Those that are in the scatter."""
    parts: Sequence[Part]
    heads: Mapping[str, InheritedHead]
    lead: float
    """That of any prompts on trial."""

    @property
    def record(self) -> InheritedRecord:
        parts = [part.record for part in self.parts]
        return InheritedRecord(list(self.tasks), parts, list(self.heads), self.lead)

    def arrays(self, place: int) -> Arrays:
        prefix = f"{INHERITED}{place}."
        arrays = write_parts(self.parts, prefix)[1]
        for name, head in self.heads.items():
            arrays |= {f"{prefix}{name}.{field}": each for field, each in head._asdict().items()}
        return arrays

    @classmethod
    def read(cls, record: InheritedRecord, arrays: Arrays, place: int) -> "Inherited":
        """Raises ValueError or KeyError unless the arrays are those of this record."""
        prefix = f"{INHERITED}{place}."
        heads = {}
        for name in record.heads:
            side = int((2 * arrays[f"{prefix}{name}.scatter"].size) ** 0.5)
            shapes = [(side * (side + 1) // 2,), (), (len(record.parts), BINS), (TEMPERATURES,), ()]
            heads[name] = InheritedHead._make(
                require_array(arrays, f"{prefix}{name}.{field}", shape)
                for field, shape in zip(InheritedHead._fields, shapes, strict=True)
            )
        return cls(record.tasks, read_parts(record.parts, arrays, prefix), heads, record.lead)

    def without_cells(self, cells: set[Cell]) -> "Inherited":
        kept = [at for at, part in enumerate(self.parts) if cells.isdisjoint(part.cells)]
        heads = {name: at._replace(distances=at.distances[kept]) for name, at in self.heads.items()}
        return replace(self, parts=[self.parts[at] for at in kept], heads=heads)

    def mapped(self, maps: AffineMaps) -> "Inherited":
        heads = dict(self.heads)
        for name in heads.keys() & maps.keys():
            matrix = maps[name][0]
            scatter = matrix.T @ from_upper_triangle(heads[name].scatter, symmetric=True) @ matrix
            heads[name] = heads[name]._replace(scatter=upper_triangle(scatter))
        return replace(self, parts=[part.mapped(maps) for part in self.parts], heads=heads)


def mean_alone(photos: float, mean: Floats) -> Summary:
    no_rows = np.zeros((0, len(mean)), np.int8)
    return Summary(photos, 0, mean, no_rows, np.zeros(0, np.float32), np.zeros(0, np.uint8))
