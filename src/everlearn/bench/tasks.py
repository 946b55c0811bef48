"""Splitting a data set into tasks, and the lists by which a run reads one task at a time."""

import json
import random
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from everlearn.bench.datasets import DataSet, Sample
from everlearn.bench.files import json_digest, write_json
from everlearn.bench.records import DataProtocol
from everlearn.errors import EverlearnError, require

DEFAULT_TASKS = 10


class TaskSamples(NamedTuple):
    train: list[Sample]
    test: list[Sample]


class ImageList(NamedTuple):
    """Images and their labels, in the form that `learn` and `evaluate` take."""

    paths: list[str]
    labels: list[str]


def task_count(protocol: DataProtocol, groups: int) -> int:
    """The number of tasks to make of so many classes or domains."""
    if protocol.by == "domain":
        most = default = groups
    else:
        most = max(1, groups // 2)  # the papers' methods need two classes a task
        default = min(DEFAULT_TASKS, most)
    count = protocol.tasks or default
    require(
        count <= groups,
        f"There cannot be {count} tasks by {protocol.by}, as the data has {groups}. "
        f"Give --tasks {most} or fewer.",
    )
    return count


def split_into_tasks(data: DataSet, protocol: DataProtocol, seed: int) -> list[TaskSamples]:
    """Share the classes or domains among the tasks. The first tasks take any that are left over."""
    by_domain = protocol.by == "domain"
    order = list(data.domains if by_domain else data.classes)
    if protocol.shuffle and seed:
        random.Random(seed).shuffle(order)  # as the OS-Prompt program does, so that orders agree
    train_groups = _grouped(data.train, by_domain=by_domain)
    test_groups = _grouped(data.test, by_domain=by_domain)

    tasks = []
    for indices in np.array_split(range(len(order)), task_count(protocol, len(order))):
        names = [order[index] for index in indices]
        train = [sample for name in names for sample in train_groups[name]]
        test = [sample for name in names for sample in test_groups[name]]
        if not (train and test):
            raise EverlearnError(
                f"The task of {names[0]!r} has no {'test' if train else 'training'} "
                "images. Add some, or make fewer tasks."
            )
        tasks.append(TaskSamples(train, test))
    return tasks[: protocol.stop_after]


def _grouped(samples: list[Sample], *, by_domain: bool) -> defaultdict[str, list[Sample]]:
    groups = defaultdict(list)
    for sample in samples:
        groups[sample.domain if by_domain else sample.label].append(sample)
    return groups


def write_task_lists(tasks: Sequence[TaskSamples], out: Path) -> Path:
    """Write each task's paths and labels into a folder named by their hash, and return that."""
    lists = {}
    for number, task in enumerate(tasks, 1):
        for split, samples in (("train", task.train), ("test", task.test)):
            lists[f"{number}-{split}.json"] = [(sample.path, sample.label) for sample in samples]
    folder = out.absolute() / "tasks" / json_digest(lists)
    for name, pairs in lists.items():
        if not (folder / name).exists():
            write_json(folder / name, pairs, indent=None)
    return folder


def read_task_lists(folder: str, split: str, *numbers: int) -> ImageList:
    """The "train" or "test" images of the tasks with these numbers, which start from 1."""
    files = (Path(folder, f"{number}-{split}.json") for number in numbers)
    pairs = [pair for file in files for pair in json.loads(file.read_bytes())]
    return ImageList([path for path, _ in pairs], [label for _, label in pairs])
