"""What has been done to a model. Entries never change, so two histories join as sets do.

Entries refer to a class by a *key*, which is given when the class is first taught and outlives
renames. A *cell* is what one task taught under one key. `assignment.py` works out what a history
makes of each cell.
"""

import hashlib
from collections.abc import Iterable, Sequence
from datetime import datetime, timezone
from typing import TypedDict

import msgspec
from msgspec import Struct

VERSION_DIGITS = 16
ID_DIGITS = 12

Cell = tuple[str, str]
"""A task's version, and a class key."""


class EntryHeader(TypedDict):
    """The fields that every entry has."""

    version: str
    time: str
    clock: int


class _Entry(Struct, frozen=True, kw_only=True, gc=False, omit_defaults=True, tag_field="kind"):
    """Each kind's tag is stored in model files, and so must never change."""

    version: str
    """The model's version after this entry. It also names the entry."""
    time: str
    """What the device's clock said, which may be wrong."""
    clock: int
    """Microseconds, but always past the entry before, so that sorting keeps cause before effect."""

    @property
    def date(self) -> str:
        """Its time to the second, as users see it."""
        return datetime.fromisoformat(self.time).isoformat(timespec="seconds")


class TaskEntry(_Entry, frozen=True, kw_only=True, tag="task"):
    images: dict[str, int]
    """How many images each class was taught, by its key."""
    names: dict[str, str] = {}
    """The name of each key that this task brought in, until it is purged."""
    device: str | None = None
    epochs: int
    seed: int
    seconds: float
    held_out_accuracy: float | None = None
    prompts: str | None = None
    """The verdict on its prompts. It may be any text, so a new verdict needs no new format."""
    lead: float = 0.0
    """The log-loss that prompts on trial saved on its held-out images."""

    @property
    def id(self) -> str:
        return id_of(self.version)

    @property
    def cells(self) -> list[Cell]:
        return [(self.version, key) for key in self.images]


class _Decision(_Entry, frozen=True, kw_only=True):
    """An entry that another device may have contradicted without knowing of it."""

    overrides: list[str] = []
    """The earlier decisions on the same classes or cells that its device knew of."""


class RenameEntry(_Decision, frozen=True, kw_only=True, tag="rename"):
    keys: list[str]
    """They are one class from here on, which has the place of the first."""
    names: list[str]
    """The old name and the new one. It is empty once they are purged."""
    joined: bool


class ForgetEntry(_Decision, frozen=True, kw_only=True, tag="forget"):
    cells: list[Cell]
    """Those that the classes had here. Another device may have taught them more.

    It also overrides the moves that it knew of, so that it can be told from any that it did not.
    """


class UnlearnEntry(_Decision, frozen=True, kw_only=True, tag="unlearn"):
    cells: list[Cell]


class RestoreEntry(_Decision, frozen=True, kw_only=True, tag="restore"):
    cells: list[Cell]


class RelabelEntry(_Decision, frozen=True, kw_only=True, tag="relabel"):
    cells: list[Cell]
    key: str
    """That of the class which they move to."""
    names: dict[str, str] = {}
    """As for a task."""


class PurgeEntry(_Entry, frozen=True, kw_only=True, tag="purge"):
    cells: list[Cell]
    """Tombstones: whatever any file holds of these is dropped."""


class CalibrateEntry(_Entry, frozen=True, kw_only=True, tag="calibrate"):
    """A calibration belongs to its device, so a merge leaves these out."""

    rate: float
    images: int


class RegionEntry(_Entry, frozen=True, kw_only=True, tag="region"):
    """The device's region was moved. A merge leaves these out too."""


class MergeEntry(_Decision, frozen=True, kw_only=True, tag="merge"):
    models: list[str]
    """The versions of the models that were merged."""
    joined: list[list[str]] = []
    """Keys that met here under one name, and are one class from here on."""
    lost: list[Cell] = []
    """Cells that no model held apart from erased ones. They are tombstones too."""


HistoryEntry = (
    TaskEntry
    | RenameEntry
    | ForgetEntry
    | UnlearnEntry
    | RestoreEntry
    | RelabelEntry
    | PurgeEntry
    | CalibrateEntry
    | RegionEntry
    | MergeEntry
)


def id_of(version: str) -> str:
    """What users call the task that led to this version."""
    return version[:ID_DIGITS]


def version_of(*facts: object) -> str:
    return hashlib.sha256(msgspec.json.encode(facts)).hexdigest()[:VERSION_DIGITS]


def next_header(history: Sequence[HistoryEntry], version: str) -> EntryHeader:
    now = datetime.now(timezone.utc)
    clock = max(int(now.timestamp() * 1e6), history[-1].clock + 1 if history else 0)
    return EntryHeader(version=version, time=now.isoformat(timespec="microseconds"), clock=clock)


def renamed_since(history: Sequence[HistoryEntry], version: str, names: Iterable[str]) -> list[str]:
    """Today's names of the classes that had these names in that version."""
    today = list(names)
    versions = [entry.version for entry in history]
    if version not in versions:
        return today
    for entry in history[versions.index(version) + 1 :]:
        if isinstance(entry, RenameEntry) and entry.names:
            old, new = entry.names
            today = [new if name == old else name for name in today]
    return today
