"""What a folder means: which of the folders in it are the classes.

Its structure decides. Where that could mean two things the folder is refused, and the user says
where the classes are with a pattern, such as photos/{any}/{class}.
"""

import logging
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from everlearn.errors import AmbiguousFolder, EverlearnError, require
from everlearn.images import conventions
from everlearn.images.files import (
    existing_path,
    files_under,
    folder_entries,
    is_hidden,
    links_to_ancestor,
    subfolders,
)
from everlearn.images.formats import is_image_or_clip, suffix_of
from everlearn.images.list_formats import TABLE_SUFFIXES
from everlearn.images.lists import has_label_heading, read_list
from everlearn.images.sources import LabelledImages
from everlearn.names import class_name, spelling_key
from everlearn.results import Skipped

CLASS = "{class}"
ANY = "{any}"
HIDDEN_REASON = "a dot at the start of a name hides it, so rename that file or folder"

ClassFolders = Mapping[Path, Sequence[Path]]
"""The files of each class folder."""
Subpath = tuple[str, ...]
"""The names of the folders between a class folder and one of its images."""

log = logging.getLogger(__name__)


def read_class_folders(root: Path, *, certain: bool = False) -> LabelledImages:
    """Each folder in `root` as a class. Unless that is `certain`, it must be the only meaning."""
    found = LabelledImages()
    folders = _list_class_folders(root, found.skipped)
    classes = {folder: files for folder, files in folders.items() if files}
    empty = [folder for folder, files in folders.items() if not files]
    for folder, files in classes.items():
        _refuse_splits_in_class(folder, files)
    if not certain:
        _refuse_splits_as_classes(root, list(folders))
        _refuse_if_list_disagrees(_label_lists_in(root), classes)
        _require_classes(root, classes, has_loose_images=bool(found.skipped))
        _refuse_nested_classes(root, classes)
        _refuse_labels_kept_elsewhere(root, classes, empty)
    if empty:
        log.warning("Left out empty class folders: %s.", ", ".join(each.name for each in empty))
    for folder, files in classes.items():
        found.add(files, class_name(folder.name))
    return found


def read_one_class(folder: Path, label: str, *, certain: bool = False) -> LabelledImages:
    """All the files under a folder as one class. Unless that is `certain`, it must seem one."""
    files, hidden = _set_aside_hidden(files_under(folder), folder)
    _refuse_splits_in_class(folder, files)
    if not certain:
        _refuse_if_list_disagrees(_label_lists_in(folder), {folder: files})
        _refuse_classes_under_one_label(folder, files, label)
    found = LabelledImages(skipped=hidden)
    found.add(files or [folder], label)  # an empty folder is reported as an unreadable image
    return found


def is_pattern(path: Path) -> bool:
    return path.name in (CLASS, ANY) and not path.exists()


def read_pattern(pattern: Path, label: str | None) -> LabelledImages:
    """The images of every folder that matches a pattern."""
    require(
        pattern.name == (CLASS if label is None else ANY),
        f"End the pattern with {CLASS} and give no label, or end it with {ANY} and give one.",
    )
    found = LabelledImages()
    for folder in _matching_folders(pattern.parent, found.skipped):
        if label is None:
            found.extend(read_class_folders(folder, certain=True))
        else:
            found.extend(read_one_class(folder, label, certain=True))
    return found


# Listing the folders. The images that belong to no class are added to `skipped`.


def _matching_folders(pattern: Path, skipped: list[Skipped]) -> list[Path]:
    if ANY not in pattern.parts:
        return [existing_path(pattern)]
    return [
        folder
        for parent in _matching_folders(pattern.parent, skipped)
        for folder in _candidate_folders(parent, skipped)
        if pattern.name in (ANY, folder.name) and not is_hidden(folder, parent)
    ]


def _list_class_folders(root: Path, skipped: list[Skipped]) -> ClassFolders:
    classes = {}
    for folder in _candidate_folders(root, skipped):
        files, hidden = _set_aside_hidden(files_under(folder, avoiding=[root]), root)
        skipped += hidden
        if is_hidden(folder, root):
            continue
        if hidden and not files:
            raise EverlearnError(f"Every image in {folder} is hidden: {HIDDEN_REASON}.")
        classes[folder] = files
    return classes


def _candidate_folders(root: Path, skipped: list[Skipped]) -> list[Path]:
    """The folders in `root` that may be classes, or hold them."""
    entries = folder_entries(root)
    unlabelled = conventions.unlabelled_among([each.name for each in entries if each.is_dir()])
    folders = []
    for entry in entries:
        if not entry.exists():
            skipped.append(Skipped(str(entry), "it is a link that leads nowhere"))
        elif not entry.is_dir():
            if is_image_or_clip(entry.name):
                skipped.append(Skipped(str(entry), "it is in no class folder"))
        elif entry.name in unlabelled:
            log.warning("Left out %s, whose name is no class. --label can teach it.", entry)
        elif not links_to_ancestor(entry):
            folders.append(entry)
    return folders


def _set_aside_hidden(files: Iterable[Path], top: Path) -> tuple[list[Path], list[Skipped]]:
    """The visible files, and the hidden images, which are not taught but must be reported."""
    visible, hidden = [], []
    for file in files:
        if not is_hidden(file, top):
            visible.append(file)
        elif is_image_or_clip(file.name):
            hidden.append(Skipped(str(file), HIDDEN_REASON))
    return visible, hidden


# Folders that are not classes


def _require_classes(root: Path, classes: ClassFolders, *, has_loose_images: bool) -> None:
    if classes:
        return
    advice = f"Arrange them as {root / 'CLASS' / 'photo.jpg'}"
    if tables := _tables_in(root):
        advice += f", or give the list {tables[0]} as the data"
    if has_loose_images:
        advice += ", or name their class with --label NAME"
    raise EverlearnError(f"There are no images in class folders under {root}. {advice}.")


def _refuse_splits_as_classes(root: Path, folders: Sequence[Path]) -> None:
    """A class may be called "train", but not beside "test", nor where it holds the classes."""
    names = [folder.name for folder in folders]
    if all(map(conventions.is_split, names)) and any(map(subfolders, folders)):
        splits = names
    else:
        splits = conventions.splits_among(names)
    if splits:
        raise EverlearnError(
            f"{root} holds splits ({', '.join(splits)}), not classes. Name one of those."
        )


def _refuse_splits_in_class(folder: Path, files: Sequence[Path]) -> None:
    """Refuse cat/train beside cat/test."""
    names = sorted({subpath[0] for subpath in _subpaths(folder, files) if subpath})
    if splits := conventions.splits_among(names):
        raise EverlearnError(
            f"{folder} holds {' and '.join(map(repr, splits))}, which would be learned with the "
            "rest. Move out what is not to be learned, or give a list of the images."
        )


# Labels that are kept in a file


def _refuse_if_list_disagrees(lists: Iterable[Path], classes: ClassFolders) -> None:
    """Refuse where one of these lists sorts one folder's files into several classes."""
    for list_file in lists:
        try:
            listed = read_list(list_file)
        except EverlearnError:  # some other table
            continue
        labels = dict(zip(listed.images, listed.labels, strict=True))
        for folder, files in classes.items():
            if len({labels[file] for file in files if file in labels}) > 1:
                raise EverlearnError(
                    f"{list_file} sorts the images in {folder} into several classes. Give that "
                    "list as the data, or move it away if the folders are right."
                )


def _refuse_labels_kept_elsewhere(root: Path, classes: ClassFolders, empty: Sequence[Path]) -> None:
    """A single folder may be no class if it comes with a table, or with a folder of annotations."""
    if len(classes) != 1:
        return
    [folder] = classes
    _refuse_if_list_disagrees(sorted(root.glob("[!.]*.txt")), classes)
    annotation_folders = [each for each in empty if any(map(Path.is_file, each.glob("[!.]*.*")))]
    suspects = [*_tables_in(root), *_tables_in(folder), *annotation_folders]
    if suspects:
        raise AmbiguousFolder.of(
            root,
            f"{suspects[0]} may hold the labels of the images in {folder}. If so, give those as a "
            "list.",
            {f"If they are all {folder.name!r}": root / CLASS},
        )


def _tables_in(folder: Path) -> list[Path]:
    files = folder.glob("[!.]*")
    return sorted(
        file for file in files if suffix_of(file.name) in TABLE_SUFFIXES and file.is_file()
    )


def _label_lists_in(folder: Path) -> list[Path]:
    return [table for table in _tables_in(folder) if has_label_heading(table)]


# Classes that may lie further down


def _refuse_nested_classes(root: Path, classes: ClassFolders) -> None:
    """Refuse where the classes may as well lie further down, as in week1/apple and week2/pear."""
    subpaths = {folder: _class_like_subpaths(folder, files) for folder, files in classes.items()}
    nested = [folder for folder in classes if subpaths[folder]]
    if not nested:
        return
    depth, inner_names = _first_fork(set().union(*subpaths.values()))
    outer_names = {folder.name for folder in classes}
    if not any(conventions.is_date(folder.name) for folder in nested):
        # With the same one folder in each, as in cat/images and dog/images, nothing else differs.
        if len(inner_names) == 1 and len(nested) == len(classes) > 1:
            return
        # Where most hold their photos themselves, they show which level the classes are on.
        if len(nested) < len(classes) / 2 and outer_names.isdisjoint(inner_names):
            log.warning("%s counts as one class, with the folders in it.", nested[0])
            return
    nested_files = (file for folder in nested for file in classes[folder])
    raise AmbiguousFolder.of(
        root,
        f"{root} could mean two things, since {nested[0]} holds folders.",
        {
            f"If the classes are {_examples(inner_names)}": _inner_data(root, depth, nested_files),
            f"If they are {_examples(outer_names)}": root / CLASS,
        },
    )


def _inner_data(root: Path, depth: int, files: Iterable[Path]) -> Path:
    """What to give as the data, for the folders at that depth of the subpaths to be the classes."""
    pattern = root.joinpath(*[ANY] * (depth + 1), CLASS)
    parents = {file.parts[: len(pattern.parent.parts)] for file in files}
    # Classes that all lie in one folder need no pattern.
    return Path(*parents.pop()) if len(parents) == 1 else pattern


def _refuse_classes_under_one_label(folder: Path, files: Sequence[Path], label: str) -> None:
    """Refuse a label for a folder of classes, unless the folder is named for that label."""
    subpaths = _class_like_subpaths(folder, files)
    if not subpaths:
        return
    _, inner_names = _first_fork(subpaths)
    if len(inner_names) == 1 or _is_named_for(folder, label):
        return
    if _differ_only_in_number(inner_names) and label not in inner_names:
        return
    raise AmbiguousFolder.of(
        folder,
        f"{folder} holds the folders {_examples(inner_names)}, which would all become {label!r}. "
        "If they are classes, leave out the label.",
        {"If they are one class": folder / ANY},
    )


def _is_named_for(folder: Path, label: str) -> bool:
    name = folder.absolute().name
    return spelling_key(label) in map(spelling_key, [name, *conventions.words(name)])


def _differ_only_in_number(names: Iterable[str]) -> bool:
    """Such as day1 and day2. Bare numbers do not count, since they are often classes."""
    stems = {re.sub(r"\d+", "", name) for name in names}
    return len(stems) == 1 and "" not in stems


def _class_like_subpaths(folder: Path, files: Sequence[Path]) -> set[Subpath]:
    """The subpaths that may be classes, or none unless those hold most of the folder's images.

    A date is no class, and nor is the folder's own name again, as an archive unpacks. Each of
    those becomes `ANY`, or is dropped at the end of a subpath.
    """
    images = Counter[Subpath]()
    for subpath, count in Counter(_subpaths(folder, files)).items():
        dates = conventions.date_places(subpath)
        names = [
            ANY if place in dates or name == folder.name else name
            for place, name in enumerate(subpath)
        ]
        while names and names[-1] == ANY:
            names.pop()
        images[tuple(names)] += count
    in_folder_itself = images.pop((), 0)
    return set(images) if images.total() > in_folder_itself else set()


def _subpaths(folder: Path, files: Sequence[Path]) -> list[Subpath]:
    depth = len(folder.parts)
    return [file.parts[depth:-1] for file in files if is_image_or_clip(file.name)]


def _first_fork(subpaths: Collection[Subpath]) -> tuple[int, set[str]]:
    """The first depth at which the subpaths have several names, or else the last, and its names."""
    for depth in range(max(map(len, subpaths))):
        names = {subpath[depth] for subpath in subpaths if len(subpath) > depth} - {ANY}
        if len(names) > 1:
            break
    return depth, names


def _examples(names: Collection[str]) -> str:
    first_two = ", ".join(map(repr, sorted(names)[:2]))
    return f"{first_two} and so on" if len(names) > 2 else first_two
