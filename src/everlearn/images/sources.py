"""The forms in which an image can be given, and the fewer in which it is held until decoded."""

import os
from collections.abc import Container, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from everlearn.errors import SettingError, require
from everlearn.results import Skipped

CHANNELS = (1, 3, 4)
# Resizing and colour conversion leave floats a little outside their range.
FLOAT_SLACK = 1e-3
ARRAY_FORM = (
    "Give RGB, RGBA or grey pixels as uint8, or as floats from 0 to 1, in the shape (height, "
    "width, channels). A tensor may also have its channels first."
)


class ImageFault(ValueError):
    """Why an image cannot be used, in words that a user can follow."""


@runtime_checkable
class Tensor(Protocol):
    """torch's, known by its methods so that torch need not be imported."""

    def detach(self) -> Any: ...

    def cpu(self) -> Any: ...


Pixels = NDArray[np.uint8]
"""[height, width, 3], RGB."""
ImageLike = str | os.PathLike[str] | bytes | BinaryIO | Image.Image | NDArray[Any] | Tensor
"""An image as a user may give it."""
DirectSource = Path | bytes | Image.Image | NDArray[Any]
"""An image that can be opened as it is."""


@dataclass(frozen=True, slots=True)
class DatasetItem:
    """The image of one pair in a data set, which is asked for it each time that it is needed."""

    dataset: Any
    place: int
    lock: AbstractContextManager[Any]
    """A data set need not be safe for threads, and may fill the same array again."""


ImageSource = DirectSource | DatasetItem
"""An image that has been found, and not yet decoded."""


@dataclass
class LabelledImages:
    """Images, and the name of each one's class."""

    images: list[ImageSource] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    """Files that were found with them, and cannot be taught."""

    def add(self, images: Sequence[ImageSource], label: str) -> None:
        self.images += images
        self.labels += [label] * len(images)

    def extend(self, other: "LabelledImages") -> None:
        self.images += other.images
        self.labels += other.labels
        self.skipped += other.skipped

    def select(self, places: Sequence[int]) -> "LabelledImages":
        images = [self.images[place] for place in places]
        labels = [self.labels[place] for place in places]
        return LabelledImages(images, labels, self.skipped)

    def only(self, classes: Container[str]) -> "LabelledImages":
        return self.select([place for place, label in enumerate(self.labels) if label in classes])


def as_source(image: object) -> DirectSource:
    """Convert any `ImageLike`, and refuse anything else."""
    if isinstance(image, str | os.PathLike):
        return Path(image)
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    if isinstance(image, Image.Image):
        return image
    if isinstance(image, np.ndarray):
        return _from_array(image)
    if isinstance(image, Tensor):
        return _from_array(_channels_last(image.detach().cpu()))
    if hasattr(image, "read"):
        return _file_content(image)
    raise SettingError(
        "An image must be a path, a file or its bytes, a PIL image, or an RGB array or tensor, "
        f"not {type(image).__name__}."
    )


def direct_source(source: ImageSource) -> DirectSource:
    """The source itself or, for an item of a data set, the image that the set gives for it."""
    if not isinstance(source, DatasetItem):
        return source
    with source.lock:
        image = as_source(source.dataset[source.place][0])
        return image.copy() if isinstance(image, np.ndarray) else image


def is_one_image(given: Any) -> bool:
    """Whether it is one image, as opposed to a batch or a collection of them."""
    if isinstance(given, np.ndarray) and given.dtype.kind in "OU":  # of objects or paths
        return False
    if isinstance(given, np.ndarray | Tensor):
        return len(np.shape(given)) < 4  # type: ignore[arg-type]
    if isinstance(given, str | bytes | bytearray | memoryview) or hasattr(given, "readline"):
        return True
    return not hasattr(given, "__iter__")


def path_of(source: ImageSource) -> str | None:
    return str(source) if isinstance(source, Path) else None


def floats_to_uint8(array: NDArray[Any]) -> Pixels:
    """Scale floats from 0 to 1 to 8 bits. Raises ValueError for any other range."""
    least, most = array.min(), array.max()
    if not -FLOAT_SLACK <= least <= most <= 1 + FLOAT_SLACK:
        raise ImageFault(f"its values run from {least:g} to {most:g}, and floats must be 0 to 1")
    return np.rint(array * np.float32(255)).astype(np.uint8)


def _file_content(file: Any) -> bytes:
    """All of an open file, which is left as it was. A buffer just written is at its end."""
    try:
        if not (hasattr(file, "seekable") and file.seekable()):
            return bytes(file.read())
        place = file.tell()
        file.seek(0)
        content = bytes(file.read())
        file.seek(place)
    except (OSError, TypeError, ValueError) as error:
        raise SettingError('An image\'s file must be open, and in the mode "rb".') from error
    return content


def _channels_last(tensor: Any) -> NDArray[Any]:
    array = (tensor.float() if tensor.is_floating_point() else tensor).numpy()
    if array.ndim != 3 or array.shape[0] not in CHANNELS:
        return array
    require(
        array.shape[2] not in CHANNELS,
        f"A tensor of shape {array.shape} could have its channels first or last. "
        "Give it as an RGB array of shape (height, width, channels).",
    )
    return array.transpose(1, 2, 0)


def _from_array(array: NDArray[Any]) -> NDArray[Any] | bytes:
    """An array in a form that Pillow takes."""
    # One row or column of bytes, longer than a pixel, is a file as OpenCV's `imencode` gives it.
    if array.dtype == np.uint8 and array.size > max(CHANNELS) and array.size == max(array.shape):
        return array.tobytes()
    require(
        array.ndim == 2 or (array.ndim == 3 and array.shape[2] in CHANNELS),
        f"An image cannot have the shape {array.shape}. {ARRAY_FORM}",
    )
    if not array.size:  # such as a crop at the frame's edge, which is reported in its place
        return np.zeros(array.shape[:2], np.uint8)
    if array.shape[2:] == (1,):
        array = array[..., 0]
    if array.dtype == np.uint8 or (array.dtype == np.uint16 and array.ndim == 2):
        return array
    require(array.dtype.kind == "f", f"An image of {array.dtype} has no usual range. {ARRAY_FORM}")
    try:
        return floats_to_uint8(array)
    except ValueError as error:
        raise SettingError(f"An image's range is in doubt: {error}. {ARRAY_FORM}") from error
