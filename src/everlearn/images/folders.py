"""What a folder means: which folders in it are the classes. Its structure decides, or the user."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from everlearn.errors import AmbiguousFolder, EverlearnError, require
from everlearn.images import conventions
from everlearn.images.files import (
    entries,
    existing_path,
    files_under,
    is_hidden,
    leads_back,
    subfolders,
)
from everlearn.images.formats import TABLE_SUFFIXES, is_image_or_clip, suffix_of
from everlearn.images.lists import has_label_heading, read_list
from everlearn.images.sources import LabelledImages
from everlearn.names import class_name, gist
from everlearn.results import Skipped

# In a pattern such as photos/{any}/{class}, by which a user says where the classes are.
CLASS, ANY = "{class}", "{any}"

Classes = Mapping[Path, Sequence[Path]]
"""The files of each class folder."""
Place = tuple[str, ...]
"""The names of the folders between a class folder and one of its images."""

log = logging.getLogger(__name__)


def class_folders(root: Path, *, certain: bool = False) -> LabelledImages:
    """Each folder in `root` is a class. Unless that is `certain`, it must be the only reading."""
    skipped: list[Skipped] = []
    classes = _classes_in(root, skipped)
    filled = {folder: files for folder, files in classes.items() if files}
    empty = [folder for folder in classes if folder not in filled]
    for folder, files in filled.items():
        _refuse_inner_splits(folder, files)
    if not certain:
        _refuse_splits(root, classes)
        _refuse_listed(_tables_in(root, headed=True), filled)
        _refuse_no_class(root, filled, loose=bool(skipped))
        _refuse_nested(root, filled)
        _refuse_labelled_elsewhere(root, filled, empty)
    if empty:
        log.warning("Left out empty class folders: %s.", ", ".join(each.name for each in empty))
    found = LabelledImages(skipped=skipped)
    for folder, files in filled.items():
        found.add(files, class_name(folder.name))
    return found


def one_class(folder: Path, label: str, *, certain: bool = False) -> LabelledImages:
    """All the files under a folder. An empty one stands for itself, to be reported."""
    files, hidden = _visible(list(files_under(folder)), folder)
    _refuse_inner_splits(folder, files)
    if not certain:
        _refuse_listed(_tables_in(folder, headed=True), {folder: files})
        _refuse_classes_as_one(folder, files, label)
    found = LabelledImages(skipped=hidden)
    found.add(files or [folder], label)
    return found


def is_pattern(path: Path) -> bool:
    return path.name in (CLASS, ANY) and not path.exists()


def read_pattern(pattern: Path, label: str | None) -> LabelledImages:
    require(
        (pattern.name == CLASS) == (label is None),
        f"End the pattern with {CLASS} and give no label, or end it with {ANY} and give one.",
    )
    found = LabelledImages()
    for folder in _matching(pattern.parent, found.skipped):
        if label is None:
            found.extend(class_folders(folder, certain=True))
        else:
            found.extend(one_class(folder, label, certain=True))
    return found


def _matching(pattern: Path, skipped: list[Skipped]) -> list[Path]:
    """Its folders. The images that lie above them go in `skipped`."""
    if ANY not in pattern.parts:
        return [existing_path(pattern)]
    parents = _matching(pattern.parent, skipped)
    folders = (each for parent in parents for each in _subfolders(parent, skipped))
    return [at for at in folders if pattern.name in (ANY, at.name) and not is_hidden(at, at.parent)]


def _subfolders(root: Path, skipped: list[Skipped]) -> list[Path]:
    """Those that may have classes. The images beside them go in `skipped`."""
    folders, listed = [], entries(root)
    unlabelled = conventions.unlabelled_among([each.name for each in listed if each.is_dir()])
    for entry in listed:
        if not entry.is_dir():
            skipped += _loose(entry)
        elif entry.name in unlabelled:
            log.warning("Left out %s, whose name is no class. --label can teach it.", entry)
        elif not leads_back(entry):
            folders.append(entry)
    return folders


def _classes_in(root: Path, skipped: list[Skipped]) -> Classes:
    classes = {}
    for folder in _subfolders(root, skipped):
        files, hidden = _visible(list(files_under(folder, frozenset([root.resolve()]))), root)
        skipped += hidden
        if not is_hidden(folder, root):
            if hidden and not files:
                raise EverlearnError(f"Every image in {folder} is hidden: {hidden[0].reason}.")
            classes[folder] = files
    return classes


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


def _refuse_no_class(root: Path, classes: Classes, *, loose: bool) -> None:
    if classes:
        return
    advice = f"Arrange them as {root / 'CLASS' / 'photo.jpg'}"
    if tables := _tables_in(root):
        advice += f", or give the list {tables[0]} as the data"
    if loose:
        advice += ", or name their class with --label NAME"
    raise EverlearnError(f"There are no images in class folders under {root}. {advice}.")


def _refuse_splits(root: Path, classes: Classes) -> None:
    """A class may be called "train", but not beside "test", nor where it holds the classes."""
    names = [folder.name for folder in classes]
    splits = conventions.splits_among(names)
    if all(map(conventions.is_split, names)) and any(map(subfolders, classes)):
        splits = names
    if splits:
        raise EverlearnError(
            f"{root} holds splits ({', '.join(splits)}), not classes. Name one of those."
        )


def _refuse_inner_splits(folder: Path, files: Sequence[Path]) -> None:
    names = sorted({place[0] for place in _places(folder, files) if place})
    if splits := conventions.splits_among(names):
        raise EverlearnError(
            f"{folder} holds {' and '.join(map(repr, splits))}, which would be learned with the "
            "rest. Move out what is not to be learned, or give a list of the images."
        )


def _refuse_listed(lists: Iterable[Path], classes: Classes) -> None:
    """Refuse where one of these lists sorts one folder's files into several classes."""
    for file in lists:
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


def _refuse_labelled_elsewhere(root: Path, classes: Classes, empty: Sequence[Path]) -> None:
    """A single folder may be no class if it comes with a table, or with a folder of notes."""
    if len(classes) != 1:
        return
    [folder] = classes
    _refuse_listed(sorted(root.glob("[!.]*.txt")), classes)
    of_notes = [each for each in empty if any(map(Path.is_file, each.glob("[!.]*.*")))]
    if beside := [*_tables_in(root), *_tables_in(folder), *of_notes]:
        raise AmbiguousFolder.of(
            root,
            f"{beside[0]} may hold the labels of the images in {folder}. If so, give those as a "
            "list.",
            {f"If they are all {folder.name!r}": root / CLASS},
        )


def _refuse_nested(root: Path, classes: Classes) -> None:
    """Refuse where the classes may as well lie further down, as in week1/apple and week2/pear."""
    nested = {
        folder: places for folder, files in classes.items() if (places := _inner(folder, files))
    }
    if not nested:
        return
    depth, inner = _first_fork(set().union(*nested.values()))
    outer = {folder.name for folder in classes}
    # With the same one folder in each, as in cat/images and dog/images, nothing else differs.
    only_wrapped = len(inner) == 1 and len(nested) == len(classes) > 1
    # Where most hold their photos themselves, they show which level the classes are on.
    outnumbered = 2 * len(nested) < len(classes) and outer.isdisjoint(inner)
    dated = any(conventions.is_date(folder.name) for folder in nested)
    if (only_wrapped or outnumbered) and not dated:
        if not only_wrapped:
            log.warning("%s counts as one class, with the folders in it.", next(iter(nested)))
        return
    below = root.joinpath(*[ANY] * (depth + 1), CLASS)
    parents = {file.parts[: len(below.parts) - 1] for at in nested for file in classes[at]}
    if len(parents) == 1:  # which needs no pattern
        below = Path(*parents.pop())
    raise AmbiguousFolder.of(
        root,
        f"{root} could mean two things, since {next(iter(nested))} holds folders.",
        {
            f"If the classes are {_some(inner)}": below,
            f"If they are {_some(outer)}": root / CLASS,
        },
    )


def _refuse_classes_as_one(folder: Path, files: Sequence[Path], label: str) -> None:
    """Refuse a label for a folder of classes, unless the folder is named for that label."""
    if not (places := _inner(folder, files)):
        return
    _, inner = _first_fork(places)
    stem, *other_stems = {re.sub(r"\d+", "", name) for name in inner}
    numbered = stem and not other_stems  # such as day1 and day2
    own = folder.absolute().name
    named = gist(label) == gist(own) or gist(label) in map(gist, conventions.words(own))
    if len(inner) > 1 and not named and (not numbered or label in inner):
        raise AmbiguousFolder.of(
            folder,
            f"{folder} holds the folders {_some(inner)}, which would all become {label!r}. If they "
            "are classes, leave out the label.",
            {"If they are one class": folder / ANY},
        )


def _inner(folder: Path, files: Sequence[Path]) -> set[Place]:
    """The places below it that may be classes, if those hold most of its images.

    A date is no class, and nor is the folder's own name again, as an archive unpacks. Each of
    those becomes `ANY`, or is dropped at the end of a place.
    """
    counts = Counter[Place]()
    for place, count in Counter(_places(folder, files)).items():
        dates = conventions.dates_in(place)
        names = [
            ANY if at in dates or name == folder.name else name for at, name in enumerate(place)
        ]
        while names and names[-1] == ANY:
            names.pop()
        counts[tuple(names)] += count
    return set() if 2 * counts[()] >= counts.total() else counts.keys() - {()}


def _first_fork(places: Collection[Place]) -> tuple[int, set[str]]:
    """The first depth at which they have several names, or else the last, and its names."""
    for depth in range(max(map(len, places))):
        names = {place[depth] for place in places if len(place) > depth} - {ANY}
        if len(names) > 1:
            break
    return depth, names


def _places(folder: Path, files: Sequence[Path]) -> list[Place]:
    return [file.parts[len(folder.parts) : -1] for file in files if is_image_or_clip(file.name)]


def _tables_in(folder: Path, *, headed: bool = False) -> list[Path]:
    """All of them, or those with a column that is `headed` as the labels."""
    files = (file for file in folder.glob("[!.]*") if suffix_of(file.name) in TABLE_SUFFIXES)
    return sorted(at for at in files if at.is_file() and (not headed or has_label_heading(at)))


def _some(names: Collection[str]) -> str:
    first = sorted(names)[:2]
    return ", ".join(map(repr, first)) + (" and so on" if len(names) > len(first) else "")
