"""What a history makes of each cell: whether it stands, and in which class.

Devices decide things without knowing of each other. A decision holds until one overrides it by
name. Of several that hold, a removal wins over a restoration, and otherwise the latest wins.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TypeVar

from msgspec.structs import replace

from everlearn.model.history import (
    Cell,
    ForgetEntry,
    HistoryEntry,
    MergeEntry,
    PurgeEntry,
    RelabelEntry,
    RenameEntry,
    RestoreEntry,
    TaskEntry,
    UnlearnEntry,
)

Switch = ForgetEntry | UnlearnEntry | RestoreEntry
Decision = TypeVar("Decision", bound=Switch | RelabelEntry | RenameEntry)
Fate = tuple[bool, str | None]
"""Whether a cell stands, and the name of its class."""


class Assignment:
    """Raises KeyError if the history refers to a task or a class that it lacks."""

    def __init__(self, history: Sequence[HistoryEntry]) -> None:
        self._history = history
        self.tasks: dict[str, TaskEntry] = {}
        """By their versions."""
        self.erased: set[Cell] = set()
        self._first_names: dict[str, str] = {}
        self._leaders: dict[str, str] = {}
        """Keys that are one class lead to one of them. They are in the order of first use."""
        self._overridden_by_merges: set[str] = set()
        self._switches = defaultdict[Cell, list[Switch]](list)
        self._moves = defaultdict[Cell, list[RelabelEntry]](list)
        for entry in history:
            self._take_in(entry)

        self._renames = defaultdict[str, list[RenameEntry]](list)
        for entry in history:
            if isinstance(entry, RenameEntry):
                self._renames[self.leader(entry.keys[0])].append(entry)
        self._keys_led = defaultdict[str, list[str]](list)
        for key in self._leaders:
            self._keys_led[self.leader(key)].append(key)
        self.names: dict[str, str | None] = {}
        """Today's name of each key, or None once it is purged."""
        for leader, keys in self._keys_led.items():
            self.names |= dict.fromkeys(keys, self._name_of(leader))

        self._last_moves = {cell: _latest(self._holding(its)) for cell, its in self._moves.items()}
        self.removed = self.erased | {
            cell
            for cell, switches in self._switches.items()
            if any(self._removes(each, cell) for each in self._holding(switches))
        }
        """The cells that do not stand."""
        self.images = self._images_by_key()
        """How many stand under each key."""
        self.classes = self._classes()
        """The leading keys of each class's name, in the order that they were first taught."""

    def key_of(self, cell: Cell) -> str:
        move = self._last_moves.get(cell)
        return move.key if move else cell[1]

    def leader(self, key: str) -> str:
        """The key that stands for all that were joined with this one."""
        while self._leaders[key] != key:
            key = self._leaders[key]
        return key

    def stands(self, cell: Cell) -> bool:
        return cell[0] in self.tasks and cell not in self.removed

    def name_of(self, cell: Cell) -> str | None:
        """That of its class, whether or not it stands."""
        return self.names.get(self.key_of(cell))

    def fate_of(self, cell: Cell) -> Fate:
        return self.stands(cell), self.name_of(cell)

    def cells(self) -> Iterable[Cell]:
        return (cell for task in self.tasks.values() for cell in task.cells)

    def images_in(self, cell: Cell) -> int:
        return self.tasks[cell[0]].images[cell[1]]

    def switches_of(self, cells: Iterable[Cell]) -> list[str]:
        """What a new removal or restoration of these cells overrides."""
        return _open_versions(self._switches.get(cell, []) for cell in cells)

    def moves_of(self, cells: Iterable[Cell]) -> list[str]:
        """What a new move of these cells overrides."""
        return _open_versions(self._moves.get(cell, []) for cell in cells)

    def renames_of(self, leaders: Iterable[str]) -> list[str]:
        """What a new name for these leading keys overrides."""
        return _open_versions(self._renames.get(leader, []) for leader in leaders)

    def renames_from_the_future(self, now: str) -> list[str]:
        """Those that would beat another device's rename only because their clock was ahead."""
        found = []
        for renames in map(self._holding, self._renames.values()):
            if any(each.time <= now for each in renames):
                found += [each.version for each in renames if each.time > now]
        return found

    def without_erased_names(self) -> list[HistoryEntry]:
        """The history, without any name of a class that has nothing left to restore."""
        cells = [cell for cell in self.cells() if cell not in self.erased]
        # A move that has lost to a later one wins again if a device overrides only that one.
        moves = (move for cell in cells for move in self._holding(self._moves.get(cell, [])))
        in_use = {*map(self.key_of, cells), *(move.key for move in moves)}
        kept = {key for each in in_use for key in self._keys_led[self.leader(each)]}

        def scrubbed(entry: HistoryEntry) -> HistoryEntry:
            if isinstance(entry, TaskEntry | RelabelEntry) and not entry.names.keys() <= kept:
                names = {key: name for key, name in entry.names.items() if key in kept}
                return replace(entry, names=names)
            if isinstance(entry, RenameEntry) and entry.keys[0] not in kept:
                return replace(entry, names=[])
            return entry

        return list(map(scrubbed, self._history))

    def _take_in(self, entry: HistoryEntry) -> None:
        match entry:
            case TaskEntry():
                self.tasks[entry.version] = entry
                self._introduce(entry.names, entry.images)
            case RelabelEntry():
                self._introduce(entry.names, [entry.key])
                for cell in entry.cells:
                    self._moves[cell].append(entry)
            case ForgetEntry() | UnlearnEntry() | RestoreEntry():
                for cell in entry.cells:
                    self._switches[cell].append(entry)
            case RenameEntry():
                self._join(entry.keys)
            case PurgeEntry():
                self.erased.update(entry.cells)
            case MergeEntry():
                self.erased.update(entry.lost)
                self._overridden_by_merges.update(entry.overrides)
                for keys in entry.joined:
                    self._join(keys)

    def _introduce(self, names: dict[str, str], keys: Iterable[str]) -> None:
        for key, name in names.items():
            self._first_names.setdefault(key, name)
        for key in (*names, *keys):
            self._leaders.setdefault(key, key)

    def _join(self, keys: Sequence[str]) -> None:
        for key in {*keys, *map(self.leader, keys)}:
            self._leaders[key] = keys[0]

    def _removes(self, switch: Switch, cell: Cell) -> bool:
        if isinstance(switch, ForgetEntry) and (move := self._last_moves.get(cell)):
            # Forgetting a class spares what another device had moved out of it meanwhile.
            return move.version in switch.overrides
        return not isinstance(switch, RestoreEntry)

    def _holding(self, decisions: list[Decision]) -> list[Decision]:
        """Those of the decisions on one thing that nothing has overridden."""
        holding = _not_overridden(decisions)
        credible = [each for each in holding if each.version not in self._overridden_by_merges]
        return credible or holding

    def _name_of(self, leader: str) -> str | None:
        if renames := self._holding([each for each in self._renames[leader] if each.names]):
            return _latest(renames).names[1]
        keys = (leader, *self._keys_led[leader])
        return next((self._first_names[key] for key in keys if key in self._first_names), None)

    def _images_by_key(self) -> dict[str, int]:
        images = dict.fromkeys(self._leaders, 0)
        for task in self.tasks.values():
            for key, count in task.images.items():
                if (cell := (task.version, key)) not in self.removed:
                    images[self.key_of(cell)] += count
        return images

    def _classes(self) -> dict[str, list[str]]:
        classes: dict[str, list[str]] = {}
        for key in self._leaders:
            if any(self.images[each] for each in self._keys_led.get(key, ())):
                if (name := self.names[key]) is None:
                    raise KeyError(f"the name of class {key}")
                classes.setdefault(name, []).append(key)
        return classes


def _latest(decisions: Iterable[Decision]) -> Decision:
    return max(decisions, key=lambda each: (each.time, each.clock, each.version))


def _not_overridden(decisions: list[Decision]) -> list[Decision]:
    """Those of the decisions on one thing that none of the others overrides."""
    overridden = {version for each in decisions for version in each.overrides}
    return [each for each in decisions if each.version not in overridden]


def _open_versions(decisions: Iterable[list[Decision]]) -> list[str]:
    """From the decisions on each of several things."""
    return sorted({each.version for own in decisions for each in _not_overridden(own)})
