"""The bytes of a model file: learned tensors, with a JSON card in its metadata."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np

from everlearn.errors import EverlearnError
from everlearn.model.arrays import Arrays, is_finite, without
from everlearn.model.card import Card
from everlearn.model.history import HistoryEntry
from everlearn.model.migration.format_1 import state_from_format_1
from everlearn.model.migration.format_2 import OldState, model_from_format_2
from everlearn.model.migration.inherited import InheritedRecord
from everlearn.model.model import Model
from everlearn.model.parts import PartRecord
from everlearn.model.snapshot import Packed, Snapshot, SnapshotRecord
from everlearn.model.tensor_file import (
    CHECKSUM_KEY,
    damaged,
    read_checked,
    read_metadata,
    write_checked,
)

FORMAT = 3
FORMAT_KEY = "everlearn.format"
CARD_KEY = "everlearn.card"
UNDO_KEY = "everlearn.undo"
LOG = "log"
"""The tensor with the bytes of a `_Log`."""


class _Log(msgspec.Struct):
    """What grows with every task, and so could outgrow a file's header."""

    history: list[HistoryEntry]
    parts: list[PartRecord]
    inherited: list[InheritedRecord]


def read_model(path: Path) -> Model:
    """A file of an older format is migrated as it is read."""
    format_of(path)  # first, as a foreign or newer file need not have our checksum
    metadata, arrays = read_checked(path)
    try:
        for name, array in without(arrays, "undo.", "base.").items():
            if not is_finite(array):
                raise ValueError(f"tensor {name} is not finite")
        is_current = metadata[FORMAT_KEY] == str(FORMAT)
        return _model_of(metadata, arrays) if is_current else _migrated(metadata, arrays)
    except (ValueError, LookupError, TypeError, RecursionError, msgspec.MsgspecError) as error:
        raise damaged(path, error) from error


def write_model(path: Path, model: Model) -> str:
    """Replace the file, and return its checksum. `core/model_file.py` decides when that is safe."""
    card, parts, inherited, arrays = model.packed()
    log = msgspec.json.encode(_Log(card.history, parts, inherited))
    arrays = {**arrays, LOG: np.frombuffer(log, np.uint8)}
    fields = {name: each for name, each in vars(card).items() if name != "history"}
    metadata = {FORMAT_KEY: str(FORMAT), CARD_KEY: msgspec.json.encode(fields).decode()}
    if model.undo:
        metadata[UNDO_KEY] = msgspec.json.encode(model.undo.record).decode()
        arrays |= {f"undo.{name}": rest for name, rest in model.undo.rests.items()}
    return write_checked(path, metadata, arrays)


def checksum_of(path: Path) -> str | None:
    """The checksum that the file states, or None if it is absent or has none that can be read."""
    try:
        return read_metadata(path).get(CHECKSUM_KEY)
    except EverlearnError:
        return None


def format_of(path: Path) -> int:
    """Raises unless it is a model file that we can read. The checksum is not checked."""
    if (version := read_metadata(path).get(FORMAT_KEY)) is None:
        raise EverlearnError(
            f"{path} holds tensors but is not an everlearn model, or is damaged. Check the path."
        )
    if version not in map(str, range(1, FORMAT + 1)):
        raise EverlearnError(
            f"{path} has format {version[:20]}, and this everlearn reads up to format {FORMAT}. "
            "Upgrade everlearn. If no newer one wrote it, the file is damaged."
        )
    return int(version)


def _model_of(metadata: dict[str, str], arrays: Arrays) -> Model:
    log = msgspec.json.decode(arrays[LOG].data, type=_Log)
    card = msgspec.json.decode(metadata[CARD_KEY], type=Card)
    undo = None
    if UNDO_KEY in metadata:
        record = msgspec.json.decode(metadata[UNDO_KEY], type=SnapshotRecord)
        undo = Snapshot(record, _within(arrays, "undo."))
    card = replace(card, history=log.history)
    return Model.unpacked(
        Packed(card, log.parts, log.inherited, without(arrays, LOG, "undo.")), undo
    )


def _migrated(metadata: dict[str, str], arrays: Arrays) -> Model:
    stored = OldState(msgspec.json.decode(metadata[CARD_KEY]), without(arrays, "undo.", "base."))
    upgraded = state_from_format_1 if metadata[FORMAT_KEY] == "1" else lambda state: state
    earlier = {}
    for kind in ("undo", "base"):
        with suppress(ValueError, LookupError):  # one that is absent or damaged spoils no more
            record = msgspec.json.decode(metadata[f"everlearn.{kind}"])
            state = stored.earlier(record, _within(arrays, f"{kind}."))
            earlier[kind] = record["change"], upgraded(state)
    base = earlier["base"][1] if "base" in earlier else None
    return model_from_format_2(upgraded(stored), earlier.get("undo"), base)


def _within(arrays: Arrays, prefix: str) -> Arrays:
    return {name[len(prefix) :]: each for name, each in arrays.items() if name.startswith(prefix)}
