"""A model as its file holds it: a card, named arrays, and snapshots of its earlier states.

It needs neither torch nor a backbone, so any model can be renamed or undone anywhere.
"""

import hashlib
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from everlearn.errors import NOT_FINITE, EverlearnError, require
from everlearn.model.card import BackboneRecord, Card
from everlearn.model.history import (
    CalibrateEntry,
    EntryHeader,
    MergeEntry,
    next_header,
    task_records,
    version_of,
)
from everlearn.names import known_name, known_names, new_name, require_no_twins
from everlearn.results import ModelInfo

Floats = NDArray[np.float32]
Arrays = Mapping[str, NDArray[Any]]

HASHES = "taught.hashes"
"""[images, 3]: the class and the two hashes of each image that class statistics have counted."""

ONE_A_CLASS = ("head.counts", "head.bias")
"""The endings of the arrays that have one number for each class."""


def is_finite(array: NDArray[Any]) -> bool:
    """It goes by the extremes, since `isfinite` makes a copy as large as the array."""
    return not array.size or bool(np.isfinite([array.min(), array.max()]).all())


def digest_of(arrays: Arrays) -> str:
    digest = hashlib.sha256()
    for name in sorted(arrays):
        digest.update(arrays[name].ravel().data)
    return digest.hexdigest()


@dataclass(frozen=True)
class SnapshotRecord:
    change: str
    """The change that came next, in words."""
    card: Card
    """Its history has only what follows the `shared_entries`."""
    shared_entries: int
    shared: dict[str, tuple[int, int]]
    """For an array: an axis, and how many leading slices along it are the same today."""


@dataclass(frozen=True)
class Snapshot:
    """An earlier state of a model, stored as what it does not share with today's."""

    record: SnapshotRecord
    rests: Arrays
    """What follows the shared slices."""

    @classmethod
    def of(cls, change: str, earlier: "Model", *, card: Card, arrays: Arrays) -> "Snapshot":
        """`card` and `arrays` are today's."""
        before, after, history = earlier.arrays, arrays, earlier.card.history
        entries = sum(takewhile(bool, map(operator.eq, history, card.history)))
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
        card = replace(earlier.card, history=history[entries:])
        return cls(SnapshotRecord(change, card, entries, shared), rests)

    def card(self, today: Card) -> Card:
        own = self.record.card
        history = today.history[: self.record.shared_entries] + own.history
        return replace(own, history=history, backbone=today.backbone)  # which may have moved

    def restored(self, today: "Model") -> "Model":
        """Raises ValueError if it does not fit today's, as far as can be told with no backbone."""
        card, arrays = self.card(today.card), dict(self.rests)
        try:
            for name, (axis, count) in self.record.shared.items():
                start = np.split(today.arrays[name], [count], axis)[0]
                arrays[name] = (
                    np.concatenate([start, arrays[name]], axis) if count else arrays[name]
                )
        except LookupError as error:
            raise ValueError(f"tensor {name} does not fit") from error
        for name, array in arrays.items():
            wrong_rows = name.endswith(ONE_A_CLASS) and array.shape != (len(card.classes),)
            if wrong_rows or not is_finite(array):
                raise ValueError(f"tensor {name} does not fit")
        return Model(card, arrays)


@dataclass(frozen=True)
class Model:
    """It never changes: each change gives another, which shares the arrays that it can."""

    card: Card
    arrays: Arrays
    undo: Snapshot | None = None
    base: Snapshot | None = None
    """The model as its last merge left it, once it has changed. The next merge subtracts this."""

    @property
    def hashes(self) -> NDArray[np.int64]:
        return self.arrays.get(HASHES, np.zeros((0, 3), np.int64))

    @property
    def is_fresh_merge(self) -> bool:
        return bool(self.card.history) and isinstance(self.card.history[-1], MergeEntry)

    def with_backbone(self, record: BackboneRecord) -> "Model":
        """The same model, whose backbone is now found elsewhere."""
        return replace(self, card=replace(self.card, backbone=record))

    def info(self) -> ModelInfo:
        card = self.card
        return ModelInfo(
            version=card.version,
            method=card.method,
            backbone=card.backbone.name,
            backbone_sha256=card.backbone.sha256,
            size=card.preprocessing.size,
            range=card.preprocessing.range,
            region=card.preprocessing.region,
            precision=card.precision,
            settings=dict(card.settings),
            classes=list(card.classes),
            images=card.images,
            tasks=card.tasks,
            history=task_records(card.history, card.names),
            undo=self.last_change,
        )

    def taught(
        self, card: Card, arrays: Arrays, images: Mapping[str, int], **facts: Any
    ) -> "Model":
        """The model after a task. `card` is today's, with any preprocessing that the task set."""
        header = self._header(arrays, "task", images)
        change = f"learning task {card.tasks + 1}"
        return self._changed(change, card.taught(header, images, **facts), arrays)

    def calibrated(self, arrays: Arrays, *, rate: float, images: int) -> "Model":
        entry = CalibrateEntry(rate=rate, images=images, **self._header(arrays, "calibrate"))
        return self._changed("calibrating", self.card.recording(entry), arrays)

    def renamed(self, old: str | int, new: str | int) -> "Model":
        classes = self.card.classes
        old, new = known_name(old, classes), new_name(new)
        if new in classes:
            raise EverlearnError(
                f"There is already a class {new!r}. Choose another name, or join them by --merge."
            )
        require_no_twins([new], (name for name in classes if name != old))
        card = self.card.renamed(self._header({}, "rename", old, new), old, new)
        return self._changed(f"renaming {old} to {new}", card, self.arrays)

    def joined(self, old: str, new: str, arrays: Arrays) -> "Model":
        """`arrays` have the images of `old` in the class `new`."""
        card = self.card.renamed(self._header({}, "join", old, new), old, new)
        return self._changed(f"joining {old} to {new}", card, arrays)

    def without(
        self, classes: object, keep: Callable[[list[int]], Arrays], *, purge: bool
    ) -> "Model":
        """The model with classes forgotten. `keep` gives the arrays of the classes that stay."""
        gone = known_names(classes, self.card.classes)
        require(bool(gone) or purge, "Name at least one class to forget.")
        model = self
        if gone:
            kept = [at for at, name in enumerate(self.card.classes) if name not in gone]
            arrays = dict(keep(kept))
            if HASHES in self.arrays:
                hashes = self.hashes[np.isin(self.hashes[:, 0], kept)]
                hashes[:, 0] = np.searchsorted(kept, hashes[:, 0])  # the classes are renumbered
                arrays[HASHES] = hashes
            card = self.card.without(self._header({}, "forget", kept), gone)
            model = self._changed(f"forgetting {', '.join(sorted(gone))}", card, arrays)
        return model.purged() if purge else model

    def purged(self) -> "Model":
        return Model(self.card.purged(self._header({}, "purge")), self.arrays)

    @property
    def last_change(self) -> str | None:
        """What `undone` would take back."""
        return None if self.undo is None else self.undo.record.change

    def undone(self) -> "Model":
        if self.undo is None:
            raise EverlearnError(
                "There is nothing to undo: only the last change is kept, once, and never a merge."
            )
        try:
            model = self.undo.restored(self)
        except ValueError as error:
            raise damaged_undo(error) from error
        return model if model.is_fresh_merge else replace(model, base=self.base)

    def _header(self, arrays: Arrays, *change: object) -> EntryHeader:
        """The same change, with the same result, makes the same version on any device."""
        version = version_of(self.card.version, change, digest_of(arrays))
        return next_header(self.card.history, version)

    def _changed(self, change: str, card: Card, arrays: Arrays) -> "Model":
        """The model after a change, able to take it back."""
        if not all(map(is_finite, arrays.values())):
            raise EverlearnError(NOT_FINITE)
        # The base shares no array with today's, so that it holds through all later changes.
        base = Snapshot.of(change, self, card=card, arrays={}) if self.is_fresh_merge else self.base
        return Model(card, arrays, Snapshot.of(change, self, card=card, arrays=arrays), base)


def damaged_undo(error: Exception) -> EverlearnError:
    return EverlearnError(f"The undo copy is damaged ({error}). `forget --purge` drops it.")
