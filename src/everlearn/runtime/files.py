"""Replacing a file so that a reader, or a power cut, finds the old one or the new one whole."""

import logging
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path

from everlearn.errors import EverlearnError, cause_of
from everlearn.runtime.processes import is_main

# On Windows a reader or a virus scanner that has the file open holds up its replacement.
WINDOWS = sys.platform == "win32"
REPLACE_TRIES, REPLACE_PAUSE = 50, 0.1

log = logging.getLogger(__name__)


class Busy(EverlearnError):
    """Another writer holds the lock."""


def beside(path: Path, suffix: str) -> Path:
    """A hidden file that belongs to this one, by whichever link it was named."""
    target = _real(path)
    return target.with_name(f".{target.name.removeprefix('.')}.{suffix}")


def check_writable(path: Path) -> None:
    """Fail now rather than after a long task."""
    with _explained(path):
        target = _real(path)
        if target.is_dir():
            raise EverlearnError(f"{path} is a folder. Name the model file first, then the data.")
        nearest = next(folder for folder in target.parents if folder.exists())
        # Not `tempfile`, which on Windows tries for hours in a folder that it may not write.
        # Always one name, so that the next call removes what a kill has left.
        probe = nearest / ".everlearn-probe"
        with suppress(FileExistsError):
            os.close(os.open(probe, os.O_CREAT | os.O_EXCL | os.O_WRONLY))
        with suppress(OSError):
            probe.unlink()


def stamp_of(path: Path) -> tuple[int, ...]:
    """It changes whenever the file does."""
    try:
        found = path.stat()
    except OSError:
        return ()
    return found.st_ino, found.st_mtime_ns, found.st_ctime_ns, found.st_size


def holds_nothing(path: Path) -> bool:
    """Whether it is absent or empty. A file that cannot be read may hold anything."""
    return not path.exists() or (path.is_file() and path.stat().st_size == 0)


@contextmanager
def locked(path: Path, patience: float = -1) -> Iterator[None]:
    """Be its only writer. A thread may lock it again, and a process that dies lets go.

    It waits for so many seconds, and by default for ever.
    """
    from filelock import FileLock, Timeout  # here, as it is slow to import and `--help` needs none

    check_writable(path)
    with _explained(path):
        # The empty file stays, so anyone may open it: one `sudo` must not shut the owner out.
        lock = FileLock(file := beside(path, "lock"), mode=0o666, is_singleton=True)
        try:
            lock.acquire(timeout=max(patience, 0))
        except Timeout as error:
            if patience >= 0:
                raise Busy("The model is being changed. Try again when that is done.") from error
            log.info("Waiting for another writer to finish with %s.", path)
            lock.acquire()
        except PermissionError as error:
            if WINDOWS or not file.exists():
                raise
            raise EverlearnError(
                f"Cannot lock {path}, as {file} belongs to user {file.stat().st_uid}. Delete that "
                "empty file while nothing is changing the model."
            ) from error
    try:
        yield
    finally:
        lock.release()


def locked_by_main(path: Path) -> AbstractContextManager[None]:
    """Under `torchrun` one process writes, and the others must not wait for it."""
    return locked(path) if is_main() else nullcontext()


def write_atomically(path: Path, write: Callable[[Path], object]) -> None:
    """`write` makes the new file, in a folder of its own that also takes its temporary files.

    The caller holds the model's lock.
    """
    with _explained(path):
        target, drafts = _real(path), beside(path, "tmp")
        shutil.rmtree(drafts, ignore_errors=True)  # what a killed writer left
        drafts.mkdir(parents=True)
        try:
            write(draft := drafts / "draft")
            with draft.open("r+b") as file:
                # A new file gets the permissions that the umask gave the new folder.
                _inherit(draft, (target if target.is_file() else drafts).stat())
                _flush(file.fileno())
            _replace(draft, target)
        finally:
            shutil.rmtree(drafts, ignore_errors=True)
    # The new name is durable only once its folder is. Windows and some shares cannot do that.
    with suppress(OSError):
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            _flush(folder)
        finally:
            os.close(folder)


def _inherit(draft: Path, old: os.stat_result) -> None:
    """As far as it can: FAT has no permissions, and only root may give a file away."""
    with suppress(OSError):
        draft.chmod(old.st_mode & 0o666)
    if sys.platform != "win32":
        with suppress(OSError):
            os.chown(draft, old.st_uid, old.st_gid)


def _flush(descriptor: int) -> None:
    os.fsync(descriptor)
    if sys.platform == "darwin":  # whose fsync leaves the data in the drive's own cache
        import fcntl

        with suppress(OSError):  # which a network share cannot empty
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


def _replace(draft: Path, target: Path) -> None:
    for _ in range(REPLACE_TRIES if WINDOWS else 0):
        with suppress(PermissionError):
            draft.replace(target)
            return
        time.sleep(REPLACE_PAUSE)
    draft.replace(target)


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
