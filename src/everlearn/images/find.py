"""From what a user gives (folders, list files, images in memory) to images and their labels.

This file tells the forms apart. `folders.py` reads a folder, and `lists.py` a list file.
"""

import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import suppress
from enum import Enum, IntEnum
from numbers import Integral
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np
from PIL import Image

from everlearn.errors import EverlearnError, SettingError, require
from everlearn.images.decode import is_16_bit
from everlearn.images.files import existing_path, files_under, is_hidden
from everlearn.images.folders import is_pattern, read_class_folders, read_one_class, read_pattern
from everlearn.images.formats import UnreadableImage, copy_of, looks_like_image, opened, suffix_of
from everlearn.images.list_formats import LIST_FORMATS
from everlearn.images.lists import read_list
from everlearn.images.sources import (
    DatasetItem,
    ImageLike,
    ImageSource,
    LabelledImages,
    Tensor,
    as_source,
    is_one_image,
)
from everlearn.names import class_name

Images = ImageLike | Iterable[ImageLike]
Label = str | int | Enum
Labels = Label | Iterable[Label] | Mapping[Any, Label]
"""One for all the images, one for each, or each path's."""
Data = (
    Images
    | tuple[Iterable[ImageLike], Labels]
    | Iterable[tuple[ImageLike, Label]]
    | Mapping[Any, Label]
    | Sized
    | LabelledImages
)
Pair = tuple[ImageSource, object]
"""An image or a folder, and its label as the user gave it."""

FORMS = "Give a folder, a list file, images and their labels, or pairs of an image and its label."


def find_labelled(
    data: Data, labels: Labels | None = None, encoding: str | None = None
) -> LabelledImages:
    """Read a folder of class folders, a list file, or images and labels (apart or in pairs)."""
    if isinstance(data, LabelledImages):
        return data
    if isinstance(data, str | os.PathLike):
        found = _read_path(data, labels, encoding)
    elif labels is None:
        found = _collect(_pairs_in(data))
    else:
        found = _collect(_pair_up(data, labels))
    require(bool(found.images), "There are no images with a label. Give at least one.")
    _require_one_label_each(found)
    return found


def find_images(images: Images) -> list[ImageSource]:
    """One image or many, with each folder replaced by the files under it."""
    found: list[ImageSource] = []
    for source in _as_sources(images):
        files = list(_visible_files(source)) if _is_folder(source) else []
        found += files or [source]  # among several, an empty folder is reported in its place
    return found


def _read_path(
    given: str | os.PathLike[str], labels: Labels | None, encoding: str | None
) -> LabelledImages:
    if is_pattern(Path(given)):
        return read_pattern(Path(given), None if labels is None else class_name(labels))
    path = existing_path(given)
    if labels is None:
        return read_class_folders(path) if path.is_dir() else read_list(path, encoding)
    if suffix_of(path.name) in LIST_FORMATS:
        raise SettingError(f"{path} is a list, which has labels of its own. Leave out the label.")
    return _collect(_pair_up(path, labels))


def _collect(pairs: Iterable[Pair]) -> LabelledImages:
    found = LabelledImages()
    for image, label in pairs:
        name = class_name(label)
        if _is_folder(image):
            found.extend(read_one_class(image, name))
        else:
            found.add([image], name)
    return found


def _require_one_label_each(found: LabelledImages) -> None:
    first_labels: dict[str, str] = {}
    for image, label in zip(found.images, found.labels, strict=True):
        if isinstance(image, Path):
            first = first_labels.setdefault(os.path.abspath(image), label)  # noqa: PTH100 (quicker)
            if first != label:
                raise EverlearnError(
                    f"{image} is given two labels, {first!r} and {label!r}. An image has one "
                    "class, so keep one of them."
                )


# Images, and labels that are given apart from them


def _as_sources(images: Any) -> list[ImageSource]:
    """One image or many as a list, in which folders stay folders."""
    if not is_one_image(images):
        may_be_reused = _may_reuse_images(images)
        return [_take(image, may_be_reused=may_be_reused) for image in images]
    source = _take(images, may_be_reused=False)
    if _is_folder(source) and not any(_visible_files(source)):
        raise EverlearnError(f"There are no images in {source}. Check the path.")
    return [source]


def _may_reuse_images(images: object) -> bool:
    """A generator or a camera may fill the same array or image again with its next frame."""
    return not isinstance(images, list | tuple | np.ndarray | Tensor)


def _take(image: object, *, may_be_reused: bool) -> ImageSource:
    """An image as a source that will hold the same pixels when it is read later."""
    source = as_source(image)
    if isinstance(source, Image.Image) and source.mode.startswith("RGB") and is_16_bit(source):
        return as_source(getattr(source, "fp", source))  # loading it would lose the low bytes
    if may_be_reused and isinstance(source, np.ndarray):
        return source.copy()
    if may_be_reused and isinstance(source, Image.Image):
        with suppress(UnreadableImage), opened(source):  # it is reported when its turn comes
            return copy_of(source)
    return source


def _pair_up(images: Any, labels: Any) -> Iterable[Pair]:
    """Pair images with one label for them all, with one for each, or with each path's."""
    if isinstance(labels, Mapping):
        return _look_up_labels(find_images(images), labels)
    sources = _as_sources(images)
    if isinstance(labels, str | Enum) or not isinstance(labels, Iterable) or _is_scalar(labels):
        return [(source, labels) for source in sources]
    names = list(labels)
    require(
        len(sources) == len(names),
        f"There are {len(sources)} images but {len(names)} labels. Give one for each.",
    )
    if len(names) > 1 and {type(images), type(labels)} & {set, frozenset}:
        raise SettingError("A set has no order, so it cannot pair images with labels. Give lists.")
    return zip(sources, names, strict=True)


def _look_up_labels(images: list[ImageSource], labels: Mapping[Any, Any]) -> Iterator[Pair]:
    keys = (key for key in labels if isinstance(key, str | os.PathLike))
    by_path = {Path(key).absolute(): labels[key] for key in keys}
    for image in images:
        if not isinstance(image, Path) or image.absolute() not in by_path:
            name = image if isinstance(image, Path) else "an image in memory"
            raise SettingError(f"The labels have no key for {name}. Give each image's whole path.")
        yield image, by_path[image.absolute()]


# Data that holds its own labels


def _pairs_in(data: Any) -> Iterable[Pair]:
    """The pairs in a data set, in (images, labels), in a mapping, or in any iterable of pairs."""
    if _is_dataset(data):
        return _dataset_pairs(data)
    require(not is_one_image(data), FORMS)
    if _is_pair(data) and not is_one_image(data[0]) and not _are_two_pairs(data):
        images, labels = data
        if isinstance(labels, list | tuple) and labels:
            require(_role_of(labels[0]) != _Role.IMAGE, FORMS)
        return _pair_up(images, labels)
    return _iterated_pairs(data)


def _iterated_pairs(data: Any) -> Iterator[Pair]:
    may_be_reused = _may_reuse_images(data)
    for pair in data.items() if isinstance(data, Mapping) else data:
        require(_is_pair(pair), FORMS)
        image, label = pair
        require(
            getattr(image, "ndim", None) != 4,
            "A pair holds a batch of images. Give one image in each, or a DataLoader's `dataset`.",
        )
        yield _take(image, may_be_reused=may_be_reused), label


def _is_dataset(data: Any) -> bool:
    """Whether it is a data set such as torch's, which makes each pair as it is asked for."""
    if isinstance(data, list | tuple | str | bytes | Mapping | np.ndarray | Tensor):
        return False
    return isinstance(data, Sized) and hasattr(data, "__getitem__")


def _dataset_pairs(dataset: Any) -> Iterator[Pair]:
    """One pass finds the labels. It keeps no image, but asks the data set again when reading."""
    lock = threading.Lock()
    for place in range(len(dataset)):
        try:
            pair = dataset[place]
        except (LookupError, NotImplementedError) as error:
            if place > 0:  # it does have the right form, so the fault is its own
                raise
            if isinstance(error, LookupError) or not isinstance(dataset, Iterable):
                raise SettingError(FORMS) from error
            yield from _pairs_in(iter(dataset))  # such as torch's IterableDataset
            return
        require(_is_pair(pair), FORMS)
        image, label = pair
        source = as_source(image)
        yield source if isinstance(source, Path) else DatasetItem(dataset, place, lock), label


class _Role(IntEnum):
    """What a value can be, from the least like an image to the most."""

    LABEL = 0
    EITHER = 1
    IMAGE = 2


def _role_of(value: object) -> _Role:
    if not isinstance(value, str):
        is_label = isinstance(value, Integral | Enum) or _is_scalar(value)
        return _Role.LABEL if is_label else _Role.IMAGE
    if looks_like_image(value) or os.path.isfile(value):  # noqa: PTH113 (long names fail)
        return _Role.IMAGE
    return _Role.EITHER if _is_folder(Path(value)) else _Role.LABEL


def _are_two_pairs(data: Any) -> bool:
    """Whether it is [(image, label), (image, label)], and not ([image, image], [label, label])."""
    if not all(map(_is_pair, data)):
        return False
    # The two forms differ in which of the middle two values is the image.
    (_, second), (third, _) = data
    if _role_of(second) != _role_of(third):
        return _role_of(third) > _role_of(second)
    return isinstance(data, list) and isinstance(data[0], tuple)


def _visible_files(folder: Path) -> Iterator[Path]:
    return (file for file in files_under(folder) if not is_hidden(file, folder))


def _is_folder(source: ImageSource) -> TypeGuard[Path]:
    return isinstance(source, Path) and os.path.isdir(source)  # noqa: PTH112 (long names fail)


def _is_pair(value: object) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2


def _is_scalar(value: object) -> bool:
    """Whether it is an array or tensor of no dimensions."""
    return getattr(value, "ndim", None) == 0
