"""The forms in which an image can be given."""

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


@runtime_checkable
class Tensor(Protocol):
    """torch's, known by its methods so that torch need not be imported."""

    def detach(self) -> Any: ...

    def cpu(self) -> Any: ...


Pixels = NDArray[np.uint8]
"""[height, width, 3], RGB."""
ImageLike = str | os.PathLike[str] | bytes | BinaryIO | Image.Image | NDArray[Any] | Tensor
DirectSource = Path | bytes | Image.Image | NDArray[Any]


@dataclass(frozen=True, slots=True)
class DatasetItem:
    """The image of one pair in a data set, which is asked for it each time that it is needed."""

    pairs: Any
    place: int
    lock: AbstractContextManager[Any]
    """A data set need not be safe for threads, and may fill the same array again."""


ImageSource = DirectSource | DatasetItem


@dataclass
class LabelledImages:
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

    def only(self, classes: Container[str]) -> "LabelledImages":
        kept = [at for at, label in enumerate(self.labels) if label in classes]
        images, labels = [self.images[at] for at in kept], [self.labels[at] for at in kept]
        return LabelledImages(images, labels, self.skipped)


def as_source(image: object) -> DirectSource:
    if isinstance(image, str | os.PathLike):
        return Path(image)
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    if isinstance(image, Image.Image):
        return image
    if isinstance(image, np.ndarray):
        return _checked(image)
    if isinstance(image, Tensor):
        return _checked(_channels_last(image.detach().cpu()))
    if hasattr(image, "read"):
        return _content(image)
    raise SettingError(
        "An image must be a path, a file or its bytes, a PIL image, or an RGB array or tensor, "
        f"not {type(image).__name__}."
    )


def direct_source(source: ImageSource) -> DirectSource:
    if not isinstance(source, DatasetItem):
        return source
    with source.lock:
        image = as_source(source.pairs[source.place][0])
        return image.copy() if isinstance(image, np.ndarray) else image


def is_one_image(given: Any) -> bool:
    """As opposed to several."""
    if isinstance(given, np.ndarray) and given.dtype.kind in "OU":
        return False
    if isinstance(given, np.ndarray | Tensor):
        return len(np.shape(given)) < 4  # type: ignore[arg-type]
    if isinstance(given, str | bytes | bytearray | memoryview) or hasattr(given, "readline"):
        return True
    return not hasattr(given, "__iter__")


def path_of(source: ImageSource) -> str | None:
    return str(source) if isinstance(source, Path) else None


def as_bytes(array: NDArray[Any]) -> Pixels:
    """Floats from 0 to 1 as levels. Raises ValueError for any other range."""
    least, most = array.min(), array.max()
    if not -FLOAT_SLACK <= least <= most <= 1 + FLOAT_SLACK:
        raise ValueError(f"its values run from {least:g} to {most:g}, and floats must be 0 to 1")
    return np.rint(array * np.float32(255)).astype(np.uint8)


def _content(file: Any) -> bytes:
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


def _checked(array: NDArray[Any]) -> NDArray[Any] | bytes:
    """In a form that Pillow takes."""
    # One row or column of bytes is a file, as OpenCV's `imencode` gives it.
    if array.dtype == np.uint8 and max(CHANNELS) < array.size == max(array.shape):
        return array.tobytes()
    require(
        array.ndim == 2 or (array.ndim == 3 and array.shape[2] in CHANNELS),
        f"An image cannot have the shape {array.shape}. {ARRAY_FORM}",
    )
    if not array.size:  # such as a crop at the frame's edge, which is reported in its place
        return np.zeros(array.shape[:2], np.uint8)
    array = array[..., 0] if array.shape[2:] == (1,) else array
    if array.dtype == np.uint8 or (array.dtype == np.uint16 and array.ndim == 2):
        return array
    require(array.dtype.kind == "f", f"An image of {array.dtype} has no usual range. {ARRAY_FORM}")
    try:
        return as_bytes(array)
    except ValueError as error:
        raise SettingError(f"An image's range is in doubt: {error}. {ARRAY_FORM}") from error
