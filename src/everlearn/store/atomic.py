"""Replacing a file so that a reader, or a power cut, finds the old one or the new one whole."""

import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from everlearn.errors import EverlearnError, cause_of


def check_writable(path: Path) -> None:
    """Fail now rather than after a long task."""
    with _explained(path):
        target = _real(path)
        if target.is_dir():
            raise EverlearnError(f"{path} is a folder. Name the model file first, then the data.")
        nearest = next(folder for folder in target.parents if folder.exists())
        tempfile.TemporaryFile(dir=nearest).close()


def write_atomically(path: Path, data: bytes) -> None:
    with _explained(path):
        target = _real(path)
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f".everlearn-{secrets.token_hex(6)}.tmp")
        try:
            with draft.open("xb") as file:
                if target.is_file():
                    shutil.copymode(target, draft)
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
        if os.name == "posix":  # the new name is durable only once its folder is
            folder = os.open(target.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)


def _real(path: Path) -> Path:
    """Where links lead, so that they keep pointing at the model."""
    with suppress(FileNotFoundError):
        path.stat()  # a loop of links is an OSError here, in every Python
    return path.resolve()


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise EverlearnError(
            f"Cannot write {path}: {cause_of(error)}. Use a writable place with free space."
        ) from error
