"""The model file: learned tensors, with a JSON card in its metadata."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from everlearn.errors import EverlearnError
from everlearn.model.card import Card
from everlearn.model.epoch_file import drop_epoch
from everlearn.model.migration import model_from_format_1
from everlearn.model.model import Arrays, Model, Snapshot, SnapshotRecord, is_finite
from everlearn.model.tensor_file import (
    CHECKSUM_KEY,
    damaged,
    read_checked,
    read_metadata,
    write_checked,
)
from everlearn.runtime.files import holds_nothing, locked

FORMAT = 2
FORMAT_KEY = "everlearn.format"
CARD_KEY = "everlearn.card"
SNAPSHOTS = ("undo", "base")
"""Each has a record under `everlearn.NAME`, and tensors that begin with `NAME.`."""


class ModelFiles:
    """One learner's reading and writing. It never writes over anything that it has not seen."""

    def __init__(self) -> None:
        self._checksums: dict[Path, str] = {}

    def read(self, path: Path) -> Model:
        format_of(path)  # first, as a foreign or newer file need not have our checksum
        metadata, arrays = read_checked(path)
        try:
            model = _model_of(metadata, arrays)
        except (ValueError, LookupError, TypeError, RecursionError, msgspec.MsgspecError) as error:
            raise damaged(path, error) from error
        self._checksums[path.resolve()] = metadata[CHECKSUM_KEY]
        return model

    def write(self, path: Path, model: Model, *, overwrite: bool = False) -> None:
        arrays = dict(model.arrays)
        metadata = {FORMAT_KEY: str(FORMAT), CARD_KEY: msgspec.json.encode(model.card).decode()}
        for kind in SNAPSHOTS:
            if snapshot := getattr(model, kind):
                metadata[f"everlearn.{kind}"] = msgspec.json.encode(snapshot.record).decode()
                arrays |= {f"{kind}.{name}": rest for name, rest in snapshot.rests.items()}
        with locked(path):
            if not overwrite:
                self.require_own(path)
            self._checksums[path.resolve()] = write_checked(path, metadata, arrays)
            drop_epoch(path)

    def require_own(self, path: Path) -> None:
        """That the file is absent or empty, or is as this learner last read or wrote it."""
        if holds_nothing(path):
            return
        if (seen := self._checksums.get(path.resolve())) is None:
            raise EverlearnError(
                f"{path} exists, and this learner did not come from it. Use Learner.load to teach "
                "it more, or replace it with save(path, overwrite=True)."
            )
        with suppress(EverlearnError):
            if read_metadata(path).get(CHECKSUM_KEY) == seen:
                return
        raise EverlearnError(
            f"Another writer has changed {path} since this learner read or wrote it, and its "
            "work would be lost. Load the file again and repeat the change, or save elsewhere."
        )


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
    own, rests = {}, {kind: dict[str, Any]() for kind in SNAPSHOTS}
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
