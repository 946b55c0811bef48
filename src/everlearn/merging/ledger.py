"""The joint history of several models, and how much of each makes up the whole of it.

A *cell* is the images of one class in one task. Every state of a model holds a known set of cells,
and its statistics are sums over them. So counting each cell once is a linear problem: for two
models with a common past, the answer is A + B - past.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from everlearn.errors import EverlearnError
from everlearn.model.card import Card, Origin
from everlearn.model.history import ForgetEntry, HistoryEntry, MergeEntry, RenameEntry, TaskEntry
from everlearn.stats.moments import Integers

NONE = -1
TOLERANCE = 1e-6

Doubles = NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class State:
    """A card, reduced to numbers so that hundreds take little memory."""

    name: str
    version: str
    entries: Integers
    classes: list[str]
    named: Integers
    """For each class, the clock of its last rename."""
    keys: Integers
    rows: Integers
    """For each key, its class."""


class Share(NamedTuple):
    """What a state adds to a merge."""

    weight: float
    """Of its scatter."""
    classes: Integers
    """For each of its classes, the merged class or NONE."""
    weights: Doubles
    """Of each of its classes. They differ from `weight` only where images were forgotten."""


class Ledger:
    def __init__(self) -> None:
        self.entries: list[HistoryEntry] = []
        self.keys: dict[str, int] = {}
        self._places: dict[str, int] = {}

    def enter(self, card: Card, name: str) -> State:
        """A model to merge."""
        for entry in card.history:
            place = self._places.setdefault(entry.version, len(self.entries))
            if place == len(self.entries):
                self.entries.append(entry)
                for key in entry.images if isinstance(entry, TaskEntry) else ():
                    self.keys.setdefault(key, len(self.keys))
            elif self.entries[place] != entry:
                if not self.knows(entry):
                    raise EverlearnError(
                        f"{name} and another model disagree on what their task of {entry.time} "
                        "taught. One had a class renamed or forgotten by version 0.1.0, which kept "
                        "no record of that. Leave that one out."
                    )
                self.entries[place] = min(self.entries[place], entry, key=_preferred)
        return self.state(card, name)

    def knows(self, entry: HistoryEntry) -> bool:
        if (place := self._places.get(entry.version)) is None:
            return False
        own = self.entries[place]
        return (
            not (isinstance(own, TaskEntry) and isinstance(entry, TaskEntry))
            or own.images == entry.images
        )

    def lacks(self, card: Card) -> list[HistoryEntry]:
        """What that model has that none of those entered has. A merge adds nothing of its own."""
        return [at for at in card.history if not (isinstance(at, MergeEntry) or self.knows(at))]

    def state(self, card: Card, name: str) -> State:
        """Of a card that has nothing that the ledger `lacks`."""
        places = [self._places[at.version] for at in card.history if at.version in self._places]
        return State(
            name=name,
            version=card.version,
            entries=np.array(places, int),
            classes=list(map(sys.intern, card.classes)),
            named=np.array([origin.named for origin in card.origins], np.int64),
            keys=np.array([self.keys[key] for at in card.origins for key in at.keys], int),
            rows=np.array([row for row, at in enumerate(card.origins) for _ in at.keys], int),
        )


def _preferred(entry: HistoryEntry) -> tuple[bool, int, str]:
    """Of two copies of an entry. A name that one device has purged stays purged."""
    named = isinstance(entry, ForgetEntry) and any(each.name for each in entry.classes)
    return named or (isinstance(entry, RenameEntry) and bool(entry.names)), entry.clock, repr(entry)


class Union:
    """The history and the classes that the models of a ledger make together."""

    def __init__(self, ledger: Ledger, models: Sequence[State]) -> None:
        self._ledger, entries = ledger, ledger.entries
        order = sorted(range(len(entries)), key=lambda at: (entries[at].clock, entries[at].version))
        self.history = [entries[place] for place in order]
        tasks = [(at, task) for at in order if isinstance(task := entries[at], TaskEntry)]
        self._tasks = {task.version: place for place, task in tasks}
        self._cell_tasks = np.array([at for at, task in tasks for _ in task.images], int)
        self._cell_keys = np.array([ledger.keys[at] for _, of in tasks for at in of.images], int)
        self._cell_images = np.array([at for _, task in tasks for at in task.images.values()], int)
        self._forgets = {
            at: each for at, each in enumerate(entries) if isinstance(each, ForgetEntry)
        }
        self._forgotten_cells = {at: self._cells_of(each) for at, each in self._forgets.items()}
        self._all = np.arange(len(entries))
        self._kept = self._cells_in(self._all)
        self.classes = self._classes(models)
        """In the order that they were first taught."""

    def history_of(self, state: State) -> list[HistoryEntry]:
        return [self._ledger.entries[place] for place in state.entries.tolist()]

    def class_of_rows(self, state: State) -> Integers:
        """For each class of that state, the merged class or NONE."""
        classes = np.full(len(state.classes), NONE)
        np.maximum.at(classes, state.rows, self._class_of_key[state.keys])
        return classes

    def losing_images(self, state: State) -> set[int]:
        """The merged classes that lack images which that state has of them."""
        rows = self._row_of_cells(state)[~self._kept]
        return set(self.class_of_rows(state)[rows[rows != NONE]].tolist()) - {NONE}

    def shares(self, states: Sequence[State]) -> list[Share] | None:
        """For each state, such that every image counts once. Earlier states are preferred."""
        in_scatters = [self._in_scatter(state.entries) for state in states]
        if (weights := combination(in_scatters, self._in_scatter(self._all))) is None:
            return None
        shares = [
            Share(weight, self.class_of_rows(state), np.full(len(state.classes), weight))
            for state, weight in zip(states, weights.tolist(), strict=True)
        ]
        # Where one device forgot what another went on teaching, a class needs weights of its own.
        wanted, mixed = np.where(self._kept, self._class_of_key[self._cell_keys], NONE), set[int]()
        for state, share in zip(states, shares, strict=True):
            cells = np.flatnonzero((rows := self._row_of_cells(state)) != NONE)
            pairs = np.array([share.classes[rows[cells]], wanted[cells]])
            mixed.update(pairs[:, pairs[0] != pairs[1]].ravel().tolist() if share.weight else ())
        in_use = sorted(zip(states, shares, strict=True), key=lambda pair: not pair[1].weight)
        solved = all(self._correct(in_use, at, wanted == at) for at in mixed - {NONE})
        return shares if solved else None

    def _correct(
        self, states: Sequence[tuple[State, Share]], merged: int, wanted: NDArray[np.bool_]
    ) -> bool:
        rows, cells, missing = list[tuple[Share, int]](), [], wanted.astype(float)
        for state, share in states:
            for row in np.flatnonzero(share.classes == merged).tolist():
                rows.append((share, row))
                cells.append(self._row_of_cells(state) == row)
                missing -= share.weight * cells[-1]
        if (changes := combination(cells, missing)) is None:
            return False
        for (share, row), change in zip(rows, changes, strict=True):
            share.weights[row] += change
        return True

    def _classes(self, models: Sequence[State]) -> dict[str, Origin]:
        """Keys that are one class in any model stay so, under the latest name. Names then meet."""
        leaders, names = list(range(len(self._ledger.keys))), dict[int, tuple[int, str]]()

        def leader(key: int) -> int:
            while leaders[key] != key:
                leaders[key] = leaders[leaders[key]]
                key = leaders[key]
            return key

        for state in models:
            firsts = dict[int, int]()
            for key, row in zip(state.keys.tolist(), state.rows.tolist(), strict=True):
                leaders[leader(key)] = leader(firsts.setdefault(row, key))
        for state in models:
            for key, row in zip(state.keys.tolist(), state.rows.tolist(), strict=True):
                name = int(state.named[row]), state.classes[row]
                names[leader(key)] = max(name, names.get(leader(key), name))
        images = np.bincount(self._cell_keys, self._cell_images * self._kept, len(leaders))
        living = dict.fromkeys(map(leader, self._cell_keys[self._kept].tolist()))
        classes = {names[each][1]: Origin([], 0) for each in living}
        texts = list(self._ledger.keys)
        for key in dict.fromkeys(self._cell_keys.tolist()):
            if leader(key) in living:
                named, label = names[leader(key)]
                was = classes[label]
                classes[label] = Origin(
                    [*was.keys, texts[key]], was.images + int(images[key]), max(was.named, named)
                )
        return classes

    @cached_property
    def _class_of_key(self) -> Integers:
        classes = np.full(len(self._ledger.keys), NONE)
        for place, origin in enumerate(self.classes.values()):
            classes[[self._ledger.keys[key] for key in origin.keys]] = place
        return classes

    def _cells_of(self, forget: ForgetEntry) -> Integers:
        width, keys = len(self._ledger.keys), self._ledger.keys
        gone = [
            self._tasks[task] * width + keys[key]
            for each in forget.classes
            for task in each.tasks
            for key in each.keys
        ]
        return np.flatnonzero(np.isin(self._cell_tasks * width + self._cell_keys, gone))

    def _cells_in(self, entries: Integers) -> NDArray[np.bool_]:
        held = (has := np.isin(self._all, entries))[self._cell_tasks]
        for place, cells in self._forgotten_cells.items():
            held[cells] &= not has[place]
        return held

    def _row_of_cells(self, state: State) -> Integers:
        rows = np.full(len(self._ledger.keys), NONE)
        rows[state.keys] = state.rows
        return np.where(self._cells_in(state.entries), rows[self._cell_keys], NONE)

    def _in_scatter(self, entries: Integers) -> NDArray[np.bool_]:
        """For each entry, whether it is a task whose images are in that state's scatter."""
        has = np.isin(self._all, entries)
        for place, forget in self._forgets.items():
            has[[self._tasks[task] for task in forget.emptied]] &= not has[place]
        return has & np.isin(self._all, self._cell_tasks)


def combination(vectors: Sequence[NDArray[Any]], target: NDArray[Any]) -> Doubles | None:
    """The weights with which as few of the first vectors as possible add up to the target."""
    basis, chosen, missing = np.zeros((0, len(target))), list[int](), target.astype(float)
    for place, vector in enumerate(vectors):
        if np.linalg.norm(missing) < TOLERANCE:
            break
        new = vector - (basis @ vector) @ basis
        if (length := np.linalg.norm(new)) > TOLERANCE:
            basis, chosen = np.vstack([basis, new / length]), [*chosen, place]
            missing -= (basis[-1] @ missing) * basis[-1]
    if np.linalg.norm(missing) >= TOLERANCE:
        return None
    weights = np.zeros(len(vectors))
    if chosen:
        within = np.column_stack([basis @ vectors[place] for place in chosen])
        weights[chosen] = np.linalg.solve(within, basis @ target).round(7)
    return weights
