"""From what a user gives (folders, list files, images in memory) to images and their labels."""

import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import suppress
from enum import Enum
from numbers import Integral
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np
from PIL import Image

from everlearn.errors import EverlearnError, SettingError, require
from everlearn.images.decode import is_deep
from everlearn.images.files import existing_path, files_under, is_hidden
from everlearn.images.folders import class_folders, is_pattern, one_class, read_pattern
from everlearn.images.formats import (
    LIST_SUFFIXES,
    UnreadableImage,
    copy_of,
    looks_like_image,
    opened,
)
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

FORMS = "Give a folder, a list file, images and their labels, or pairs of an image and its label."


def find_labelled(
    data: Data, labels: Labels | None = None, encoding: str | None = None
) -> LabelledImages:
    """A folder of class folders, a list file, or images and labels (apart or in pairs)."""
    if isinstance(data, LabelledImages):
        return data
    if isinstance(data, str | os.PathLike):
        data = Path(data) if is_pattern(Path(data)) else existing_path(data)
    if isinstance(data, Path) and labels is not None and data.suffix.lower() in LIST_SUFFIXES:
        raise SettingError(f"{data} is a list, which has labels of its own. Leave out the label.")
    if isinstance(data, Path) and is_pattern(data):
        found = read_pattern(data, None if labels is None else class_name(labels))
    elif isinstance(data, Path) and labels is None:
        found = class_folders(data) if data.is_dir() else read_list(data, encoding)
    else:
        found = LabelledImages()
        for image, label in _pairs(data) if labels is None else _paired(data, labels):
            name = class_name(label)
            found.extend(
                one_class(image, name) if _is_folder(image) else LabelledImages([image], [name])
            )
    require(bool(found.images), "There are no images with a label. Give at least one.")
    _require_one_label_each(found)
    return found


def find_images(images: Images) -> list[ImageSource]:
    """One image or many, with each folder replaced by the files under it."""
    found: list[ImageSource] = []
    for source in _sources(images):
        files = _shown_files(source) if _is_folder(source) else []
        found += files or [source]  # among several, an empty folder is reported in its place
    return found


def _sources(images: Any) -> list[ImageSource]:
    if not is_one_image(images):
        return [_taken(image, images) for image in images]
    if _is_folder(source := _taken(images, [])) and not any(
        not is_hidden(file, source) for file in files_under(source)
    ):
        raise EverlearnError(f"There are no images in {source}. Check the path.")
    return [source]


def _taken(image: object, giver: object) -> ImageSource:
    """A generator or a camera may fill the same array or image again, so theirs is copied."""
    source = as_source(image)
    if isinstance(source, Image.Image) and source.mode.startswith("RGB") and is_deep(source):
        return as_source(getattr(source, "fp", source))  # loading it would lose the low bytes
    if isinstance(giver, list | tuple | np.ndarray | Tensor):
        return source
    if isinstance(source, Image.Image):
        with suppress(UnreadableImage), opened(source):  # which is then reported in its turn
            return copy_of(source)
    return source.copy() if isinstance(source, np.ndarray) else source


def _pairs(data: Any) -> Iterator[tuple[ImageSource, object]]:
    if _is_data_set(data):
        yield from _items(data)
        return
    require(not is_one_image(data), FORMS)
    if _is_pair(data) and not is_one_image(data[0]) and not _are_two_pairs(data):
        second = data[1][0] if isinstance(data[1], list | tuple) and data[1] else 0
        require(_likeness_to_image(second) < 2, FORMS)  # two lists of images
        yield from _paired(*data)
        return
    for pair in data.items() if isinstance(data, Mapping) else data:
        require(_is_pair(pair), FORMS)
        require(
            getattr(pair[0], "ndim", None) != 4,
            "A pair holds a batch of images. Give one image in each, or a DataLoader's `dataset`.",
        )
        yield _taken(pair[0], data), pair[1]


def _is_data_set(data: Any) -> bool:
    """Such as torch's, which makes each pair as it is asked for."""
    held = (list, tuple, str, bytes, Mapping, np.ndarray, Tensor)
    return isinstance(data, Sized) and hasattr(data, "__getitem__") and not isinstance(data, held)


def _items(data: Any) -> Iterator[tuple[ImageSource, object]]:
    """One pass finds the labels, and keeps no image."""
    lock = threading.Lock()
    for place in range(len(data)):
        try:
            pair = data[place]
        except (LookupError, NotImplementedError) as error:
            if place:  # it does have the right form, so the fault is its own
                raise
            if isinstance(error, LookupError) or not isinstance(data, Iterable):
                raise SettingError(FORMS) from error
            yield from _pairs(iter(data))  # such as torch's IterableDataset
            return
        require(_is_pair(pair), FORMS)
        image = as_source(pair[0])
        yield image if isinstance(image, Path) else DatasetItem(data, place, lock), pair[1]


def _paired(images: Any, labels: Any) -> Iterable[tuple[ImageSource, object]]:
    if isinstance(labels, Mapping):
        return _looked_up(find_images(images), labels)
    sources = _sources(images)
    if isinstance(labels, str | Enum) or not isinstance(labels, Iterable) or _is_scalar(labels):
        return [(source, labels) for source in sources]
    names = list(labels)
    require(
        len(sources) == len(names),
        f"There are {len(sources)} images but {len(names)} labels. Give one for each.",
    )
    require(
        len(names) < 2 or not any(type(each) in (set, frozenset) for each in (images, labels)),
        "A set has no order, so it cannot pair images with labels. Give lists.",
    )
    return zip(sources, names, strict=True)


def _looked_up(
    images: list[ImageSource], labels: Mapping[Any, Any]
) -> Iterator[tuple[ImageSource, object]]:
    keys = (key for key in labels if isinstance(key, str | os.PathLike))
    by_path = {Path(key).absolute(): labels[key] for key in keys}
    for image in images:
        if not isinstance(image, Path) or image.absolute() not in by_path:
            named = image if isinstance(image, Path) else "an image in memory"
            raise SettingError(f"The labels have no key for {named}. Give each image's whole path.")
        yield image, by_path[image.absolute()]


def _are_two_pairs(data: Any) -> bool:
    """As [(image, label), (image, label)], and not ([image, image], [label, label])."""
    if not all(map(_is_pair, data)):
        return False
    (_, second), (third, _) = data
    if (lead := _likeness_to_image(third) - _likeness_to_image(second)) != 0:
        return lead > 0
    return isinstance(data, list) and isinstance(data[0], tuple)


def _likeness_to_image(given: object) -> int:
    """2 if it can only be an image, 0 if a label, and 1 for a folder's name, which may be both."""
    if not isinstance(given, str):
        return 0 if isinstance(given, Integral | Enum) or _is_scalar(given) else 2
    return 2 if looks_like_image(given) or os.path.isfile(given) else int(_is_folder(Path(given)))  # noqa: PTH113


def _require_one_label_each(found: LabelledImages) -> None:
    labels: dict[str, str] = {}
    for image, label in zip(found.images, found.labels, strict=True):
        if isinstance(image, Path):
            first = labels.setdefault(os.path.abspath(image), label)  # noqa: PTH100 (quicker)
            if first != label:
                raise EverlearnError(
                    f"{image} is given two labels, {first!r} and {label!r}. An image has one "
                    "class, so keep one of them."
                )


def _shown_files(folder: Path) -> list[Path]:
    return [file for file in files_under(folder) if not is_hidden(file, folder)]


def _is_folder(source: ImageSource) -> TypeGuard[Path]:
    return isinstance(source, Path) and os.path.isdir(source)  # noqa: PTH112 (long names fail)


def _is_pair(given: object) -> bool:
    return isinstance(given, tuple | list) and len(given) == 2


def _is_scalar(given: object) -> bool:
    return getattr(given, "ndim", None) == 0
