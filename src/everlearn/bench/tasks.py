"""Cutting a data set into tasks, and the lists by which a run reads one task at a time."""

import json
import random
from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from everlearn.bench.datasets import (
    PUBLIC_SETS,
    DataSet,
    Sample,
    held_out,
    limited,
    read_folder,
    read_public_set,
)
from everlearn.bench.files import digest, write_json
from everlearn.bench.records import DataProtocol
from everlearn.errors import EverlearnError, require
from everlearn.results import OnProgress

USUAL_TASKS = 10


class TaskImages(NamedTuple):
    train: list[Sample]
    test: list[Sample]


def read_data(protocol: DataProtocol, progress: OnProgress) -> DataSet:
    """The images that the protocol uses, whatever the seed."""
    name, by_domain = protocol.data, protocol.by == "domain"
    if name in PUBLIC_SETS:
        require(
            not by_domain or PUBLIC_SETS[name].domains > 1,
            f"{name} has no domains. Use --by class.",
        )
        data = read_public_set(name, protocol.copy, progress)
    else:
        if not Path(name).exists():
            raise EverlearnError(
                f"There is no data at {name!r}. Give a folder, or one of: {', '.join(PUBLIC_SETS)}."
            )
        data = read_folder(name, by_domain=by_domain, encoding=protocol.encoding)
    train, test = (
        held_out(data.train, "validation") if protocol.validation else (data.train, data.test)
    )
    classes = data.classes[: protocol.classes]

    def used(examples: list[Sample], most: int | None) -> list[Sample]:
        chosen = set(classes)
        return limited([each for each in examples if each.label in chosen], most)

    return DataSet(
        used(train, protocol.images), used(test, protocol.test_images), classes, data.domains
    )


def describe_data(protocol: DataProtocol) -> str:
    """The data, with all that cuts it."""
    name = protocol.data
    cuts = [
        (protocol.classes, "the first {} classes"),
        (protocol.images, "up to {} training images a class"),
        (protocol.test_images, "up to {} test images a class"),
        (protocol.validation, "validation images"),
        (protocol.tasks, "{} tasks" if protocol.tasks != 1 else "one task"),
        (protocol.by == "domain", "by domain"),
        (protocol.stop_after, "stopped after task {}"),
    ]
    whole = PUBLIC_SETS[name].title if name in PUBLIC_SETS else Path(name).name
    return ", ".join([whole, *(text.format(count) for count, text in cuts if count)])


def task_count(protocol: DataProtocol, groups: int) -> int:
    """Of so many classes or domains. The papers' methods need two classes a task."""
    most = groups if protocol.by == "domain" else max(1, groups // 2)
    usual = most if protocol.by == "domain" else min(USUAL_TASKS, most)
    require(
        (count := protocol.tasks or usual) <= groups,
        f"There cannot be {count} tasks by {protocol.by}, as the data has {groups}. "
        f"Give --tasks {most} or fewer.",
    )
    return count


def split_into_tasks(data: DataSet, protocol: DataProtocol, seed: int) -> list[TaskImages]:
    """Where the classes do not divide evenly, the first tasks get one more."""
    order = list(data.domains if protocol.by == "domain" else data.classes)
    if protocol.shuffle and seed:
        random.Random(seed).shuffle(order)  # as the OS-Prompt program does, so that orders agree
    group, tasks = attrgetter("domain" if protocol.by == "domain" else "label"), []
    splits = [sorted(examples, key=group) for examples in (data.train, data.test)]
    groups = [{name: list(found) for name, found in groupby(split, group)} for split in splits]
    for places in np.array_split(range(len(order)), task_count(protocol, len(order))):
        train, test = ([each for at in places for each in of.get(order[at], [])] for of in groups)
        if not (train and test):
            raise EverlearnError(
                f"The task of {order[places[0]]!r} has no {'test' if train else 'training'} "
                "images. Add some, or make fewer tasks."
            )
        tasks.append(TaskImages(train, test))
    return tasks[: protocol.stop_after]


def write_lists(tasks: Sequence[TaskImages], out: Path) -> Path:
    """Their folder, which is named by what they list."""
    lists = {
        f"{number}-{split}.json": [each[:2] for each in examples]
        for number, task in enumerate(tasks, 1)
        for split, examples in task._asdict().items()
    }
    folder = out.absolute() / "tasks" / digest(lists)
    for name, pairs in lists.items():
        if not (folder / name).exists():
            write_json(folder / name, pairs, indent=None)
    return folder


def read_lists(folder: str, split: str, *numbers: int) -> tuple[list[str], list[str]]:
    """The paths and labels of these tasks."""
    files = (Path(folder, f"{number}-{split}.json") for number in numbers)
    pairs = [pair for file in files for pair in json.loads(file.read_bytes())]
    return [path for path, _ in pairs], [label for _, label in pairs]
