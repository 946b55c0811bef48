"""Accepted tasks on disk, so that they outlive the server. Each is a folder beside the model."""

import hashlib
import logging
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import msgspec

from everlearn.errors import EverlearnError, cause_of
from everlearn.images.formats import looks_like_clip, suffix_of
from everlearn.images.views import Region
from everlearn.results import TaskReport
from everlearn.runtime.files import write_atomically

ORDER = "order.json"
CHUNK_BYTES = 2**18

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


class IncomingTask:
    """The folder of a task whose files are still on their way. It writes one at a time."""

    def __init__(self, spool: Path) -> None:
        self.folder = spool / secrets.token_hex(8)
        self._open: IO[bytes] | None = None

    def file_at(self, place: int) -> IO[bytes]:
        self.close()
        self.folder.parent.mkdir(mode=0o700, exist_ok=True)
        self.folder.mkdir(exist_ok=True)
        self._open = (self.folder / str(place)).open("wb")
        return self._open

    def close(self) -> None:
        if self._open:
            self._open.close()


@contextmanager
def arriving(spool: Path) -> Iterator[IncomingTask]:
    """Its files are removed at the end, unless they have become a task."""
    task = IncomingTask(spool)
    try:
        yield task
    except OSError as error:
        raise EverlearnError(
            f"Cannot keep the images: {cause_of(error)}. Free some space."
        ) from error
    finally:
        with suppress(OSError):
            task.close()
        if not (task.folder / ORDER).exists():
            shutil.rmtree(task.folder, ignore_errors=True)


@dataclass(frozen=True)
class SpooledTask:
    folder: Path
    order: Order

    @property
    def files(self) -> list[Path]:
        """A clip keeps its suffix, by which it is known if it cannot be decoded."""
        suffixes = (suffix_of(name) if looks_like_clip(name) else "" for name in self.order.names)
        return [self.folder / f"{place}{suffix}" for place, suffix in enumerate(suffixes)]

    def name_files(self) -> None:
        """They arrived under their numbers."""
        for place, file in enumerate(self.files):
            (self.folder / str(place)).rename(file)

    def seal(self) -> None:
        """Make its files outlast a power cut, and note their digest."""
        digest = hashlib.sha256(msgspec.json.encode(self.order.labels))
        for path in self.files:
            with path.open("r+b") as file:
                while chunk := file.read(CHUNK_BYTES):
                    digest.update(chunk)
                os.fsync(file.fileno())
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


def unfinished_tasks(spool: Path) -> list[SpooledTask]:
    """The unfinished tasks, oldest first. Uploads that were never accepted are removed."""
    found = []
    for folder in spool.glob("*"):
        try:
            found.append(
                SpooledTask(folder, msgspec.json.decode((folder / ORDER).read_bytes(), type=Order))
            )
        except (OSError, msgspec.DecodeError) as error:
            if not isinstance(error, FileNotFoundError):
                log.warning("A task in %s is damaged, and lost: %s.", folder, cause_of(error))
            shutil.rmtree(folder, ignore_errors=True)
    return sorted(found, key=lambda each: each.order.place)
