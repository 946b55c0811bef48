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

from everlearn.results import Change, TaskRecord

VERSION_DIGITS = 16


class Stamp(TypedDict):
    version: str
    time: str
    clock: int


class _Entry(Struct, frozen=True, kw_only=True, gc=False, tag_field="kind", tag=str.lower):
    version: str
    """The model's after this entry. It also names the entry."""
    time: str
    clock: int
    """Microseconds, but always past the entry before, since a board's clock may be wrong."""


class Task(_Entry, frozen=True):
    images: dict[str, int]
    """By key."""
    epochs: int
    seed: int
    seconds: float
    held_out_accuracy: float | None
    prompts: str | None
    """The verdict, as any text so that a new one needs no new format."""


class Rename(_Entry, frozen=True):
    keys: list[str]
    names: list[str]
    """The old and the new, unless they were purged."""
    joined: bool


class Forgotten(Struct, frozen=True, gc=False):
    name: str | None
    """None once purged."""
    keys: list[str]
    tasks: list[str]
    """Those whose images went. Another device may have taught the class more."""


class Forget(_Entry, frozen=True):
    classes: list[Forgotten]
    emptied: list[str]
    """The tasks that left the scatter too, as all do when the last class goes."""


class Purge(_Entry, frozen=True):
    pass


class Calibrate(_Entry, frozen=True):
    rate: float
    images: int


class Merge(_Entry, frozen=True):
    models: list[str]
    """Their versions."""


Entry = Task | Rename | Forget | Purge | Calibrate | Merge


def version_of(*facts: object) -> str:
    return hashlib.sha256(msgspec.json.encode(facts)).hexdigest()[:VERSION_DIGITS]


def stamp_after(history: Sequence[Entry], version: str) -> Stamp:
    now = datetime.now(timezone.utc)
    clock = max(int(now.timestamp() * 1e6), history[-1].clock + 1 if history else 0)
    return Stamp(version=version, time=now.isoformat(timespec="seconds"), clock=clock)


def forgotten_in(history: Iterable[Entry]) -> Iterator[Forgotten]:
    return (each for entry in history if isinstance(entry, Forget) for each in entry.classes)


def purged(history: Sequence[Entry], kept_keys: set[str]) -> list[Entry]:
    """Without any name that a forgotten class has had."""

    def scrubbed(entry: Entry) -> Entry:
        if isinstance(entry, Forget):
            return replace(entry, classes=[replace(each, name=None) for each in entry.classes])
        gone = isinstance(entry, Rename) and kept_keys.isdisjoint(entry.keys)
        return replace(entry, names=[]) if gone else entry

    return list(map(scrubbed, history))


def task_records(history: Sequence[Entry], names: Mapping[str, str]) -> list[TaskRecord]:
    """The history as users read it. `names` has today's name for each key."""
    gone, records = dict[str, dict[str, str | None]](), list[TaskRecord]()
    for each in forgotten_in(history):
        for task in each.tasks:
            gone[task] = dict.fromkeys(each.keys, each.name) | gone.get(task, {})
    for entry in history:
        if isinstance(entry, Task):
            records.append(_record(entry, names, gone.get(entry.version, {})))
        elif records:
            kind = type(entry).__name__.lower()
            records[-1].changes.append(Change(kind, entry.time, entry.version, _summary(entry)))
    return records


def _record(task: Task, names: Mapping[str, str], gone: Mapping[str, str | None]) -> TaskRecord:
    kept = {names[key] for key in task.images if key not in gone}
    classes = Counter[str]()
    for key, images in task.images.items():
        if (name := gone[key] if key in gone else names[key]) is not None:
            while key in gone and name in kept:  # a rename has given its name to another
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


def _summary(entry: Entry) -> str:
    match entry:
        case Rename(names=[old, new], joined=joined):
            return f"{'joined' if joined else 'renamed'} {old} to {new}"
        case Rename():
            return "renamed a purged class"
        case Forget(classes=classes):
            return f"forgot {', '.join(each.name or 'a purged class' for each in classes)}"
        case Calibrate(rate=rate, images=images):
            return f"calibrated on {images} images, to a rate of {rate:g}"
        case Merge(models=models):
            return f"merged {', '.join(models)}"
    return "purged the undo copy and forgotten names"


def renamed_since(history: Sequence[Entry], version: str, names: Iterable[str]) -> list[str]:
    """What those names of that version's classes are today."""
    versions, today = [entry.version for entry in history], list(names)
    for entry in history[versions.index(version) + 1 :] if version in versions else ():
        if isinstance(entry, Rename) and entry.names:
            today = [entry.names[1] if name == entry.names[0] else name for name in today]
    return today
