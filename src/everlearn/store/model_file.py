"""The model file: learned tensors, with a JSON card in its metadata."""

from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from everlearn.errors import EverlearnError
from everlearn.store.atomic import locked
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

FORMAT = 1
FORMAT_KEY = "everlearn.format"
CARD_KEY = "everlearn.card"
UNDO_KEY = "everlearn.undo"
UNDO_PREFIX = "undo."


class Stored(NamedTuple):
    card: Card
    arrays: Arrays
    undo: Undo | None


class ModelFiles:
    """One learner's reading and writing. It never writes over a change that it has not seen."""

    def __init__(self) -> None:
        self._checksums: dict[Path, str] = {}

    def read(self, path: Path) -> Stored:
        read_card(path)  # first, as a foreign or newer file need not have our checksum
        metadata, arrays = read_sealed(path)
        self._checksums[path.resolve()] = metadata[CHECKSUM_KEY]
        card = _decoded(path, metadata.get(CARD_KEY, ""), Card)
        if UNDO_KEY not in metadata:
            return Stored(card, arrays, None)
        copied = [name for name in arrays if name.startswith(UNDO_PREFIX)]
        rests = {name.removeprefix(UNDO_PREFIX): arrays.pop(name) for name in copied}
        return Stored(card, arrays, Undo(_decoded(path, metadata[UNDO_KEY], UndoRecord), rests))

    def write(self, path: Path, stored: Stored) -> None:
        card, arrays, undo = stored
        metadata = {FORMAT_KEY: str(FORMAT), CARD_KEY: msgspec.json.encode(card).decode()}
        if undo is not None:
            metadata[UNDO_KEY] = msgspec.json.encode(undo.record).decode()
            arrays = {**arrays, **{UNDO_PREFIX + name: rest for name, rest in undo.rests.items()}}
        with locked(path):
            self._require_unchanged(path)
            self._checksums[path.resolve()] = write_sealed(path, metadata, arrays)
            drop_epoch(path)

    def require_own(self, path: Path) -> None:
        """That the file is absent, or is as this learner last read or wrote it."""
        if path.exists() and path.resolve() not in self._checksums:
            raise EverlearnError(
                f"{path} exists, and this learner did not come from it. Load it to teach it more, "
                "or replace it with `save`."
            )
        self._require_unchanged(path)

    def _require_unchanged(self, path: Path) -> None:
        seen = now = self._checksums.get(path.resolve())
        with suppress(EverlearnError):  # a file that is gone or broken holds nothing to lose
            now = read_metadata(path).get(CHECKSUM_KEY, seen)
        if seen not in (None, now):
            raise EverlearnError(
                f"Another writer has changed {path} since this learner read or wrote it, and its "
                "work would be lost. Load the file again and repeat the change, or save elsewhere."
            )


def read_card(path: Path) -> Card:
    """Without checking the checksum."""
    metadata = read_metadata(path)
    if (version := metadata.get(FORMAT_KEY)) is None:
        raise EverlearnError(
            f"{path} holds tensors but is not an everlearn model, or is damaged. Check the path."
        )
    if version != str(FORMAT):
        raise EverlearnError(
            f"{path} has format {version[:20]}, and this everlearn reads format {FORMAT}. "
            "Upgrade everlearn. If no newer one wrote it, the file is damaged."
        )
    return _decoded(path, metadata.get(CARD_KEY, ""), Card)


def _decoded(path: Path, text: str, kind: type) -> Any:
    try:
        return msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, RecursionError) as error:
        raise damaged(path, error) from error
