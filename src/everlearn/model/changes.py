"""Every change to a model but a merge. Nearly all of them only choose parts, and their classes.

They leave the fitted head as it was. `stats/fitting.py` notices when it is out of date.
"""

import platform
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from everlearn.errors import NOT_FINITE, EverlearnError, require
from everlearn.model.arrays import FITTED, Arrays, digest_of, is_finite
from everlearn.model.assignment import Assignment
from everlearn.model.card import Calibration, Card, Preprocessing, UndoStep
from everlearn.model.compatible import require_statistics
from everlearn.model.history import (
    CalibrateEntry,
    Cell,
    EntryHeader,
    ForgetEntry,
    HistoryEntry,
    PurgeEntry,
    RegionEntry,
    RelabelEntry,
    RenameEntry,
    RestoreEntry,
    TaskEntry,
    UnlearnEntry,
    next_header,
    version_of,
)
from everlearn.model.migration.inherited import Inherited
from everlearn.model.model import Model, counted_parts
from everlearn.model.parts import AffineMaps, Part, Summary
from everlearn.model.places import Places
from everlearn.model.records import tasks_in
from everlearn.model.reduction import reduced
from everlearn.model.snapshot import Snapshot, damaged_undo
from everlearn.model.trial import PREFIXES, with_settled_trial
from everlearn.names import (
    known_name,
    known_names,
    listed,
    new_among,
    new_name,
    require_no_twins,
)

MOST_UNDONE = 100
"""How many changes `undo` can take back, and how many undone tasks are kept to be restored."""
SHORTEST_ID = 4


def taught(
    model: Model,
    images: Mapping[str, int],
    *,
    preprocessing: Preprocessing,
    arrays: Arrays,
    statistics: Mapping[str, tuple[NDArray[np.int64], Mapping[str, Summary]]],
    places: Mapping[str, Places],
    drift: AffineMaps,
    **facts: Any,
) -> Model:
    """The model after a task.

    `arrays` are the trained ones. `statistics` has the hashes and the summaries of each class,
    and `places` those of the classes that a fixed camera saw. Old parts follow the `drift`.
    """
    new = [each for _, own in statistics.values() for each in own.values()]
    if not all(is_finite(each.mean) and is_finite(each.scales) for each in new):
        raise EverlearnError(NOT_FINITE)
    means = digest_of({str(place): each.mean for place, each in enumerate(new)})
    header = _header(model, "task", images, digest_of(arrays), means)
    keys, names = _keys_for(model, images, header["version"])
    entry = TaskEntry(
        images={keys[name]: count for name, count in images.items()},
        names=names,
        device=platform.node() or None,
        **facts,
        **header,
    )
    # The very same task may have been undone before.
    parts = [part.mapped(drift) for part in model.parts if part.cells[0][0] != entry.version]
    for name, (hashes, summaries) in statistics.items():
        cells = [(entry.version, keys[name])]
        parts.append(Part(cells, images[name], hashes, summaries, places=places.get(name)))
    card = replace(model.card, preprocessing=preprocessing)
    assignment = Assignment([*card.history, entry])
    return _changed(
        model,
        f"learning task {card.tasks + 1}",
        [entry],
        card=card,
        arrays=arrays,
        parts=within_limits(parts, assignment, spared=entry.version),
        inherited=[state.mapped(drift) for state in model.inherited],
        assignment=assignment,
    )


def calibrated(model: Model, calibration: Calibration, *, images: int) -> Model:
    header = _header(model, "calibrate", calibration)
    entry = CalibrateEntry(rate=calibration.rate, images=images, **header)
    return _changed(
        model, "calibrating", [entry], card=replace(model.card, calibration=calibration)
    )


def with_region(model: Model, region: tuple[float, float, float, float] | None) -> Model:
    entry = RegionEntry(**_header(model, "region", region))
    card = replace(model.card, preprocessing=replace(model.card.preprocessing, region=region))
    return _changed(model, "moving the region", [entry], card=card)


def renamed(model: Model, old: str | int, new: str | int, *, merge: bool = False) -> Model:
    """With `merge`, `new` is a class too. It keeps its place, and `old` joins it."""
    classes = model.assignment.classes
    old = known_name(old, model.card.classes)
    if merge:
        new = known_name(new, model.card.classes)
        require(old != new, f"Name two classes to join, and not {old!r} twice.")
        require_statistics(model.card, "This model", doing="Joining two classes")
    elif (new := new_name(new)) in classes:
        raise EverlearnError(
            f"There is already a class {new!r}. Choose another name, or join them by --merge."
        )
    else:
        require_no_twins([new], (name for name in classes if name != old))
    keys = classes.get(new, []) + classes[old]
    entry = RenameEntry(
        keys=keys,
        names=[old, new],
        joined=merge,
        overrides=model.assignment.renames_of(keys),
        **_header(model, "rename", old, new),
    )
    return _changed(model, f"{'joining' if merge else 'renaming'} {old} to {new}", [entry])


def forgotten(model: Model, classes: object, keep: Callable[[list[int]], Arrays] | None) -> Model:
    """`keep` gives the trained arrays of the classes that stay, if any depend on the classes."""
    gone = known_names(classes, model.card.classes)
    assignment = model.assignment
    cells = [
        at for at in assignment.cells() if assignment.stands(at) and assignment.name_of(at) in gone
    ]
    header = _header(model, "forget", sorted(gone))
    overrides = assignment.switches_of(cells) + assignment.moves_of(cells)
    entry = ForgetEntry(cells=cells, overrides=overrides, **header)
    change = f"forgetting {', '.join(sorted(gone))}"
    if model.card.has_fixed_features:
        return _changed(model, change, [entry])
    # Nothing can be restored in such a model, so only its undo copy keeps the classes.
    kept = [number for number, name in enumerate(model.card.images) if name not in gone]
    parts, inherited = without_cells(model.parts, model.inherited, set(cells))
    arrays = keep(kept) if keep else None
    return _changed(model, change, [entry], arrays=arrays, parts=parts, inherited=inherited)


def unlearned(model: Model, ids: Iterable[str], label: str | int | None = None) -> Model:
    """Without these tasks, or without what they taught one class."""
    tasks = _tasks_named(model, ids, doing="unlearn")
    return with_cells_unlearned(model, _standing_cells(model, tasks, label))


def with_cells_unlearned(model: Model, cells: list[Cell]) -> Model:
    header = _header(model, "unlearn", cells)
    entry = UnlearnEntry(cells=cells, overrides=model.assignment.switches_of(cells), **header)
    return _changed(model, f"unlearning {tasks_in(cells)}", [entry])


def relabelled(model: Model, id: str, new: str | int, label: str | int | None = None) -> Model:
    """With this task's photos, or those that it taught one class, in the class `new`."""
    assignment = model.assignment
    cells = _standing_cells(model, _tasks_named(model, [id], doing="relabel"), label)
    new = new_name(new)
    if len(classes := {str(assignment.name_of(cell)) for cell in cells}) > 1:
        raise EverlearnError(
            f"{tasks_in(cells).capitalize()} taught {listed(sorted(classes))}. Say with --label "
            "which of those to move."
        )
    # So that two classes can be swapped, what was moved into the class stays if the rest can go.
    cells = [cell for cell in cells if assignment.names[cell[1]] in classes] or cells
    moving = [cell for cell in cells if assignment.name_of(cell) != new]
    if not moving:
        raise EverlearnError(f"Those photos are already in the class {new!r}.")
    header = _header(model, "relabel", moving, new)
    keys, names = _keys_for(model, [new], header["version"])
    overrides = assignment.moves_of(moving)
    entry = RelabelEntry(cells=moving, key=keys[new], names=names, overrides=overrides, **header)
    return _changed(model, f"relabelling {tasks_in(moving)} as {new}", [entry])


def restored(model: Model, ids: Iterable[str]) -> Model:
    """With all that these tasks taught, wherever it was undone, unlearned or forgotten."""
    tasks = _tasks_named(model, ids, doing="restore")
    held = model.held_cells
    gone = [cell for task in tasks for cell in task.cells if not model.assignment.stands(cell)]
    if not gone:
        raise EverlearnError(
            f"There is nothing to restore: all of {_tasks_named_in(tasks)} counts."
        )
    if not (cells := [cell for cell in gone if cell in held]):
        raise EverlearnError(
            f"What {tasks_in(gone)} taught was purged, or forgotten by an earlier version of "
            "everlearn, and cannot be restored. Teach the photos again."
        )
    return with_cells_restored(model, cells, [task for task in tasks if task in model.card.undone])


def reverted(model: Model, version: str) -> Model:
    """With just what one `forget` or `unlearn` took back, whatever has been changed since."""
    entry = next((each for each in model.card.history if each.version == version), None)
    if not (entry and (cells := restorable_cells(model, entry))):
        raise EverlearnError("That change took back nothing that is still there to restore.")
    return with_cells_restored(model, cells)


def restorable_cells(model: Model, entry: HistoryEntry) -> list[Cell]:
    """Those that the entry took back, that still do not count, and that were not purged."""
    if not (isinstance(entry, ForgetEntry | UnlearnEntry) and model.card.has_fixed_features):
        return []
    held = model.held_cells
    return [cell for cell in entry.cells if cell in held and not model.assignment.stands(cell)]


def with_cells_restored(model: Model, cells: list[Cell], undone: Sequence[TaskEntry] = ()) -> Model:
    entries: list[HistoryEntry] = []
    for task in undone:
        clock = next_header([*model.card.history[-1:], *entries], task.version)["clock"]
        entries.append(msgspec.structs.replace(task, clock=clock))
    version = version_of(model.card.version, "restore", cells)
    header = next_header([*model.card.history[-1:], *entries], version)
    entries.append(
        RestoreEntry(cells=cells, overrides=model.assignment.switches_of(cells), **header)
    )
    return _changed(model, f"restoring {tasks_in(cells)}", entries)


def purged(model: Model, *, classes: Collection[str] = (), cells: Iterable[Cell] = ()) -> Model:
    """Erase what was taken back of these classes and cells or, if none are named, of any.

    Tombstones see to it that no merge brings it back.
    """
    assignment = model.assignment
    gone = set(cells)
    everything = not (classes or gone) or not model.card.has_fixed_features
    gone |= {
        cell for cell in assignment.removed if everything or assignment.name_of(cell) in classes
    }
    undone = []
    for task in model.card.undone:
        if everything or any(name in classes for name in task.names.values()):
            gone.update(task.cells)
        else:
            undone.append(task)
    parts, inherited = without_cells(model.parts, model.inherited, gone)
    gone |= {cell for part in set(model.parts).difference(parts) for cell in part.cells}
    tombstones = sorted(gone - assignment.erased)
    entry = PurgeEntry(cells=tombstones, **_header(model, "purge", tombstones))
    history = Assignment([*model.card.history, entry]).without_erased_names()
    card = replace(model.card, history=history, version=entry.version, steps=[], undone=undone)
    return with_settled_trial(Model.of(card, model.arrays, parts, inherited))


def undone(model: Model) -> Model:
    """The model as it was before its last change. An undone task's parts are kept to restore."""
    card = model.card
    if model.undo:
        try:
            earlier = model.before_last_change()
        except (ValueError, KeyError) as error:
            raise damaged_undo(error) from error
        if not card.has_fixed_features:
            return earlier
        before, arrays, inherited = earlier.card, earlier.arrays, earlier.inherited
        held = earlier.held_cells
        parts: Sequence[Part] = [
            *earlier.parts,
            *(at for at in model.parts if at.cells[0] not in held),
        ]
    elif card.steps:
        step = card.steps[-1]
        before = replace(
            card,
            history=card.history[: -step.entries],
            version=step.version,
            preprocessing=replace(card.preprocessing, range=step.range, region=step.region),
            calibration=step.calibration,
            steps=card.steps[:-1],
        )
        arrays, parts, inherited = model.arrays, model.parts, model.inherited
    else:
        limit = "only the last one"
        if card.has_fixed_features:
            limit = f"only {MOST_UNDONE}, and none from before a merge, a purge or dropped prompts"
        raise EverlearnError(
            f"There is nothing to undo: it takes back this device's own changes, but {limit}."
        )

    with_parts = {cell[0] for part in parts for cell in part.cells}
    popped = [
        # It takes its classes' names along, as the entries that gave them may be undone too.
        msgspec.structs.replace(entry, names=_names_of(entry, model.assignment))
        for entry in card.history[len(before.history) :]
        if isinstance(entry, TaskEntry) and entry.version in with_parts
    ]
    kept = [task for task in before.undone if task not in popped] + popped
    too_old = {cell for task in kept[:-MOST_UNDONE] for cell in task.cells}
    parts = [part for part in parts if part.cells[0] not in too_old]
    return _settled(replace(before, undone=kept[-MOST_UNDONE:]), arrays, parts, inherited)


def within_limits(parts: Sequence[Part], assignment: Assignment, spared: str = "") -> list[Part]:
    """Old parts are pooled with others of the same fate. Those of the `spared` task never are."""
    ages = {version: age for age, version in enumerate(assignment.tasks)}

    counted = {part for _, part in counted_parts(assignment, parts, [])}

    def pool_of(part: Part) -> object:
        cell = part.cells[0]
        stands = assignment.stands(cell)
        # In a pool, a repeat of another part's photos would count again.
        if cell[0] == spared or cell[0] not in ages or (stands and part not in counted):
            return None
        return stands, assignment.leader(assignment.key_of(cell))

    def class_of(part: Part) -> object:
        return assignment.name_of(part.cells[0]) if part in counted else None

    oldest_first = sorted(parts, key=lambda part: ages.get(part.cells[0][0], -1))
    return reduced(oldest_first, pool_of, class_of)


def without_cells(
    parts: Sequence[Part], inherited: Sequence[Inherited], cells: set[Cell]
) -> tuple[list[Part], list[Inherited]]:
    """Those that hold nothing of these cells."""
    kept = [part for part in parts if cells.isdisjoint([*part.cells, *part.traces])]
    states = [state.without_cells(cells) for state in inherited]
    return kept, states if states and states[0].parts else []


def _changed(
    model: Model,
    change: str,
    entries: Sequence[HistoryEntry],
    *,
    card: Card | None = None,
    arrays: Arrays | None = None,
    parts: Sequence[Part] | None = None,
    inherited: Sequence[Inherited] | None = None,
    assignment: Assignment | None = None,
) -> Model:
    """The model with more entries, and with whatever else is given. It can take that back."""
    old = model.card
    added = {entry.version for entry in entries}
    levels, region = old.preprocessing.range, old.preprocessing.region
    step = UndoStep(change, len(entries), old.version, levels, region, old.calibration)
    card = replace(
        card or old,
        history=[*old.history, *entries],
        version=entries[-1].version,
        steps=[*old.steps, step][-MOST_UNDONE:],
        undone=[task for task in old.undone if task.version not in added],
    )
    fitted = {name: array for name, array in model.arrays.items() if name.startswith(FITTED)}
    after = _settled(
        card,
        model.arrays if arrays is None else {**arrays, **fitted},
        model.parts if parts is None else parts,
        model.inherited if inherited is None else inherited,
        assignment,
    )
    new_classes = [name for name in after.card.images if name not in old.images]
    if not isinstance(entries[-1], RenameEntry):
        staying = [name for name in old.images if name in after.card.images]
        require_no_twins(new_among(new_classes, staying), staying)
    if not all(map(is_finite, after.arrays.values())):
        raise EverlearnError(NOT_FINITE)
    lost_prompts = PREFIXES in model.arrays and PREFIXES not in after.arrays
    if card.has_fixed_features and not lost_prompts:
        return after
    snapshot = Snapshot.of(change, model.packed(), after.packed())
    return replace(after, card=replace(after.card, steps=[]), undo=snapshot)


def _settled(
    card: Card,
    arrays: Arrays,
    parts: Sequence[Part],
    inherited: Sequence[Inherited],
    assignment: Assignment | None = None,
) -> Model:
    """Raises if the history would now tell apart photos that were pooled."""
    model = Model.of(card, arrays, parts, inherited, assignment)
    assignment = model.assignment

    def fate_of(cell: Cell) -> str | None:
        return assignment.name_of(cell) if assignment.stands(cell) else None

    for part in model.all_parts:
        if len(part.cells) > 1 and len(set(map(fate_of, part.cells))) > 1:
            name = assignment.name_of(part.cells[0])
            raise EverlearnError(
                f"The photos of {name!r} from {tasks_in(part.cells)} are pooled, as they are old "
                "or were learned by an earlier version of everlearn. They can only be unlearned or "
                f"restored together, with all of those ids. To be rid of some, `forget` {name!r} "
                "and teach it again."
            )
    return with_settled_trial(model)


def _header(model: Model, *change: object) -> EntryHeader:
    """The same change to the same model makes the same version on any device."""
    return next_header(model.card.history, version_of(model.card.version, change))


def _keys_for(
    model: Model, classes: Iterable[str], version: str
) -> tuple[dict[str, str], dict[str, str]]:
    """The key of each of these classes, and the name of each key that is new."""
    known = model.assignment.classes
    keys = {
        name: known[name][0] if name in known else f"{version}.{place}"
        for place, name in enumerate(classes)
    }
    return keys, {key: name for name, key in keys.items() if name not in known}


def _names_of(task: TaskEntry, assignment: Assignment) -> dict[str, str]:
    return {key: name for key in task.images if (name := assignment.names[key]) is not None}


def _tasks_named(model: Model, ids: Iterable[str], *, doing: str) -> list[TaskEntry]:
    """The tasks that have these ids, or the only ones whose ids begin so."""
    card = model.card
    if not card.has_fixed_features:
        raise EverlearnError(
            f"This {card.method} model cannot {doing} a task, since each of its tasks changes what "
            "all classes share. `undo` takes back the last change, and `forget` removes a class. "
            "The methods auto, slda and ncm can, unless their prompts go on training."
        )
    tasks = [*model.assignment.tasks.values(), *card.undone]
    found = {}
    for given in ids:
        require(
            isinstance(given, str), f"A task's id is a text, such as `report.id`, not {given!r}."
        )
        start = given.strip().lower()
        if len(start) < SHORTEST_ID:
            raise EverlearnError(
                f"Name a task by at least {SHORTEST_ID} characters of its id, not by {given!r}. "
                "`everlearn info` lists the ids, which are the same on every device."
            )
        if not (matches := [task for task in tasks if task.version.startswith(start)]):
            raise EverlearnError(
                f"The model has no task {given!r}. `everlearn info` lists the ids."
            )
        if len(matches) > 1:
            versions = listed(task.version for task in matches)
            raise EverlearnError(f"Several tasks begin with {given!r}. Give one of {versions}.")
        found[matches[0].version] = matches[0]
    require(bool(found), "Name at least one task, by its id.")
    return list(found.values())


def _standing_cells(
    model: Model, tasks: Sequence[TaskEntry], label: str | int | None
) -> list[Cell]:
    assignment = model.assignment
    cells = [cell for task in tasks for cell in task.cells if assignment.stands(cell)]
    if not cells:
        raise EverlearnError(
            f"Nothing of {_tasks_named_in(tasks)} counts any more: it was undone, unlearned or "
            "forgotten. `restore` brings it back, unless it was purged."
        )
    if label is None:
        return cells
    name = known_name(label, model.card.classes)
    if not (own := [cell for cell in cells if assignment.name_of(cell) == name]):
        classes = listed(dict.fromkeys(str(assignment.name_of(cell)) for cell in cells))
        raise EverlearnError(f"{tasks_in(cells).capitalize()} taught {classes}, and not {name!r}.")
    return own


def _tasks_named_in(tasks: Iterable[TaskEntry]) -> str:
    return tasks_in([cell for task in tasks for cell in task.cells])
