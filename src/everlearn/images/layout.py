"""Reading folders as classes, and refusing a layout that shows them to be something else."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from everlearn.errors import EverlearnError
from everlearn.images import conventions
from everlearn.images.filetypes import LIST_SUFFIXES, is_image_or_clip
from everlearn.images.folders import entries, files_under, is_hidden, leads_back, subfolders
from everlearn.images.lists import has_label_heading, read_list
from everlearn.images.sources import Labelled
from everlearn.names import class_name, gist
from everlearn.results import Skipped

SITTINGS_ADVICE = "If they are all one class, name them like day1 and day2."
# A cover photo beside the classes does not make their folder a class.
MOST_LOOSE = 1 / 3
MOST_PLACES = 3

Classes = Mapping[Path, Sequence[Path]]
"""The files of each class folder."""

log = logging.getLogger(__name__)


def class_folders(root: Path) -> Labelled:
    """Each folder in `root` is a class."""
    found, classes = Labelled(), dict[Path, list[Path]]()
    listed = entries(root)
    unlabelled = conventions.unlabelled_among([each.name for each in listed if each.is_dir()])
    for entry in listed:
        if not entry.is_dir():
            found.skipped += _loose(entry)
        elif entry.name in unlabelled:
            log.warning("Left out %s, whose name is no class. --label can teach it.", entry)
        elif not leads_back(entry):
            files, hidden = _visible(list(files_under(entry, frozenset([root.resolve()]))), root)
            found.skipped += hidden
            if not is_hidden(entry, root):
                if hidden and not files:
                    raise EverlearnError(f"Every image in {entry} is hidden: {hidden[0].reason}.")
                classes[entry] = files
    _refuse_splits(root, classes)
    filled = {folder: files for folder, files in classes.items() if files}
    _refuse_listed(root, filled)
    _refuse_containers(root, filled, loose=bool(found.skipped))
    _refuse_too_high(root, filled)
    for folder, files in filled.items():
        _refuse_parts(folder, files)
    if empty := [folder.name for folder in classes if folder not in filled]:
        log.warning("Left out empty class folders: %s.", ", ".join(empty))
    for folder, files in filled.items():
        found.add(files, class_name(folder.name))
    return found


def one_class(folder: Path, label: str) -> Labelled:
    """All the files under a folder. An empty one stands for itself, to be reported."""
    files, hidden = _visible(list(files_under(folder)), folder)
    _refuse_listed(folder, {folder: files})
    _refuse_parts(folder, files)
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
    return [Skipped(str(file), "it is in no class folder")] if is_image_or_clip(file.name) else []


def _visible(files: list[Path], top: Path) -> tuple[list[Path], list[Skipped]]:
    """With the hidden images among them, which are not taught but must not be lost unseen."""
    reason = "a dot at the start of a name hides it, so rename that file or folder"
    hidden = (file for file in files if is_hidden(file, top) and is_image_or_clip(file.name))
    visible = [file for file in files if not is_hidden(file, top)]
    return visible, [Skipped(str(file), reason) for file in hidden]


def _refuse_splits(root: Path, classes: Classes) -> None:
    """A class may be called "train", but not beside "test", nor where it holds the classes."""
    names = [folder.name for folder in classes]
    plain = all(conventions.split_of(name) and not conventions.subject_of(name) for name in names)
    if (
        splits := names
        if plain and any(map(subfolders, classes))
        else conventions.splits_among(names)
    ):
        raise EverlearnError(
            f"{root} holds splits ({', '.join(splits)}), not classes. Name one of those."
        )


def _refuse_listed(root: Path, classes: Classes) -> None:
    """Refuse where a list of labels in `root` sorts one folder's files into several classes."""
    for file in _tables_in(root):
        try:
            listed = read_list(file) if has_label_heading(file) else Labelled()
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
    folders = [each for each in classes if not conventions.is_annotation(each.name)] or [*classes]
    names = [folder.name for folder in folders]
    # One folder, or one in numbered parts, is no class if a file of labels comes with it.
    one = len(names) == 1 or (_are_numbered(names) and "images" in conventions.words(names[0]))
    tables = [*_tables_in(root, ".txt", ".xlsx"), *(_tables_in(folders[0]) if one else [])]
    lists = [file for file in tables if _is_named_for_labels(file)]
    if not (all(map(conventions.is_container, names)) or (one and lists)):
        return
    advice = f"Arrange them as {root / 'CLASS' / 'photo.jpg'}"
    if lists := lists or _tables_in(root):
        advice += f", or give the list {lists[0]} as the data"
    if folders and subfolders(folders[0]):
        advice += f", or name {folders[0]}"
    elif folders or loose:
        advice += ", or name their class with --label NAME"
    named = f": {names[0]!r} seems to be no name of a class" if names else ""
    raise EverlearnError(f"There are no images in class folders under {root}{named}. {advice}.")


def _refuse_too_high(root: Path, classes: Classes) -> None:
    """Refuse where the classes lie further down, as in week1/apple and week2/pear."""
    inner = {folder: _inner_classes(folder, files) for folder, files in classes.items()}
    wrong = [at for at, names in inner.items() if names and conventions.is_batch(at.name)]
    several = [at for at, names in inner.items() if len(names) > 1]
    if len(classes) > 1:  # among other classes, numbered folders are the sittings of one
        several = [folder for folder in several if not _are_numbered(inner[folder])]
    if not wrong and 2 * len(several) > len(classes):
        # A few names that recur, such as kitchen and garden, are most likely places.
        names = [name for folder in several for name in inner[folder]]
        if len(set(names)) < len(names) <= len(several) * max(len(several), MOST_PLACES):
            log.warning(
                "%r counts as one class. If the classes are its folders, such as %r, name %s.",
                *(several[0].name, names[0], several[0]),
            )
        else:
            wrong = several
    if wrong:
        raise EverlearnError(
            f"{wrong[0]} holds folders such as {inner[wrong[0]][0]!r}. If those are the classes, "
            f"name the folder that has them, and not {root}. {SITTINGS_ADVICE}"
        )


def _refuse_parts(folder: Path, files: Sequence[Path]) -> None:
    """Refuse a class whose folders are splits, or its images and their masks."""
    names = sorted({parts[0] for parts in _places(folder, files) if parts})
    masks = any(map(conventions.is_container, names)) and list(
        filter(conventions.is_annotation, names)
    )
    if parts := masks or conventions.splits_among(names):
        raise EverlearnError(
            f"{folder} holds {' and '.join(map(repr, parts))}, which would be learned with the "
            "rest. Move out what is not to be learned, or give a list of the images."
        )


def _inner_classes(folder: Path, files: Sequence[Path]) -> list[str]:
    """The names of folders below it that may well be classes, if those hold most of its images."""

    def may_be_class(name: str) -> bool:
        wrapper = (
            name == folder.name or conventions.is_container(name) or conventions.is_annotation(name)
        )
        split = conventions.split_of(name) and not conventions.subject_of(name)
        return not (wrapper or split or conventions.is_sitting(name))

    places = Counter(_places(folder, files))
    names = {parts: next(filter(may_be_class, parts), "") for parts in places}
    loose = sum(count for parts, count in places.items() if not names[parts])
    return [] if loose > MOST_LOOSE * places.total() else sorted(set(names.values()) - {""})


def _places(folder: Path, files: Sequence[Path]) -> list[tuple[str, ...]]:
    """The folders between it and each of its images."""
    return [file.parts[len(folder.parts) : -1] for file in files if is_image_or_clip(file.name)]


def _are_numbered(names: Collection[str]) -> bool:
    return len(names) > 1 and len({re.sub(r"\d+", "", name) for name in names}) == 1


def _is_named_for_labels(file: Path) -> bool:
    words = conventions.words(file.stem)
    return any(conventions.is_annotation(at) or at in ("classes", "train") for at in words)


def _tables_in(folder: Path, *more: str) -> list[Path]:
    files = (
        file for file in folder.glob("[!.]*") if file.suffix.lower() in (*LIST_SUFFIXES, *more)
    )
    return sorted(filter(Path.is_file, files))
