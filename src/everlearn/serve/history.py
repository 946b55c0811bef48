"""The service's answer to `/history`. Its names are part of /openapi.json."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from heapq import merge
from itertools import islice

from everlearn.model.changes import restorable_cells
from everlearn.model.history import (
    ForgetEntry,
    HistoryEntry,
    RelabelEntry,
    RestoreEntry,
    TaskEntry,
    UnlearnEntry,
)
from everlearn.model.model import Model
from everlearn.model.records import summary_of, task_record
from everlearn.names import spelling_key


@dataclass(frozen=True)
class Happening:
    kind: str
    """`task`, or a kind of change."""
    version: str
    time: str
    by: str | None
    """Who asked this server for it, if they said so since it started."""
    summary: str | None = None
    id: str | None = None
    device: str | None = None
    classes: dict[str, int] = field(default_factory=dict)
    """The images of each class that it taught, took back, restored or moved."""
    forgotten: list[str] = field(default_factory=list)
    """Those of the classes whose images `/restore` would bring back."""
    undone: bool = False
    """Whether it is a task that `/undo` took out of the history."""


@dataclass(frozen=True)
class History:
    version: str
    entries: list[Happening]
    """Newest first."""
    more: bool

    @classmethod
    def of(cls, model: Model, authors: Mapping[str, str], *, count: int, name: str) -> "History":
        """The latest entries. With a `name`, those of the classes that have it in theirs."""
        entries = _happenings(model, authors)
        if wanted := spelling_key(name):
            entries = (at for at in entries if any(wanted in spelling_key(n) for n in at.classes))
        found = list(islice(entries, count + 1))
        return cls(model.card.version, found[:count], more=len(found) > count)


def _happenings(model: Model, authors: Mapping[str, str]) -> Iterator[Happening]:
    card = model.card
    undone = sorted(card.undone, key=lambda task: -task.clock)
    for entry in merge(reversed(card.history), undone, key=lambda each: -each.clock):
        yield _happening(model, entry, authors.get(entry.version))


def _happening(model: Model, entry: HistoryEntry, by: str | None) -> Happening:
    assignment = model.assignment
    if isinstance(entry, TaskEntry):
        task = task_record(entry, assignment)
        return Happening(
            kind="task",
            version=task.version,
            time=task.time,
            by=by,
            id=task.id,
            device=task.device,
            classes=task.classes,
            forgotten=task.forgotten,
            undone=task.version not in assignment.tasks,
        )
    classes: dict[str, int] = {}
    if isinstance(entry, ForgetEntry | UnlearnEntry | RestoreEntry | RelabelEntry):
        for cell in entry.cells:
            if (name := assignment.name_of(cell)) and cell not in assignment.erased:
                classes[name] = classes.get(name, 0) + assignment.tasks[cell[0]].images[cell[1]]
    gone = {assignment.name_of(cell) for cell in restorable_cells(model, entry)}
    return Happening(
        kind=str(entry.__struct_config__.tag),
        version=entry.version,
        time=entry.date,
        by=by,
        summary=summary_of(entry, assignment),
        classes=classes,
        forgotten=[name for name in classes if name in gone],
    )
