"""What has been done to a model. Entries are only ever added, so two histories join as sets do.

Tasks refer to a class by a key, which is given when the class is first taught and outlives renames.
"""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime, timezone
from typing import TypedDict

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from everlearn.results import ChangeRecord, TaskRecord

VERSION_DIGITS = 16


class EntryHeader(TypedDict):
    """The fields that every entry has."""

    version: str
    time: str
    clock: int


class _Entry(Struct, frozen=True, kw_only=True, gc=False, tag_field="kind"):
    """Each kind's tag is stored in model files, and so must never change."""

    version: str
    """The model's version after this entry. It also names the entry."""
    time: str
    clock: int
    """Microseconds, but always past the entry before, since a board's clock may be wrong."""


class TaskEntry(_Entry, frozen=True, tag="task"):
    images: dict[str, int]
    """How many images each class was taught, by its key."""
    epochs: int
    seed: int
    seconds: float
    held_out_accuracy: float | None
    prompts: str | None
    """The verdict on its prompts. It may be any text, so a new verdict needs no new format."""


class RenameEntry(_Entry, frozen=True, tag="rename"):
    keys: list[str]
    names: list[str]
    """The old name and the new one. It is empty once they are purged."""
    joined: bool


class ForgottenClass(Struct, frozen=True, gc=False):
    name: str | None
    """None once purged."""
    keys: list[str]
    tasks: list[str]
    """The tasks whose images were forgotten. Another device may have taught the class more."""


class ForgetEntry(_Entry, frozen=True, tag="forget"):
    classes: list[ForgottenClass]
    emptied: list[str]
    """The tasks that were also taken out of the scatter, as all are when the last class goes."""


class PurgeEntry(_Entry, frozen=True, tag="purge"):
    pass


class CalibrateEntry(_Entry, frozen=True, tag="calibrate"):
    rate: float
    images: int


class MergeEntry(_Entry, frozen=True, tag="merge"):
    models: list[str]
    """The versions of the models that were merged."""


HistoryEntry = TaskEntry | RenameEntry | ForgetEntry | PurgeEntry | CalibrateEntry | MergeEntry


def version_of(*facts: object) -> str:
    return hashlib.sha256(msgspec.json.encode(facts)).hexdigest()[:VERSION_DIGITS]


def next_header(history: Sequence[HistoryEntry], version: str) -> EntryHeader:
    now = datetime.now(timezone.utc)
    clock = max(int(now.timestamp() * 1e6), history[-1].clock + 1 if history else 0)
    return EntryHeader(version=version, time=now.isoformat(timespec="seconds"), clock=clock)


def forgotten_in(history: Iterable[HistoryEntry]) -> Iterator[ForgottenClass]:
    return (each for entry in history if isinstance(entry, ForgetEntry) for each in entry.classes)


def purged(history: Sequence[HistoryEntry], kept_keys: set[str]) -> list[HistoryEntry]:
    """The history without any name that a forgotten class has had."""

    def scrubbed(entry: HistoryEntry) -> HistoryEntry:
        if isinstance(entry, ForgetEntry):
            return replace(entry, classes=[replace(each, name=None) for each in entry.classes])
        if isinstance(entry, RenameEntry) and kept_keys.isdisjoint(entry.keys):
            return replace(entry, names=[])
        return entry

    return list(map(scrubbed, history))


def task_records(history: Sequence[HistoryEntry], names: Mapping[str, str]) -> list[TaskRecord]:
    """The history as users read it. `names` has today's name for each key."""
    gone: dict[str, dict[str, str | None]] = {}  # for each task, its forgotten classes by key
    for each in forgotten_in(history):
        for task in each.tasks:
            gone[task] = dict.fromkeys(each.keys, each.name) | gone.get(task, {})
    records: list[TaskRecord] = []
    for entry in history:
        if isinstance(entry, TaskEntry):
            records.append(_record(entry, names, gone.get(entry.version, {})))
        elif records:
            kind = str(entry.__struct_config__.tag)
            records[-1].changes.append(
                ChangeRecord(kind, entry.time, entry.version, _summary(entry))
            )
    return records


def _record(
    task: TaskEntry, names: Mapping[str, str], gone: Mapping[str, str | None]
) -> TaskRecord:
    kept = {names[key] for key in task.images if key not in gone}
    classes = Counter[str]()
    for key, images in task.images.items():
        name = gone[key] if key in gone else names[key]
        if name is None:  # it was purged
            continue
        while key in gone and name in kept:  # a rename has given its name to another class
            name = f"{name} (forgotten)"
        classes[name] += images
    return TaskRecord(
        time=task.time,
        version=task.version,
        classes=dict(classes),
        forgotten=[name for name in classes if name not in kept],
        epochs=task.epochs,
        seed=task.seed,
        seconds=task.seconds,
        held_out_accuracy=task.held_out_accuracy,
        prompts=task.prompts,
        changes=[],
    )


def _summary(entry: HistoryEntry) -> str:
    match entry:
        case RenameEntry(names=[old, new], joined=joined):
            return f"{'joined' if joined else 'renamed'} {old} to {new}"
        case RenameEntry():
            return "renamed a purged class"
        case ForgetEntry(classes=classes):
            return f"forgot {', '.join(each.name or 'a purged class' for each in classes)}"
        case CalibrateEntry(rate=rate, images=images):
            return f"calibrated on {images} images, to a rate of {rate:g}"
        case MergeEntry(models=models):
            return f"merged {', '.join(models)}"
    return "purged the undo copy and forgotten names"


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
