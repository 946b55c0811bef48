"""The model file: learned tensors in safetensors, with a JSON card in its metadata."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from everlearn.errors import EverlearnError, cause_of
from everlearn.store.atomic import write_atomically

FORMAT = 1
FORMAT_KEY = "everlearn.format"
CARD_KEY = "everlearn.card"

Positive = Annotated[float, Meta(gt=0)]


@dataclass(frozen=True)
class BackboneRecord:
    name: str
    sha256: str
    # How the weights are run, which a copy of them in another place or layout may not say.
    heads: int
    depth: int
    eps: float
    antialias: bool


@dataclass(frozen=True)
class Preprocessing:
    size: int
    mean: tuple[float, float, float]
    std: tuple[Positive, Positive, Positive]


@dataclass(frozen=True)
class TaskRecord:
    time: str
    classes: dict[str, int]
    """Images of each class."""
    epochs: int
    seed: int
    seconds: float


@dataclass(frozen=True)
class Card:
    method: str
    settings: dict[str, bool | int | float | str]
    """All of them, so that a later change of defaults leaves this model alone."""
    backbone: BackboneRecord
    preprocessing: Preprocessing
    classes: list[str]
    history: list[TaskRecord]


def write_model(path: Path, card: Card, arrays: Mapping[str, NDArray[Any]]) -> None:
    metadata = {FORMAT_KEY: str(FORMAT), CARD_KEY: msgspec.json.encode(card).decode()}
    write_atomically(path, save(dict(arrays), metadata))


def read_card(path: Path) -> Card:
    with _opened(path) as file:
        return _card(path, file)


def read_model(path: Path) -> tuple[Card, dict[str, NDArray[Any]]]:
    with _opened(path) as file:
        card, names = _card(path, file), file.keys()
        return card, {name: file.get_tensor(name) for name in names}


def damaged(path: Path, error: Exception) -> EverlearnError:
    return EverlearnError(
        f"{path} is damaged or is not a model file ({cause_of(error)}). "
        "Check the path, or restore it from a copy."
    )


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    if not path.is_file():
        raise EverlearnError(
            f"There is no model file at {path}. Check the path; `everlearn learn` makes one."
        )
    try:
        path.open("rb").close()  # safetensors reports every failure to open as "not found"
        with safe_open(path, "np") as file:
            yield file
    except OSError as error:
        raise EverlearnError(f"Cannot read {path}: {cause_of(error)}.") from error
    except (SafetensorError, msgspec.DecodeError, TypeError) as error:
        raise damaged(path, error) from error


def _card(path: Path, file: Any) -> Card:
    metadata = file.metadata() or {}
    if FORMAT_KEY not in metadata:
        raise EverlearnError(f"{path} holds tensors but is not an everlearn model. Check the path.")
    if metadata[FORMAT_KEY] != str(FORMAT):
        raise EverlearnError(
            f"{path} has format {metadata[FORMAT_KEY]}, and this everlearn reads format {FORMAT}. "
            "Upgrade everlearn."
        )
    return msgspec.json.decode(metadata.get(CARD_KEY, ""), type=Card)
