"""The model file: learned tensors, with a JSON card in its metadata."""

from contextlib import suppress
from pathlib import Path

import msgspec

from everlearn.card import Card
from everlearn.errors import EverlearnError
from everlearn.model import Arrays, Model, Undo, UndoRecord, is_finite
from everlearn.store.atomic import holds_nothing, locked
from everlearn.store.checksum import (
    CHECKSUM_KEY,
    damaged,
    read_checked,
    read_metadata,
    write_checked,
)
from everlearn.store.epochs import drop_epoch
from everlearn.store.migration import card_from_format_1, model_from_format_1

FORMAT = 2
FORMAT_KEY = "everlearn.format"
CARD_KEY = "everlearn.card"
UNDO_KEY = "everlearn.undo"
UNDO_PREFIX = "undo."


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
        arrays, undo = model.arrays, model.undo
        metadata = {FORMAT_KEY: str(FORMAT), CARD_KEY: msgspec.json.encode(model.card).decode()}
        if undo is not None:
            metadata[UNDO_KEY] = msgspec.json.encode(undo.record).decode()
            arrays = {**arrays, **{UNDO_PREFIX + name: rest for name, rest in undo.rests.items()}}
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
    old = metadata[FORMAT_KEY] == "1"
    own = {name: array for name, array in arrays.items() if not name.startswith(UNDO_PREFIX)}
    if odd := [name for name, array in own.items() if not is_finite(array)]:
        raise ValueError(f"tensor {odd[0]} is not finite")
    card, undo = msgspec.json.decode(metadata[CARD_KEY]), None
    if UNDO_KEY in metadata:
        record = msgspec.json.decode(metadata[UNDO_KEY])
        record["card"] = card_from_format_1(record["card"]) if old else record["card"]
        rests = {name.removeprefix(UNDO_PREFIX): arrays[name] for name in arrays.keys() - own}
        undo = Undo(msgspec.convert(record, UndoRecord), rests)
    model = Model(msgspec.convert(card_from_format_1(card) if old else card, Card), own, undo)
    if model.hashes.dtype != "int64" or model.hashes.shape[1:] != (3,):
        raise ValueError("its hashes are not rows of three whole numbers")
    return model_from_format_1(model) if old else model
