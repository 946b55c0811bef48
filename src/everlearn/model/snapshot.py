"""The undo copy of a change that altered trained arrays, which no history could bring back."""

import operator
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from everlearn.errors import EverlearnError
from everlearn.model.arrays import FITTED, Arrays, is_finite, without
from everlearn.model.card import Card
from everlearn.model.migration.inherited import InheritedRecord
from everlearn.model.parts import PartRecord

Shared = dict[str, tuple[int, int]]
"""For an array: an axis, and how many leading slices along it are the same today."""


class Packed(NamedTuple):
    """A model whose parts are laid out as its file has them: in records, and a few large arrays."""

    card: Card
    parts: list[PartRecord]
    inherited: list[InheritedRecord]
    arrays: Arrays


@dataclass(frozen=True)
class SnapshotRecord:
    change: str
    """The change that came next, in words."""
    card: Card
    """Its history has only what follows the `shared_entries`."""
    parts: list[PartRecord]
    inherited: list[InheritedRecord]
    shared_entries: int
    shared: Shared


@dataclass(frozen=True)
class Snapshot:
    """An earlier state of a model, stored as what it does not share with today's."""

    record: SnapshotRecord
    rests: Arrays
    """What follows the shared slices."""

    @classmethod
    def of(cls, change: str, earlier: Packed, today: Packed) -> "Snapshot":
        card = earlier.card
        entries = sum(takewhile(bool, map(operator.eq, card.history, today.card.history)))
        shared = {}
        rests = without(earlier.arrays, FITTED)
        for name, old in list(rests.items()):
            new = today.arrays.get(name)
            if new is None or not old.size or not old.ndim:
                continue
            axis, *others = np.flatnonzero(np.not_equal(old.shape, new.shape)).tolist() or [0]
            if not others:
                count = _equal_slices(np.moveaxis(old, axis, 0), np.moveaxis(new, axis, 0))
                shared[name] = axis, count
                rests[name] = np.split(old, [count], axis)[1].copy() if count else old
        card = replace(card, history=card.history[entries:])
        return cls(
            SnapshotRecord(change, card, earlier.parts, earlier.inherited, entries, shared), rests
        )

    def restored(self, today: Packed) -> Packed:
        """Raises ValueError if it does not fit today's, as far as can be told with no backbone."""
        record = self.record
        history = today.card.history[: record.shared_entries] + record.card.history
        card = replace(
            record.card, history=history, backbone=today.card.backbone
        )  # it may have moved
        arrays = expanded(self.rests, record.shared, today.arrays)
        if "head.bias" in arrays and arrays["head.bias"].shape != (len(card.images),):
            raise ValueError("tensor head.bias does not fit")
        return Packed(card, record.parts, record.inherited, arrays)


def expanded(rests: Arrays, shared: Shared, today: Arrays) -> Arrays:
    """A snapshot's whole arrays. Raises ValueError if they do not fit today's."""
    arrays = dict(rests)
    for name, (axis, count) in shared.items():
        try:
            start = np.split(today[name], [count], axis)[0]
            arrays[name] = np.concatenate([start, arrays[name]], axis) if count else arrays[name]
        except LookupError as error:
            raise ValueError(f"tensor {name} does not fit") from error
    for name, array in arrays.items():
        if not is_finite(array):
            raise ValueError(f"tensor {name} is not finite")
    return arrays


def _equal_slices(old: NDArray[Any], new: NDArray[Any]) -> int:
    """How many leading slices along the first axis are the same."""
    if old is new or np.array_equal(old, new[: len(old)]):
        return len(old)
    return sum(takewhile(bool, map(np.array_equal, old, new)))


def damaged_undo(error: Exception) -> EverlearnError:
    return EverlearnError(f"The undo copy is damaged ({error}). `forget --purge` drops it.")
