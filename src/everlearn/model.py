"""A model as its file holds it: a card, named arrays, and the way back from its last change.

It needs neither torch nor a backbone, so any model can be renamed or undone anywhere.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from everlearn.card import Card
from everlearn.errors import NOT_FINITE, EverlearnError, require
from everlearn.names import class_name, known_name, known_names, require_no_twins

Arrays = Mapping[str, NDArray[Any]]

HASHES = "taught.hashes"
"""[images, 3]: the class and the two hashes of each image that class statistics have counted."""

ONE_A_CLASS = ("head.counts", "head.bias")


def is_finite(array: NDArray[Any]) -> bool:
    """By its extremes, since `isfinite` makes a copy as large as the array."""
    return not array.size or bool(np.isfinite([array.min(), array.max()]).all())


@dataclass(frozen=True)
class UndoRecord:
    change: str
    """What `undo` would take back, in words."""
    card: Card
    shared: dict[str, tuple[int, int]]
    """For an array: an axis, and how many leading slices along it are the same today."""


@dataclass(frozen=True)
class Undo:
    """The model before its last change, stored as what it does not share with today's."""

    record: UndoRecord
    rests: Arrays
    """What follows the shared slices."""

    @classmethod
    def of(cls, change: str, card: Card, *, before: Arrays, after: Arrays) -> "Undo":
        shared, rests = {}, dict(before)
        for name, old in before.items():
            new = after.get(name)
            if new is None or not old.size or not old.ndim:
                continue
            axis, *others = np.flatnonzero(np.not_equal(old.shape, new.shape)).tolist() or [0]
            if not others:
                same = map(np.array_equal, np.moveaxis(old, axis, 0), np.moveaxis(new, axis, 0))
                shared[name] = axis, (count := sum(takewhile(bool, same)))
                rests[name] = np.split(old, [count], axis)[1].copy() if count else old
        return cls(UndoRecord(change, card, shared), rests)

    def arrays(self, today: Arrays) -> Arrays:
        """Those from before. Raises ValueError if the copy does not fit today's."""
        arrays = dict(self.rests)
        try:
            for name, (axis, count) in self.record.shared.items():
                start = np.split(today[name], [count], axis)[0]
                arrays[name] = np.concatenate([start, arrays[name]], axis)
        except LookupError as error:
            raise ValueError(f"tensor {name} does not fit") from error
        return arrays


@dataclass(frozen=True)
class Model:
    """It never changes: each change gives another, which shares the arrays that it can."""

    card: Card
    arrays: Arrays
    undo: Undo | None = None

    @property
    def hashes(self) -> NDArray[np.int64]:
        return self.arrays.get(HASHES, np.zeros((0, 3), np.int64))

    def changed(self, change: str, card: Card, arrays: Arrays) -> "Model":
        """The model after a change, able to take it back."""
        if not all(map(is_finite, arrays.values())):
            raise EverlearnError(NOT_FINITE)
        return Model(card, arrays, Undo.of(change, self.card, before=self.arrays, after=arrays))

    def renamed(self, old: str | int, new: str | int) -> "Model":
        classes = self.card.classes
        old, new = known_name(old, classes), class_name(new)
        if new in classes:
            raise EverlearnError(f"There is already a class {new!r}. Choose another name.")
        require_no_twins([new], (name for name in classes if name != old))
        return self.changed(f"renaming {old} to {new}", self.card.renamed(old, new), self.arrays)

    def without(
        self, classes: object, keep: Callable[[list[int]], Arrays], *, purge: bool
    ) -> "Model":
        """With a class forgotten, or several. `keep` gives the arrays of the classes that stay."""
        gone = known_names(classes, self.card.classes)
        require(bool(gone) or purge, "Name at least one class to forget.")
        model = self
        if gone:
            kept = [at for at, name in enumerate(self.card.classes) if name not in gone]
            arrays = dict(keep(kept))
            if HASHES in self.arrays:
                arrays[HASHES] = hashes = self.hashes[np.isin(self.hashes[:, 0], kept)]
                hashes[:, 0] = np.searchsorted(kept, hashes[:, 0])
            change = f"forgetting {', '.join(sorted(gone))}"
            model = self.changed(change, self.card.without(gone), arrays)
        return Model(model.card.purged(), model.arrays) if purge else model

    @property
    def last_change(self) -> str | None:
        """What `undone` would take back."""
        return None if self.undo is None else self.undo.record.change

    def undone(self) -> "Model":
        if self.undo is None:
            raise EverlearnError("There is nothing to undo: only the last change is kept, once.")
        card = replace(self.undo.record.card, backbone=self.card.backbone)  # which may have moved
        try:
            arrays = self.undo.arrays(self.arrays)
            # As far as can be told with no backbone, since the command saves this unopened.
            for name, array in arrays.items():
                wrong_rows = name.endswith(ONE_A_CLASS) and array.shape != (len(card.classes),)
                if wrong_rows or not is_finite(array):
                    raise ValueError(f"tensor {name} does not fit")
        except ValueError as error:
            raise damaged_undo(error) from error
        return Model(card, arrays)


def damaged_undo(error: Exception) -> EverlearnError:
    return EverlearnError(f"The undo copy is damaged ({error}). `forget --purge` drops it.")
