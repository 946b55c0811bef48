"""From what a user gives (folders, list files, images in memory) to images and their labels."""

import logging
import numbers
import os
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from everlearn.errors import EverlearnError, cause_of, require
from everlearn.images.decode import ImageLike, Source, as_source
from everlearn.images.lists import looks_like_image, read_list

Labels = Iterable[str | int]
Data = str | os.PathLike[str] | tuple[Iterable[ImageLike], Labels]

CLUTTER = ("__macosx", "thumbs.db", "desktop.ini")

log = logging.getLogger(__name__)


class Labelled(NamedTuple):
    images: list[Source]
    labels: list[str]


def find_labelled(source: Data | Iterable[ImageLike], labels: Labels | None = None) -> Labelled:
    """A folder of class folders, a list file, or images and labels (apart or as a pair)."""
    data: Any = source if labels is None else (source, labels)
    pairs: list[tuple[object, object]]
    if isinstance(data, str | os.PathLike):
        path = existing(data)
        pairs = list(_class_folders(path) if path.is_dir() else read_list(path))
    else:
        require(
            isinstance(data, tuple | list)
            and len(data) == 2
            and all(isinstance(half, Iterable) and not isinstance(half, str) for half in data),
            "Give a folder, a list file, or a pair of lists (images, labels).",
        )
        images, names = map(list, data)
        require(len(images) > 0, "There are no images. Give at least one.")
        require(
            len(images) == len(names),
            f"There are {len(images)} images but {len(names)} labels. Give one for each.",
        )
        pairs = list(zip(images, names, strict=True))
    sources = [as_source(image) for image, _ in pairs]
    return Labelled(sources, [class_name(label) for _, label in pairs])


def find_images(images: ImageLike | Iterable[ImageLike]) -> list[Source]:
    """One image or many, with each folder replaced by the files under it."""
    one_array = isinstance(images, np.ndarray) and images.ndim < 4 and images.dtype.kind not in "OU"
    one = one_array or isinstance(images, str | Image.Image)
    found: list[Source] = []
    for source in map(as_source, images if isinstance(images, Iterable) and not one else [images]):
        if isinstance(source, Path) and source.is_dir():
            files = list(_files_under(source))
            if not files:
                raise EverlearnError(f"There are no images in {source}. Check the path.")
            found += files
        else:
            found.append(source)
    return found


def existing(path: str | os.PathLike[str]) -> Path:
    if not os.fspath(path) or not Path(path).exists():
        raise EverlearnError(f"There is no folder or file at {os.fspath(path)!r}. Check the path.")
    return Path(path)


def class_name(label: object) -> str:
    require(
        isinstance(label, str | numbers.Integral) and str(label).strip() != "",
        f"A label must be a name or a whole number, not {label!r}.",
    )
    # A folder name that is not valid UTF-8 could not be written to the model file.
    name = str(label).encode(errors="backslashreplace").decode()
    return unicodedata.normalize("NFC", name)  # macOS spells accents another way


def _class_folders(root: Path) -> list[tuple[Path, str]]:
    entries = _entries(root)
    folders = [entry for entry in entries if entry.is_dir()]
    names = {folder.name.lower() for folder in folders}
    if "train" in names and names <= {"train", "test", "val", "valid", "validation"}:
        raise EverlearnError(f"{root} holds splits, not classes. Name one of the folders in it.")
    files = {folder: list(_files_under(folder, frozenset([root.resolve()]))) for folder in folders}
    if not any(files.values()):
        raise EverlearnError(
            f"There are no images in class folders under {root}. "
            f"Arrange them as {root / 'CLASS' / 'photo.jpg'}."
        )
    if empty := [folder.name for folder in folders if not files[folder]]:
        log.warning("Left out empty class folders: %s.", ", ".join(empty))
    if loose := sum(entry.is_file() and looks_like_image(entry.name) for entry in entries):
        log.warning("Left out %d image(s) in %s that are in no class folder.", loose, root)
    return [(file, folder.name) for folder in folders for file in files[folder]]


def _files_under(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    if folder.resolve() in above:  # a loop of links
        return
    for entry in _entries(folder):
        if entry.is_dir():
            yield from _files_under(entry, above | {folder.resolve()})
        elif entry.is_file() or not entry.exists():  # a broken link is reported, a pipe is not read
            yield entry


def _entries(folder: Path) -> list[Path]:
    """Sorted, since an image's random draws are keyed by its place."""
    try:
        names = sorted(entry.name for entry in folder.iterdir())
    except OSError as error:
        raise EverlearnError(f"Cannot list {folder}: {cause_of(error)}.") from error
    return [folder / name for name in names if name[0] != "." and name.lower() not in CLUTTER]
