"""The model file: learned tensors, with a JSON card in its metadata."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from everlearn.errors import EverlearnError
from everlearn.store.atomic import holds_nothing, locked
from everlearn.store.card import Card
from everlearn.store.epochs import drop_epoch
from everlearn.store.sealed import (
    CHECKSUM_KEY,
    Arrays,
    damaged,
    read_metadata,
    read_sealed,
    write_sealed,
)
from everlearn.store.undo import Undo, UndoRecord

FORMAT = 2
FORMAT_KEY = "everlearn.format"
CARD_KEY = "everlearn.card"
UNDO_KEY = "everlearn.undo"
UNDO_PREFIX = "undo."


class Stored(NamedTuple):
    card: Card
    arrays: Arrays
    undo: Undo | None
    format: int = FORMAT
    """Of the file that it was read from."""


class ModelFiles:
    """One learner's reading and writing. It never writes over anything that it has not seen."""

    def __init__(self) -> None:
        self._checksums: dict[Path, str] = {}

    def copy(self) -> "ModelFiles":
        other = ModelFiles()
        other._checksums.update(self._checksums)
        return other

    def read(self, path: Path) -> Stored:
        format_of(path)  # first, as a foreign or newer file need not have our checksum
        metadata, arrays = read_sealed(path)
        version = int(metadata[FORMAT_KEY])
        card, undo = _migrated(_decoded(path, metadata.get(CARD_KEY, ""), Card), version), None
        if UNDO_KEY in metadata:
            copied = [name for name in arrays if name.startswith(UNDO_PREFIX)]
            rests = {name.removeprefix(UNDO_PREFIX): arrays.pop(name) for name in copied}
            record = _decoded(path, metadata[UNDO_KEY], UndoRecord)
            undo = Undo(replace(record, card=_migrated(record.card, version)), rests)
        self._checksums[path.resolve()] = metadata[CHECKSUM_KEY]
        return Stored(card, arrays, undo, version)

    def write(self, path: Path, stored: Stored, *, overwrite: bool = False) -> None:
        arrays, undo = stored.arrays, stored.undo
        metadata = {FORMAT_KEY: str(FORMAT), CARD_KEY: msgspec.json.encode(stored.card).decode()}
        if undo is not None:
            metadata[UNDO_KEY] = msgspec.json.encode(undo.record).decode()
            arrays = {**arrays, **{UNDO_PREFIX + name: rest for name, rest in undo.rests.items()}}
        with locked(path):
            if not overwrite:
                self.require_own(path)
            self._checksums[path.resolve()] = write_sealed(path, metadata, arrays)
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


def _migrated(card: Card, version: int) -> Card:
    """Format 1 does not say whether it was taught 16-bit images, so it reads them as it did."""
    if version == 1:
        return replace(card, settings=card.settings | {"images.range": "per-image"})
    return card


def _decoded(path: Path, text: str, kind: type) -> Any:
    try:
        return msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, RecursionError) as error:
        raise damaged(path, error) from error
