"""Where accepted tasks wait.

Uploads go to the disk, so that they outlive the server, and each task is a folder beside the model.
A camera's own pictures stay in memory.
"""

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

ORDER_FILE = "order.json"
CHUNK_BYTES = 2**18

log = logging.getLogger(__name__)


@dataclass
class TaskRequest:
    """What a client asked to be learned, and how far that has come. It is stored as JSON."""

    id: str
    names: list[str]
    """The client's names for its images, which are only ever reported back."""
    labels: list[str]
    epochs: int | None
    seed: int
    region: Region | None
    version: str
    """The version of the model whose classes the labels name. They follow any rename since."""
    by: str | None = None
    cut_to: Region | None = None
    """The region that the images were cut to already. A new model is to remember it."""
    digest: str = ""
    """A hash of the images and labels, which tells a resent task from another with its id."""
    place: int = 0
    """Its place in the queue."""
    crashes: int = 0
    """How often a server began it and was not heard of again."""
    result: tuple[str, TaskReport] | None = None
    """The new version and its report. They are noted before the save, so it is learned once."""


class IncomingTask:
    """The folder of a task whose files are still on their way. It writes one at a time."""

    def __init__(self, spool: Path) -> None:
        self.folder = spool / secrets.token_hex(8)
        self._file: IO[bytes] | None = None

    def file_at(self, place: int) -> IO[bytes]:
        """Open the file for the upload with this number, and close the one before."""
        self.close()
        self.folder.parent.mkdir(mode=0o700, exist_ok=True)
        self.folder.mkdir(exist_ok=True)
        self._file = (self.folder / str(place)).open("wb")
        return self._file

    def close(self) -> None:
        if self._file:
            self._file.close()


@contextmanager
def arriving(spool: Path) -> Iterator[IncomingTask]:
    """A place for a task's uploads. They are removed at the end, unless the task was accepted."""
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
        if not (task.folder / ORDER_FILE).exists():
            shutil.rmtree(task.folder, ignore_errors=True)


@dataclass(frozen=True)
class SpooledTask:
    """A task whose files have all arrived."""

    folder: Path
    order: TaskRequest

    @property
    def files(self) -> list[Path]:
        """The uploads, by number. A clip keeps its suffix, which names it if it is damaged."""
        suffixes = (suffix_of(name) if looks_like_clip(name) else "" for name in self.order.names)
        return [self.folder / f"{place}{suffix}" for place, suffix in enumerate(suffixes)]

    def name_files(self) -> None:
        """Give the clips their suffixes, as every file arrived under its number alone."""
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
        """Accept the task, or note its progress. A folder is a task only while it has an order."""
        text = msgspec.json.encode(self.order)
        write_atomically(self.folder / ORDER_FILE, lambda draft: draft.write_bytes(text))

    def withdraw(self) -> None:
        """Keep it from being taken up at the next start, but leave its files for now."""
        with suppress(OSError):
            (self.folder / ORDER_FILE).unlink()

    def remove(self) -> None:
        self.withdraw()
        shutil.rmtree(self.folder, ignore_errors=True)


@dataclass(frozen=True)
class HeldTask:
    """It has the methods of a `SpooledTask`, and writes nothing. Its order has its digest."""

    files: list[bytes]
    order: TaskRequest

    def seal(self) -> None:
        pass

    def write_order(self) -> None:
        pass

    def withdraw(self) -> None:
        pass

    def remove(self) -> None:
        pass


WaitingTask = SpooledTask | HeldTask


def unfinished_tasks(spool: Path) -> list[SpooledTask]:
    """The unfinished tasks, oldest first. Uploads that were never accepted are removed."""
    tasks = []
    for folder in spool.glob("*"):
        try:
            order = msgspec.json.decode((folder / ORDER_FILE).read_bytes(), type=TaskRequest)
            tasks.append(SpooledTask(folder, order))
        except (OSError, msgspec.DecodeError) as error:
            if not isinstance(error, FileNotFoundError):
                log.warning("A task in %s is damaged, and lost: %s.", folder, cause_of(error))
            shutil.rmtree(folder, ignore_errors=True)
    return sorted(tasks, key=lambda task: task.order.place)
