"""A data set as files with labels, from any folder or list."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from everlearn.errors import AmbiguousFolder, EverlearnError
from everlearn.images.checking import report_skipped
from everlearn.images.files import existing_path, subfolders
from everlearn.images.find import find_labelled
from everlearn.images.list_formats import read_text
from everlearn.names import class_name
from everlearn.runtime.random import Key

HELD_OUT = 0.2
# Every seed of a sweep gets the same images, so that seeds can be compared.
SPLIT_KEY = Key(0, 0)

log = logging.getLogger(__name__)


class Example(NamedTuple):
    path: str
    label: str
    domain: str = ""


@dataclass(frozen=True)
class DataSet:
    train: list[Example]
    test: list[Example]
    classes: list[str]
    domains: Sequence[str] = ()
    """Both in the order that they are taught."""


def read_folder(data: str, *, by_domain: bool, encoding: str | None = None) -> DataSet:
    """With `train/` and `test/`, or to be split here. By domain, classes lie one level down."""
    root = existing_path(data).absolute()
    splits = {each.name.lower(): each for each in subfolders(root)} if root.is_dir() else {}

    def examples(top: Path) -> list[Example]:
        places = {each.name: each for each in subfolders(top)} if by_domain else {"": top}
        try:
            found = {domain: find_labelled(at, encoding=encoding) for domain, at in places.items()}
        except AmbiguousFolder as error:  # whose patterns name no data set
            raise EverlearnError(f"{error.cause} Give a list of the images.") from error
        for each in found.values():
            if each.skipped:
                report_skipped(each.skipped, len(each.images) + len(each.skipped), strict=False)
        return [
            Example(str(file), label, domain and class_name(domain))
            for domain, each in found.items()
            for file, label in zip(each.images, each.labels, strict=True)
        ]

    if splits.keys() >= {"train", "test"}:
        train, test = examples(splits["train"]), examples(splits["test"])
    else:
        train, test = held_out(examples(root), "test")
    classes = list(dict.fromkeys(each.label for each in train))
    if untaught := {each.label for each in test}.difference(classes):
        log.warning("Left out classes that have only test images: %s.", ", ".join(sorted(untaught)))
    if not by_domain:
        return DataSet(train, test, _ordered(classes, root / "order.txt", encoding))
    domains = list(dict.fromkeys(each.domain for each in train))
    return DataSet(train, test, classes, _ordered(domains, root / "order.txt", encoding))


def held_out(examples: Sequence[Example], purpose: str) -> tuple[list[Example], list[Example]]:
    """The rest, and a fifth of each class: at least one, unless that is all."""
    held = {
        place
        for group in _shuffled_classes(examples, purpose)
        for place in group[: max(round(HELD_OUT * len(group)), min(1, len(group) - 1))]
    }
    rest = [each for place, each in enumerate(examples) if place not in held]
    return rest, [examples[place] for place in sorted(held)]


def limited(examples: list[Example], most: int | None) -> list[Example]:
    """A smaller limit's images are among a larger one's."""
    if most is None:
        return examples
    kept = (place for group in _shuffled_classes(examples, "limit") for place in group[:most])
    return [examples[place] for place in sorted(kept)]


def _shuffled_classes(examples: Sequence[Example], purpose: str) -> Iterable[list[int]]:
    """The places of each class's images in each domain."""
    groups = defaultdict(list)
    for place, each in enumerate(examples):
        groups[each.label, each.domain].append(place)
    return (
        SPLIT_KEY.rng(f"{purpose} {name}").permutation(places).tolist()
        for name, places in groups.items()
    )


def _ordered(names: list[str], file: Path, encoding: str | None) -> list[str]:
    if not file.is_file():
        return names
    lines = (line.strip() for line in read_text(file, encoding).splitlines())
    order = [class_name(line) for line in lines if line]
    faults = {
        "names {!r}, which has no training images": sorted(set(order) - set(names)),
        "lacks {!r}": sorted(set(names) - set(order)),
        "names {!r} twice": [name for at, name in enumerate(order) if name in order[:at]],
    }
    for fault, found in faults.items():
        if found:
            raise EverlearnError(
                f"{file} {fault.format(found[0])}. Give each folder's name once, on a line of its "
                "own."
            )
    return order
