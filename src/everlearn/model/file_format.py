"""The bytes of a model file: learned tensors, with a JSON card in its metadata."""

from pathlib import Path
from typing import Any

import msgspec

from everlearn.errors import EverlearnError
from everlearn.model.card import Card
from everlearn.model.migration import model_from_format_1
from everlearn.model.model import Arrays, Model, Snapshot, SnapshotRecord, is_finite
from everlearn.model.tensor_file import (
    CHECKSUM_KEY,
    damaged,
    read_checked,
    read_metadata,
    write_checked,
)

FORMAT = 2
FORMAT_KEY = "everlearn.format"
CARD_KEY = "everlearn.card"
SNAPSHOTS = ("undo", "base")
"""Each has a record under `everlearn.NAME`, and tensors that begin with `NAME.`."""


def read_model(path: Path) -> Model:
    """A file of an older format is migrated as it is read."""
    format_of(path)  # first, as a foreign or newer file need not have our checksum
    metadata, arrays = read_checked(path)
    try:
        return _model_of(metadata, arrays)
    except (ValueError, LookupError, TypeError, RecursionError, msgspec.MsgspecError) as error:
        raise damaged(path, error) from error


def write_model(path: Path, model: Model) -> str:
    """Replace the file, and return its checksum. `core/model_file.py` decides when that is safe."""
    arrays = dict(model.arrays)
    metadata = {FORMAT_KEY: str(FORMAT), CARD_KEY: msgspec.json.encode(model.card).decode()}
    for kind in SNAPSHOTS:
        if snapshot := getattr(model, kind):
            metadata[f"everlearn.{kind}"] = msgspec.json.encode(snapshot.record).decode()
            arrays |= {f"{kind}.{name}": rest for name, rest in snapshot.rests.items()}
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
    own = {}
    rests: dict[str, dict[str, Any]] = {kind: {} for kind in SNAPSHOTS}
    for name, array in arrays.items():
        kind, _, within = name.partition(".")
        if kind in rests:
            rests[kind][within] = array
        elif is_finite(array):
            own[name] = array
        else:
            raise ValueError(f"tensor {name} is not finite")
    records = {kind: metadata[key] for kind in rests if (key := f"everlearn.{kind}") in metadata}
    if metadata[FORMAT_KEY] == "1":
        return model_from_format_1(metadata[CARD_KEY], own, records.get("undo"), rests["undo"])
    snapshots = {
        kind: Snapshot(msgspec.json.decode(record, type=SnapshotRecord), rests[kind])
        for kind, record in records.items()
    }
    model = Model(msgspec.json.decode(metadata[CARD_KEY], type=Card), own, **snapshots)
    if model.hashes.dtype != "int64" or model.hashes.shape[1:] != (3,):
        raise ValueError("its hashes are not rows of three whole numbers")
    return model
