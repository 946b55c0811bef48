"""Telling users what a merge, or a change of classes, has done that they may not expect."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from everlearn.model.history import (
    ForgetEntry,
    MergeEntry,
    PurgeEntry,
    RenameEntry,
    TaskEntry,
)
from everlearn.model.model import Model
from everlearn.model.records import summary_of, tasks_in
from everlearn.names import listed
from everlearn.results import ADVICE

warn = partial(logging.getLogger(__name__).warning, extra=ADVICE)


class Knowledge(NamedTuple):
    """What one model had before a merge."""

    entries: set[str]
    classes: set[str]


@dataclass(frozen=True)
class Repeats:
    """The photos that count more than once."""

    in_one_class: Counter[str] = field(default_factory=Counter)
    in_two_classes: int = 0

    @classmethod
    def of(cls, model: Model) -> "Repeats":
        labels, photos = model.hashes[:, 0], model.hashes[:, 1]
        _, firsts, times = np.unique(photos ^ labels, return_index=True, return_counts=True)
        classes = model.card.classes
        repeated = Counter(classes[label] for label in labels[firsts[times > 1]])
        return cls(repeated, len(firsts) - len(np.unique(photos)))


def announce_repeats(model: Model, before: Repeats) -> None:
    now = Repeats.of(model)
    if repeated := now.in_one_class - before.in_one_class:
        warn(
            "%d image(s) of %s are in several tasks that overlap in part, and so count more than "
            "once. `unlearn` one of those tasks, and teach its other photos again.",
            repeated.total(),
            listed(repeated),
        )
    if (count := now.in_two_classes - before.in_two_classes) > 0:
        warn("%d image(s) were taught under two names, and count for both.", count)


def announce_twins(before: Model, after: Model) -> None:
    """Photos that were taught twice count once, so taking back one task leaves them counting."""
    counted = {part.cells[0] for _, part in before.counted}
    if twins := [part.cells[0] for _, part in after.counted if part.cells[0] not in counted]:
        warn("The same photos were also taught in %s, and still count by that.", tasks_in(twins))


def announce_purge(before: Model, after: Model) -> None:
    if lost := Counter(before.card.images) - Counter(after.card.images):
        warn(
            "%d other image(s) of %s were pooled with what was purged, and are erased too.",
            lost.total(),
            listed(lost),
        )
    held = after.held_cells
    if after.inherited and any(at.cells[0] not in held for at in before.inherited[0].parts):
        warn(
            "An earlier version of everlearn learned those photos, so their share of the scatter "
            "that its classes have in common cannot be erased."
        )


def announce_merge(merged: Model, models: Sequence[Knowledge], repeats: Repeats) -> None:
    assignment = merged.assignment
    for entry in merged.card.history:
        unaware = [each for each in models if each.entries and entry.version not in each.entries]
        if isinstance(entry, ForgetEntry):
            _announce_return(merged, entry, [at for at in models if entry.version in at.entries])
        if not unaware or isinstance(entry, TaskEntry | PurgeEntry):
            continue
        if not isinstance(entry, MergeEntry):
            warn("One model %s, and so does the merge.", summary_of(entry, assignment))
        elif entry.lost:
            warn(
                "The merge loses photos of %s, as they were pooled with purged ones.",
                tasks_in(entry.lost),
            )
        if isinstance(entry, RenameEntry) and entry.names:
            _announce_rename(merged, entry, unaware)
    announce_repeats(merged, repeats)


def _announce_return(merged: Model, entry: ForgetEntry, aware: Sequence[Knowledge]) -> None:
    names = {
        str(merged.assignment.name_of(cell)) for cell in entry.cells
    } & merged.card.images.keys()
    if back := {name for name in names if any(name not in each.classes for each in aware)}:
        warn(
            "%s was forgotten on one model and is back, with the images that others were taught "
            "apart from it. Forget it in the merged model to remove those too.",
            listed(sorted(back)),
        )


def _announce_rename(merged: Model, entry: RenameEntry, unaware: Sequence[Knowledge]) -> None:
    """Another device may have brought in the old name or the new one, for a class of its own."""
    assignment = merged.assignment
    old, new = entry.names

    def was_taught_apart(name: str) -> bool:
        """Whether a model that knew nothing of the rename had that name for some other key."""
        keys = {key for key, own in assignment.names.items() if own == name} - set(entry.keys)
        tasks = {task.version for task in assignment.tasks.values() if keys & task.names.keys()}
        return any(name in each.classes and tasks & each.entries for each in unaware)

    today = assignment.names[entry.keys[0]]
    if today != old and {old, today} <= merged.card.images.keys() and was_taught_apart(old):
        warn(
            "%r is now split: one model renamed it to %r, and another was taught it apart. If they "
            "are one class, join them by `everlearn rename MODEL OLD NEW --merge`.",
            old,
            today,
        )
    if today == new and not entry.joined and was_taught_apart(new):
        warn("The merge joins %r to the class that another model calls %r.", old, new)
