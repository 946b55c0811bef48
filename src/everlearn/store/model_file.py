"""The model file: learned tensors in safetensors, with a JSON card in its metadata."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from everlearn.errors import EverlearnError, cause_of
from everlearn.store.atomic import write_atomically
from everlearn.store.card import Card
from everlearn.store.undo import Arrays, Undo, UndoRecord

FORMAT = 1
FORMAT_KEY = "everlearn.format"
CARD_KEY = "everlearn.card"
UNDO_KEY = "everlearn.undo"
UNDO_PREFIX = "undo."


def write_model(path: Path, card: Card, arrays: Arrays, undo: Undo | None) -> None:
    metadata = {FORMAT_KEY: str(FORMAT), CARD_KEY: msgspec.json.encode(card).decode()}
    tensors = dict(arrays)
    if undo is not None:
        metadata[UNDO_KEY] = msgspec.json.encode(undo.record).decode()
        tensors |= {UNDO_PREFIX + name: rest for name, rest in undo.rests.items()}

    def write(draft: Path) -> None:
        try:
            save_file(tensors, draft, metadata)  # straight from the tensors, with no copy
        except SafetensorError as error:
            raise OSError(str(error).rpartition("I/O error: ")[2]) from error

    write_atomically(path, write)


def read_card(path: Path) -> Card:
    with _opened(path) as file:
        return _card(path, file)


def read_last_change(path: Path) -> str | None:
    """What `undo` would take back."""
    with _opened(path) as file:
        record = _undo_record(file)
        return record.change if record else None


def read_model(path: Path) -> tuple[Card, Arrays, Undo | None]:
    with _opened(path) as file:
        card, record, names = _card(path, file), _undo_record(file), file.keys()
        arrays = {name: file.get_tensor(name) for name in names}
    if record is None:
        return card, arrays, None
    copied = [name for name in names if name.startswith(UNDO_PREFIX)]
    rests = {name.removeprefix(UNDO_PREFIX): arrays.pop(name) for name in copied}
    return card, arrays, Undo(record, rests)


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


def _undo_record(file: Any) -> UndoRecord | None:
    return msgspec.json.decode(
        (file.metadata() or {}).get(UNDO_KEY, "null"), type=UndoRecord | None
    )
