"""A model's history as users read it."""

from collections import Counter
from collections.abc import Iterable

from everlearn.model.assignment import Assignment
from everlearn.model.history import (
    CalibrateEntry,
    Cell,
    ForgetEntry,
    HistoryEntry,
    MergeEntry,
    RegionEntry,
    RelabelEntry,
    RenameEntry,
    RestoreEntry,
    TaskEntry,
    UnlearnEntry,
    id_of,
)
from everlearn.model.model import Model
from everlearn.names import listed
from everlearn.results import ChangeRecord, TaskRecord

PURGED = "a purged class"


def task_records(model: Model) -> list[TaskRecord]:
    records: list[TaskRecord] = []
    for entry in model.card.history:
        if isinstance(entry, TaskEntry):
            records.append(task_record(entry, model.assignment))
        elif records:
            kind = str(entry.__struct_config__.tag)
            summary = summary_of(entry, model.assignment)
            records[-1].changes.append(ChangeRecord(kind, entry.date, entry.version, summary))
    return records


def undone_records(model: Model) -> list[TaskRecord]:
    return [task_record(task, model.assignment) for task in model.card.undone]


def summary_of(entry: HistoryEntry, assignment: Assignment) -> str:
    def classes_of(cells: Iterable[Cell]) -> str:
        names = dict.fromkeys(assignment.name_of(cell) or PURGED for cell in cells)
        return listed(names, quoted=False)

    match entry:
        case RenameEntry(names=[old, new], joined=joined):
            return f"{'joined' if joined else 'renamed'} {old} to {new}"
        case RenameEntry():
            return f"renamed {PURGED}"
        case ForgetEntry(cells=cells):
            return (
                f"forgot {classes_of([at for at in cells if not assignment.stands(at)] or cells)}"
            )
        case UnlearnEntry(cells=cells):
            return f"unlearned {classes_of(cells)} in {tasks_in(cells)}"
        case RestoreEntry(cells=cells):
            return f"restored {classes_of(cells)} in {tasks_in(cells)}"
        case RelabelEntry(cells=cells, key=key):
            return f"moved photos of {tasks_in(cells)} to {assignment.names[key] or PURGED}"
        case CalibrateEntry(images=0):
            return "calibrated to call nothing unknown"
        case CalibrateEntry(rate=rate, images=images):
            return f"calibrated on {images} images, to a rate of {rate:g}"
        case RegionEntry():
            return "moved the region"
        case MergeEntry(models=models):
            return f"merged {len(models)} model(s), to version {entry.version}"
    return "purged what was taken back"


def tasks_in(cells: Iterable[Cell]) -> str:
    ids = dict.fromkeys(id_of(task) for task, _ in cells)
    return f"{'task' if len(ids) == 1 else 'tasks'} {listed(ids, quoted=False)}"


def task_record(task: TaskEntry, assignment: Assignment) -> TaskRecord:
    kept = {assignment.name_of(cell) for cell in task.cells if assignment.stands(cell)}
    classes = Counter[str]()
    for cell, images in zip(task.cells, task.images.values(), strict=True):
        if cell in assignment.erased:
            continue
        name = assignment.name_of(cell) or task.names.get(cell[1], PURGED)
        while name in kept and not assignment.stands(cell):  # another class now has its name
            name = f"{name} (forgotten)"
        classes[name] += images
    return TaskRecord(
        id=task.id,
        device=task.device,
        time=task.date,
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
