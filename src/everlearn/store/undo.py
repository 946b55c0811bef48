"""The model as it was before its last change, stored as what it does not share with today's."""

from dataclasses import dataclass

import numpy as np

from everlearn.store.card import Card
from everlearn.store.sealed import Arrays


@dataclass(frozen=True)
class UndoRecord:
    change: str
    """What `undo` would take back, in words."""
    card: Card
    shared: dict[str, tuple[int, int]]
    """For a tensor: an axis, and how many leading slices along it are the same today."""


@dataclass(frozen=True)
class Undo:
    record: UndoRecord
    rests: Arrays
    """What follows the shared slices."""

    @classmethod
    def of(cls, change: str, card: Card, before: Arrays, after: Arrays) -> "Undo":
        shared, rests = {}, dict(before)
        for name, old in before.items():
            new = after.get(name)
            if new is None or not old.size or not old.ndim:
                continue
            axis, *others = np.flatnonzero(np.not_equal(old.shape, new.shape)).tolist() or [0]
            if not others:
                pairs = zip(np.moveaxis(old, axis, 0), np.moveaxis(new, axis, 0), strict=False)
                same = [np.array_equal(*pair) for pair in pairs]
                shared[name] = axis, (count := [*same, False].index(False))
                rests[name] = np.split(old, [count], axis)[1].copy() if count else old
        return cls(UndoRecord(change, card, shared), rests)

    def arrays(self, today: Arrays) -> Arrays:
        """The tensors from before. Raises ValueError if the copy does not fit today's."""
        arrays = dict(self.rests)
        try:
            for name, (axis, count) in self.record.shared.items():
                start = np.split(today[name], [count], axis)[0]
                arrays[name] = np.concatenate([start, arrays[name]], axis)
        except LookupError as error:
            raise ValueError(f"tensor {name} does not fit") from error
        return arrays
