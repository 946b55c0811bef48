"""From a model file of format 2 to today's. Its card is read as plain JSON."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec
import numpy as np

from everlearn.model.arrays import HEAD, Arrays, require_array, upper_triangle, without
from everlearn.model.assignment import Assignment
from everlearn.model.card import Calibration, Card, HeadCalibration
from everlearn.model.history import Cell, ForgetEntry, HistoryEntry, RenameEntry
from everlearn.model.migration.inherited import (
    TEMPERATURES,
    Inherited,
    InheritedHead,
    mean_alone,
)
from everlearn.model.migration.limits import OldLimits
from everlearn.model.model import Model
from everlearn.model.parts import Part
from everlearn.model.snapshot import Snapshot, expanded
from everlearn.model.trial import LEAD, TRIAL_HEAD

HASHES = "taught.hashes"
FACTORS = 2 ** np.linspace(-5, 5, TEMPERATURES)

Json = dict[str, Any]


class OldState(NamedTuple):
    card: Json
    arrays: Arrays

    def earlier(self, record: Json, rests: Arrays) -> "OldState":
        """From its undo or base copy. Raises ValueError if that does not fit."""
        history = (
            self.card["history"][: record.get("shared_entries", 0)] + record["card"]["history"]
        )
        card = record["card"] | {"history": history, "backbone": self.card["backbone"]}
        return OldState(card, expanded(rests, record["shared"], self.arrays))


def model_from_format_2(
    today: OldState, undo: tuple[str, OldState] | None, base: OldState | None
) -> Model:
    """`undo` has the last change in words, and the state before it."""
    model = _model_of(today, base)
    if undo is None:
        return model
    change, state = undo
    was_the_base = base is not None and state.card["version"] == base.card["version"]
    earlier = _model_of(state, None if was_the_base else base)
    snapshot = Snapshot.of(change, earlier.packed(), model.packed())
    return replace(model, undo=snapshot)


def _model_of(state: OldState, base: OldState | None) -> Model:
    card = _card_of(state.card)
    if not card.has_statistics:
        model = Model.of(card, state.arrays, [], [])
    else:
        heads = [name for name in (HEAD, TRIAL_HEAD) if f"{name}.scatter" in state.arrays]
        inherited = [_inherited(each) for each in (state, base) if each and each.card["classes"]]
        card = replace(card, calibration=_calibration(state.arrays, heads))
        arrays = without(state.arrays, HASHES, *(f"{name}." for name in heads))
        model = Model.of(card, arrays, [], inherited if state.card["classes"] else [])
    images = model.card.images
    if sorted(images) != sorted(state.card["classes"]):
        raise ValueError("its classes do not match its history")
    in_order = {name: images[name] for name in state.card["classes"]}
    return replace(model, card=replace(model.card, images=in_order))


def _card_of(card: Json) -> Card:
    first_names = _first_names(card)
    history = []
    unnamed = {key: place for place, key in enumerate(first_names)}
    renames = defaultdict[str, list[str]](list)
    nameless: list[Cell] = []
    for entry in card["history"]:
        if entry["kind"] == "task":
            # The classes take their order from these names.
            new = sorted(unnamed.keys() & entry["images"].keys(), key=unnamed.__getitem__)
            more: Json = {"names": {key: first_names[key] for key in new}}
            for key in new:
                del unnamed[key]
        elif entry["kind"] == "rename":
            more = {"overrides": sorted({at for key in entry["keys"] for at in renames[key]})}
            for key in entry["keys"]:
                renames[key].append(entry["version"])
        elif entry["kind"] == "forget":
            more = {"cells": _forgotten_cells(entry["classes"], card)}
            nameless += _forgotten_cells([at for at in entry["classes"] if not at["name"]], card)
        elif entry["kind"] == "purge":
            more, nameless = {"cells": nameless}, []
        else:
            more = {}
        history.append(entry | more)
    if merges := [entry for entry in history if entry["kind"] == "merge"]:
        earlier = history[: history.index(merges[-1])]
        merges[-1]["joined"] = _joined_by_merges(card, earlier)
    converted = msgspec.convert(card | {"history": history}, Card)
    return replace(converted, history=_without_lapsed_renames(converted.history, card))


def _without_lapsed_renames(history: list[HistoryEntry], card: Json) -> list[HistoryEntry]:
    """A merge of format 2 passed over the renames and joins of a class that was then forgotten."""
    assignment = Assignment(history)
    lapsed = {
        assignment.leader(key)
        for name, origin in zip(card["classes"], card["origins"], strict=True)
        for key in origin["keys"]
        if assignment.names[key] != name
    }
    return [
        msgspec.structs.replace(entry, keys=entry.keys[:1], names=[])
        if isinstance(entry, RenameEntry) and assignment.leader(entry.keys[0]) in lapsed
        else entry
        for entry in history
    ]


def _first_names(card: Json) -> dict[str, str]:
    """A name for each key that has one left. Any rename overrides it, so a later one will do."""
    classes = zip(card["classes"], card["origins"], strict=True)
    names = {key: name for name, origin in classes for key in origin["keys"]}
    for entry in card["history"]:
        for gone in entry["classes"] if entry["kind"] == "forget" else ():
            for key in gone["keys"] if gone["name"] else ():
                names.setdefault(key, gone["name"])
    return names


def _forgotten_cells(classes: list[Json], card: Json) -> list[Cell]:
    taught = {
        entry["version"]: entry["images"] for entry in card["history"] if entry["kind"] == "task"
    }
    pairs = ((task, key) for each in classes for task in each["tasks"] for key in each["keys"])
    return [(task, key) for task, key in pairs if key in taught[task]]


def _joined_by_merges(card: Json, earlier: list[Json]) -> list[list[str]]:
    """The keys of each class that had several before the last merge ended."""
    known = {key for entry in earlier if entry["kind"] == "task" for key in entry["images"]}
    groups = ([key for key in origin["keys"] if key in known] for origin in card["origins"])
    return [keys for keys in groups if len(keys) > 1]


def _inherited(state: OldState) -> Inherited:
    card, arrays = state
    history = _card_of(card).history
    assignment = Assignment(history)
    forgotten = {cell for at in history if isinstance(at, ForgetEntry) for cell in at.cells}
    rows = {key: row for row, origin in enumerate(card["origins"]) for key in origin["keys"]}
    cells: list[list[Cell]] = [[] for _ in card["classes"]]
    for cell in assignment.cells():
        if cell not in forgotten:
            cells[rows[cell[1]]].append(cell)

    heads = {
        name: _head(arrays, name, len(cells))
        for name in (HEAD, TRIAL_HEAD)
        if f"{name}.scatter" in arrays
    }
    hashes = arrays.get(HASHES, np.zeros((0, 3), np.int64))
    hashes = hashes[np.argsort(hashes[:, 0], kind="stable")]
    hashes_by_class = np.split(hashes[:, 1:], np.searchsorted(hashes[:, 0], range(1, len(cells))))
    parts = []
    for row, own in enumerate(cells):
        summaries = {
            name: mean_alone(float(arrays[f"{name}.counts"][row]), arrays[f"{name}.means"][row])
            for name in heads
        }
        parts.append(Part(own, card["origins"][row]["images"], hashes_by_class[row], summaries))
    # When the last class was forgotten, the scatter was emptied.
    emptied = {task for entry in card["history"] for task in entry.get("emptied", ())}
    tasks = [task for task in assignment.tasks if task not in emptied]
    return Inherited(tasks, parts, heads, float(arrays.get(LEAD, 0)))


def _head(arrays: Arrays, name: str, classes: int) -> InheritedHead:
    features = len(arrays[f"{name}.scatter"])
    require_array(arrays, f"{name}.counts", (classes,))
    require_array(arrays, f"{name}.means", (classes, features))
    scatter = require_array(arrays, f"{name}.scatter", (features, features))
    others = (arrays[f"{name}.{field}"] for field in InheritedHead._fields[1:])
    return InheritedHead(upper_triangle(scatter), *others)


def _calibration(arrays: Arrays, heads: list[str]) -> Calibration | None:
    found: Mapping[str, HeadCalibration] = {
        name: _head_calibration(arrays, name) for name in heads if arrays[f"{name}.field_limit"]
    }
    return (
        Calibration(round(float(arrays[f"{HEAD}.unknown_rate"]), 6), dict(found)) if found else None
    )


def _head_calibration(arrays: Arrays, name: str) -> HeadCalibration:
    factor = FACTORS[(arrays[f"{name}.losses"] + np.log(FACTORS) ** 2).argmin()]
    histograms = arrays[f"{name}.distances"]
    usual = OldLimits(histograms).usual if histograms.any() else 0
    return HeadCalibration(float(factor), float(arrays[f"{name}.field_limit"] / np.exp(usual)))
