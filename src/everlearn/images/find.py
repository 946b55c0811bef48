"""From what a user gives (folders, list files, images in memory) to images and their labels."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from everlearn.errors import EverlearnError, require
from everlearn.images.folders import class_folders, files_under
from everlearn.images.lists import read_list
from everlearn.images.sources import ImageLike, Source, as_source, is_one_image
from everlearn.names import class_name

Images = ImageLike | Iterable[ImageLike]
Labels = str | int | Iterable[str | int]
"""One for each image, or one for all."""
Data = Images | tuple[Iterable[ImageLike], Labels]


class Labelled(NamedTuple):
    images: list[Source]
    labels: list[str]


def find_labelled(
    data: Data, labels: Labels | None = None, encoding: str | None = None
) -> Labelled:
    """A folder of class folders, a list file, or images and labels (apart or as a pair)."""
    given: Any = data
    if labels is not None:
        return _paired(given, labels)
    if isinstance(data, str | os.PathLike):
        path = existing(data)
        pairs = class_folders(path) if path.is_dir() else read_list(path, encoding)
        return Labelled([file for file, _ in pairs], [class_name(label) for _, label in pairs])
    require(
        isinstance(given, tuple | list) and len(given) == 2 and not is_one_image(given[0]),
        "Give a folder, a list file, or a pair of lists (images, labels).",
    )
    return _paired(*given)


def find_images(images: Images) -> list[Source]:
    """One image or many, with each folder replaced by the files under it."""
    several: Any = [images] if is_one_image(images) else images
    found: list[Source] = []
    for source in map(as_source, several):
        if isinstance(source, Path) and os.path.isdir(source):  # noqa: PTH112
            files = list(files_under(source))
            if not files and is_one_image(images):
                raise EverlearnError(f"There are no images in {source}. Check the path.")
            found += files or [source]  # among several, an empty one is reported in its place
        else:
            found.append(source)
    return found


def existing(path: str | os.PathLike[str]) -> Path:
    if not os.fspath(path) or not Path(path).exists():
        raise EverlearnError(f"There is no folder or file at {os.fspath(path)!r}. Check the path.")
    return Path(path)


def _paired(given: Any, labels: Any) -> Labelled:
    if (
        isinstance(labels, str)
        or not isinstance(labels, Iterable)
        or getattr(labels, "ndim", 1) == 0
    ):
        images = find_images(existing(given) if isinstance(given, str | os.PathLike) else given)
        names = [class_name(labels)] * len(images)
    else:
        images = list(map(as_source, [given] if is_one_image(given) else given))
        names = list(map(class_name, labels))
    require(len(images) > 0, "There are no images. Give at least one.")
    require(
        len(images) == len(names),
        f"There are {len(images)} images but {len(names)} labels. Give one for each.",
    )
    return Labelled(images, names)
