"""Reading folders as classes, and refusing a layout that shows them to be something else."""

import logging
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from everlearn.errors import EverlearnError
from everlearn.images.conventions import (
    is_annotation,
    is_container,
    is_sitting,
    is_unlabelled,
    split_of,
    subject_of,
)
from everlearn.images.filetypes import looks_like_image
from everlearn.images.folders import entries, files_under, is_hidden, leads_back, subfolders
from everlearn.images.lists import read_list
from everlearn.images.sources import Labelled
from everlearn.names import class_name, gist
from everlearn.results import Skipped

LIST_SUFFIXES = (".csv", ".tsv", ".jsonl")
SITTINGS_ADVICE = "If they are sittings of one class, number them, as in day1 and day2."

Classes = Mapping[Path, Sequence[Path]]
"""The files of each class folder."""

log = logging.getLogger(__name__)


def class_folders(root: Path) -> Labelled:
    """Each folder in `root` is a class."""
    found, classes = Labelled(), dict[Path, list[Path]]()
    for entry in entries(root):
        if not entry.is_dir():
            found.skipped += _loose(entry)
        elif is_unlabelled(entry.name):
            log.warning("Left out %s, whose name is no class. --label can teach it.", entry)
        elif not leads_back(entry):
            files, hidden = _visible(list(files_under(entry, frozenset([root.resolve()]))), root)
            found.skipped += hidden
            if not is_hidden(entry, root):
                classes[entry] = files
    _refuse_splits(root, classes)
    filled = {folder: files for folder, files in classes.items() if files}
    _refuse_listed(root, filled)
    _refuse_containers(root, filled, loose=bool(found.skipped))
    _refuse_too_high(root, filled)
    if empty := [folder.name for folder in classes if folder not in filled]:
        log.warning("Left out empty class folders: %s.", ", ".join(empty))
    for folder, files in filled.items():
        found.add(files, class_name(folder.name))
    return found


def one_class(folder: Path, label: str) -> Labelled:
    """All the files under a folder. An empty one stands for itself, to be reported."""
    files, hidden = _visible(list(files_under(folder)), folder)
    _refuse_listed(folder, {folder: files})
    inner = _inner_classes(folder, files)
    if len(inner) > 1 and gist(folder.absolute().name) != gist(label):
        raise EverlearnError(
            f"{folder} holds folders such as {inner[0]!r} and {inner[1]!r}, which would all become "
            f"{label!r}. If they are classes, leave out the label. {SITTINGS_ADVICE}"
        )
    found = Labelled(skipped=hidden)
    found.add(files or [folder], label)
    return found


def _loose(file: Path) -> list[Skipped]:
    if not file.exists():
        return [Skipped(str(file), "it is a link that leads nowhere")]
    return [Skipped(str(file), "it is in no class folder")] if looks_like_image(file.name) else []


def _visible(files: list[Path], top: Path) -> tuple[list[Path], list[Skipped]]:
    """With the hidden images among them, which are not taught but must not be lost unseen."""
    reason = "a dot at the start of a name hides it, so rename that file or folder"
    hidden = (file for file in files if is_hidden(file, top) and looks_like_image(file.name))
    visible = [file for file in files if not is_hidden(file, top)]
    return visible, [Skipped(str(file), reason) for file in hidden]


def _refuse_splits(root: Path, classes: Classes) -> None:
    """A class may be called "train", but not beside "test", nor where it holds the classes."""
    splits = defaultdict[tuple[str, ...], dict[str, str]](dict)
    for folder in classes:
        if split := split_of(folder.name):
            splits[subject_of(folder.name)][split] = folder.name
    named = next((found for found in splits.values() if len(found) > 1), None)
    if classes and len(splits[()]) == len(classes) and any(map(subfolders, classes)):
        named = splits[()]
    if named:
        raise EverlearnError(
            f"{root} holds splits ({', '.join(named.values())}), not classes. "
            "Name one of the folders in it."
        )


def _refuse_listed(root: Path, classes: Classes) -> None:
    """Refuse where a list in `root` sorts the files of one folder into several classes."""
    for file in _lists_in(root):
        try:
            listed = read_list(file)
        except EverlearnError:  # some other table
            continue
        labels = dict(zip(listed.images, listed.labels, strict=True))
        for folder, files in classes.items():
            if len({labels[each] for each in files if each in labels}) > 1:
                raise EverlearnError(
                    f"{file} sorts the images in {folder} into several classes. Give that list as "
                    "the data, or move it away if the folders are right."
                )


def _refuse_containers(root: Path, classes: Classes, *, loose: bool) -> None:
    """Refuse where no folder is a class: there is none, or only the likes of `images`."""
    containers = [folder for folder in classes if is_container(folder.name)]
    others = [each for each in classes if each not in containers and not is_annotation(each.name)]
    if others or (classes and not containers):
        return
    lists = [file for folder in (root, *containers) for file in _lists_in(folder)]
    advice = f"Arrange them as {root / 'CLASS' / 'photo.jpg'}"
    if lists:
        advice += f", or give the list {lists[0]} as the data"
    elif containers and subfolders(containers[0]):
        advice += f", or name {containers[0]}"
    elif containers or loose:
        advice += ", or name their class with --label NAME"
    named = f": {containers[0].name!r} is no name of a class" if containers else ""
    raise EverlearnError(f"There are no images in class folders under {root}{named}. {advice}.")


def _refuse_too_high(root: Path, classes: Classes) -> None:
    """Refuse where the classes lie one level further down, as in week1/apple and week2/pear."""
    inner = {folder: _inner_classes(folder, files) for folder, files in classes.items()}
    several = [folder for folder, names in inner.items() if len(names) > 1]
    wrong = [folder for folder, names in inner.items() if names and is_sitting(folder.name)]
    if not wrong and 2 * len(several) > len(classes):
        # The same few names in every class, such as kitchen and garden, are most likely places.
        if len({name for names in inner.values() for name in names}) <= len(several):
            log.warning(
                "%r counts as one class. If the classes are its folders, such as %r, name %s.",
                *(several[0].name, inner[several[0]][0], several[0]),
            )
        else:
            wrong = several
    if wrong:
        raise EverlearnError(
            f"The folders in {root} hold only folders, such as {wrong[0].name}/"
            f"{inner[wrong[0]][0]}. If those are the classes, name {wrong[0]}. {SITTINGS_ADVICE}"
        )


def _inner_classes(folder: Path, files: Sequence[Path]) -> list[str]:
    """The names of its subfolders, if they hold all its files and may well be classes."""
    places = [file.parts[len(folder.parts) :] for file in files]
    if any(len(parts) < 2 for parts in places):
        return []
    names = {parts[0] for parts in places}
    numbered = _are_numbered(names) and not is_sitting(folder.name)
    sittings = [name for name in names if is_sitting(name) or is_container(name)]
    return [] if numbered or 2 * len(sittings) >= len(names) else sorted(names)


def _are_numbered(names: Collection[str]) -> bool:
    return len(names) > 1 and len({re.sub(r"\d+", "", name) for name in names}) == 1


def _lists_in(folder: Path) -> list[Path]:
    files = (file for file in folder.glob("[!.]*") if file.suffix.lower() in LIST_SUFFIXES)
    return sorted(filter(Path.is_file, files))
