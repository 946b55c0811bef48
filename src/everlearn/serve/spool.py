"""Accepted tasks on disk, so that they outlive the server. Each is a folder beside the model."""

import hashlib
import logging
import os
import secrets
import shutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import msgspec

from everlearn.errors import cause_of
from everlearn.images.views import Region
from everlearn.results import TaskReport
from everlearn.store.atomic import write_atomically

ORDER = "order.json"

log = logging.getLogger(__name__)


@dataclass
class Order:
    """What a client asked for, and how far that has come."""

    id: str
    names: list[str]
    """The client's for its images, which are only ever reported back."""
    labels: list[str]
    epochs: int | None
    seed: int
    region: Region | None
    version: str
    """Of the model whose classes the labels name. They follow any rename since."""
    digest: str = ""
    """Of the images and labels."""
    place: int = 0
    """In the queue."""
    crashes: int = 0
    """How often a server began it and was not heard of again."""
    result: tuple[str, TaskReport] | None = None
    """The version that it makes, noted before that is saved, so that it is never learned twice."""


@dataclass(frozen=True)
class Spooled:
    folder: Path
    order: Order

    @classmethod
    def new(cls, spool: Path, order: Order) -> "Spooled":
        return cls(spool / secrets.token_hex(8), order)

    @property
    def files(self) -> list[Path]:
        return [self.folder / str(place) for place in range(len(self.order.names))]

    def write_images(self, contents: Iterable[IO[bytes]]) -> None:
        self.folder.parent.mkdir(mode=0o700, exist_ok=True)
        self.folder.mkdir()
        digest = hashlib.sha256(msgspec.json.encode(self.order.labels))
        for file, content in zip(self.files, contents, strict=True):
            with file.open("wb") as written:
                written.write(data := content.read())
                digest.update(data)
                written.flush()
                os.fsync(written.fileno())
        self.order.digest = digest.hexdigest()

    def write_order(self) -> None:
        """A folder counts as a task only while it has one."""
        text = msgspec.json.encode(self.order)
        write_atomically(self.folder / ORDER, lambda draft: draft.write_bytes(text))

    def withdraw(self) -> None:
        with suppress(OSError):
            (self.folder / ORDER).unlink()

    def remove(self) -> None:
        self.withdraw()
        shutil.rmtree(self.folder, ignore_errors=True)


def left_in(spool: Path) -> list[Spooled]:
    """The unfinished tasks, oldest first. Uploads that were never accepted are removed."""
    found = []
    for folder in spool.glob("*"):
        try:
            found.append(
                Spooled(folder, msgspec.json.decode((folder / ORDER).read_bytes(), type=Order))
            )
        except (OSError, msgspec.DecodeError) as error:
            if not isinstance(error, FileNotFoundError):
                log.warning("A task in %s is damaged, and lost: %s.", folder, cause_of(error))
            shutil.rmtree(folder, ignore_errors=True)
    return sorted(found, key=lambda each: each.order.place)
