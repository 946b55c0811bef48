"""A model as its file holds it: a card, arrays and parts. It needs no torch and no backbone."""

import copy
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from everlearn.model.arrays import FITTED, Arrays, from_upper_triangle, upper_triangle, without
from everlearn.model.assignment import Assignment
from everlearn.model.card import BackboneRecord, Card
from everlearn.model.history import Cell
from everlearn.model.migration.inherited import INHERITED, Inherited
from everlearn.model.parts import Part, read_parts, write_parts
from everlearn.model.snapshot import Packed, Snapshot

PARTS = "parts."


@dataclass(frozen=True)
class Model:
    """It never changes: each function in `changes.py` gives another."""

    card: Card
    arrays: Arrays
    """Those that were trained, and the cache of its fitted heads."""
    parts: Sequence[Part] = ()
    """All that it holds, oldest first, whether or not they count."""
    inherited: Sequence[Inherited] = ()
    """What it had when it was migrated, and then an earlier state of that."""
    undo: Snapshot | None = None

    @classmethod
    def of(
        cls,
        card: Card,
        arrays: Arrays,
        parts: Sequence[Part],
        inherited: Sequence[Inherited],
        assignment: Assignment | None = None,
    ) -> "Model":
        """The model with the classes that its history gives it. That may be worked out already."""
        assignment = assignment or Assignment(card.history)
        images = dict.fromkeys(assignment.classes, 0)
        if card.has_statistics:
            for name, part in counted_parts(assignment, parts, inherited):
                images[name] += part.images
        else:
            for key, count in assignment.images.items():
                if count:
                    images[str(assignment.names[key])] += count
        model = cls(replace(card, images=images), arrays, parts, inherited)
        vars(model)["assignment"] = assignment
        return model

    @classmethod
    def unpacked(cls, packed: Packed, undo: Snapshot | None = None) -> "Model":
        """Raises ValueError or KeyError unless the arrays are as the records say."""
        card, arrays = packed.card, packed.arrays
        parts = read_parts(packed.parts, arrays, PARTS)
        inherited = [Inherited.read(each, arrays, at) for at, each in enumerate(packed.inherited)]
        own = dict(without(arrays, PARTS, INHERITED))
        own |= {name: from_upper_triangle(own[name], symmetric=False) for name in _triangular(own)}
        return cls(card, own, parts, inherited, undo)

    def packed(self) -> Packed:
        records, arrays = write_parts(self.parts, PARTS)
        inherited = []
        for place, state in enumerate(self.inherited):
            inherited.append(state.record)
            arrays |= state.arrays(place)
        arrays |= {name: upper_triangle(self.arrays[name]) for name in _triangular(self.arrays)}
        return Packed(self.card, records, inherited, {**self.arrays, **arrays})

    @cached_property
    def assignment(self) -> Assignment:
        return Assignment(self.card.history)

    @cached_property
    def counted(self) -> list[tuple[int, Part]]:
        """The parts that its head is worked out from, each after its class's number."""
        numbers = {name: number for number, name in enumerate(self.card.images)}
        counted = counted_parts(self.assignment, self.parts, self.inherited)
        return [(numbers[name], part) for name, part in counted]

    @property
    def all_parts(self) -> list[Part]:
        """With the inherited ones."""
        return [*(self.inherited[0].parts if self.inherited else ()), *self.parts]

    @property
    def held_cells(self) -> set[Cell]:
        return {cell for part in self.all_parts for cell in part.cells}

    @cached_property
    def hashes(self) -> NDArray[np.int64]:
        """[images, 3]: the class and the two hashes of each image that counts."""
        if not self.counted:
            return np.zeros((0, 3), np.int64)
        labels, parts = zip(*self.counted, strict=True)
        classes = np.repeat(labels, [len(part.hashes) for part in parts])
        return np.column_stack([classes, np.concatenate([part.hashes for part in parts])])

    @property
    def last_change(self) -> str | None:
        """What `undo` would take back."""
        if self.undo:
            return self.undo.record.change
        return self.card.steps[-1].change if self.card.steps else None

    def before_last_change(self) -> "Model":
        """From its undo copy. Raises ValueError or KeyError if that is damaged."""
        assert self.undo
        return Model.unpacked(self.undo.restored(self.packed()))

    def with_backbone(self, record: BackboneRecord) -> "Model":
        """The same model, whose backbone is now found elsewhere."""
        return self._with(card=replace(self.card, backbone=record))

    def with_arrays(self, arrays: Arrays) -> "Model":
        return self._with(arrays=arrays)

    def only_to_answer(self) -> "Model":
        """Without all that only a change needs, which is most of a large model. Never save it."""
        return Model(replace(self.card, history=self.card.history[:1]), self.arrays)

    def _with(self, **fields: Any) -> "Model":
        """For fields that nothing is worked out from, so that need not be done again."""
        model = copy.copy(self)
        vars(model).update(fields)
        return model


def _triangular(arrays: Arrays) -> list[str]:
    """A file has half of each. In memory they are whole, so that a head needs no copy."""
    return [name for name in arrays if name.startswith(FITTED) and name.endswith(".whitening")]


def counted_parts(
    assignment: Assignment, parts: Sequence[Part], inherited: Sequence[Inherited]
) -> list[tuple[str, Part]]:
    """The parts that stand, less those whose every photo their class has from another."""
    by_class = defaultdict[str, list[Part]](list)
    for part in (*(inherited[0].parts if inherited else ()), *parts):
        if assignment.stands(part.cells[0]):
            by_class[str(assignment.name_of(part.cells[0]))].append(part)
    return [(name, part) for name, own in by_class.items() for part in _without_repeats(own)]


def _without_repeats(parts: list[Part]) -> list[Part]:
    if len(parts) == 1:
        return parts
    seen: set[int] = set()
    kept = []
    for part in sorted(parts, key=lambda each: -each.images):
        photos = part.hashes[:, 0].tolist()
        if len(photos) < part.images or not seen.issuperset(photos):
            kept.append(part)
            seen.update(photos)
    return kept
