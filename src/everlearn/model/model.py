"""A model as its file holds it: a card and named arrays. It needs neither torch nor a backbone."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from everlearn.model.arrays import Arrays, without
from everlearn.model.assignment import Assignment
from everlearn.model.card import BackboneRecord, Card
from everlearn.model.history import Cell
from everlearn.model.migration.inherited import INHERITED, Inherited
from everlearn.model.parts import Part, check_parts, read_parts, write_parts
from everlearn.model.snapshot import Snapshot

PARTS = "parts."


@dataclass(frozen=True)
class Model:
    """It never changes: each function in `changes.py` gives another."""

    card: Card
    arrays: Arrays
    undo: Snapshot | None = None

    @classmethod
    def of(
        cls, card: Card, arrays: Arrays, parts: Sequence[Part], inherited: Sequence[Inherited]
    ) -> "Model":
        """The model with these parts, and with the classes that its history now gives it."""
        records, part_arrays = write_parts(parts, PARTS)
        arrays = without(arrays, PARTS, INHERITED) | part_arrays
        inherited_records = []
        for place, state in enumerate(inherited):
            record, own = state.written(place)
            inherited_records.append(record)
            arrays |= own

        assignment = Assignment(card.history)
        images = Counter(dict.fromkeys(assignment.classes, 0))
        if card.has_statistics:
            for name, part in _counted(assignment, parts, inherited):
                images[name] += part.images
        else:
            for key, count in assignment.images.items():
                if count:
                    images[str(assignment.names[key])] += count
        card = replace(card, images=dict(images), parts=records, inherited=inherited_records)
        return cls(card, arrays)

    @cached_property
    def assignment(self) -> Assignment:
        return Assignment(self.card.history)

    @cached_property
    def parts(self) -> list[Part]:
        """All that it holds, oldest first, whether or not they count."""
        return read_parts(self.card.parts, self.arrays, PARTS)

    @cached_property
    def inherited(self) -> list[Inherited]:
        """What it had when it was migrated, and then earlier states of that."""
        records = enumerate(self.card.inherited)
        return [Inherited.read(record, self.arrays, place) for place, record in records]

    @cached_property
    def counted(self) -> list[tuple[int, Part]]:
        """The parts that its head is worked out from, each after its class's number."""
        numbers = {name: number for number, name in enumerate(self.card.images)}
        counted = _counted(self.assignment, self.parts, self.inherited)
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

    def with_backbone(self, record: BackboneRecord) -> "Model":
        """The same model, whose backbone is now found elsewhere."""
        return replace(self, card=replace(self.card, backbone=record))

    def check(self) -> None:
        """Raises ValueError or KeyError unless its parts' arrays are as its card says."""
        check_parts(self.card.parts, self.arrays, PARTS)
        for place, record in enumerate(self.card.inherited):
            Inherited.check(record, self.arrays, place)


def _counted(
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
