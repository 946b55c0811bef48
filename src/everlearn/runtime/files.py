"""Locking a file, and replacing it so that a reader or a power cut finds one version whole."""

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
REPLACE_TRIES = 50
REPLACE_PAUSE_SECONDS = 0.1

Stamp = tuple[int, ...]

log = logging.getLogger(__name__)


class Busy(EverlearnError):
    """Another writer holds the lock."""


def beside(path: Path, suffix: str) -> Path:
    """The hidden file `.NAME.suffix` beside this one, whichever link it was named by."""
    target = _resolved(path)
    return target.with_name(f".{target.name.removeprefix('.')}.{suffix}")


def check_writable(path: Path) -> None:
    """Raise if the file could not be written, so as to fail before a long task and not after."""
    with _explaining_errors(path):
        target = _resolved(path)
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


def stamp_of(path: Path) -> Stamp:
    """A value that changes whenever the file does. It is empty if there is no file."""
    try:
        stat = path.stat()
    except OSError:
        return ()
    return stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_size


def holds_nothing(path: Path) -> bool:
    """Whether the file is absent or empty. One that cannot be read may hold anything."""
    return not path.exists() or (path.is_file() and path.stat().st_size == 0)


@contextmanager
def locked(path: Path, patience: float = -1) -> Iterator[None]:
    """Be the file's only writer. A thread may lock it again, and a process that dies lets go.

    It waits for another writer for `patience` seconds and then raises `Busy`, or by default for
    ever.
    """
    from filelock import FileLock, Timeout  # here, as it is slow to import and `--help` needs none

    check_writable(path)
    with _explaining_errors(path):
        file = beside(path, "lock")
        # The empty file stays, so anyone may open it: one `sudo` must not shut the owner out.
        lock = FileLock(file, mode=0o666, is_singleton=True)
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


def locked_by_main(path: Path, patience: float = -1) -> AbstractContextManager[None]:
    """Lock in the main process only. Under `torchrun`, the others must not wait for it."""
    return locked(path, patience) if is_main() else nullcontext()


def write_atomically(path: Path, write: Callable[[Path], object]) -> None:
    """Replace a file with the one that `write` makes at the path that it is given.

    That draft has a folder of its own, which takes any temporary files of `write` too. The caller
    must be the only writer.
    """
    with _explaining_errors(path):
        target = _resolved(path)
        drafts = beside(path, "tmp")
        draft = drafts / "draft"
        shutil.rmtree(drafts, ignore_errors=True)  # what a killed writer left
        drafts.mkdir(parents=True)
        try:
            write(draft)
            with draft.open("r+b") as file:
                # A new file gets the permissions that the umask gave the new folder.
                _copy_permissions(target if target.is_file() else drafts, draft)
                _flush(file.fileno())
            _replace(draft, target)
        finally:
            shutil.rmtree(drafts, ignore_errors=True)
    _flush_folder(target.parent)


def _copy_permissions(source: Path, draft: Path) -> None:
    """With the owner, as far as it can. FAT has neither, and only root may give a file away."""
    old = source.stat()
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


def _flush_folder(folder: Path) -> None:
    """A new name is durable only once its folder is. Windows and some shares cannot flush one."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            _flush(descriptor)
        finally:
            os.close(descriptor)


def _replace(draft: Path, target: Path) -> None:
    if WINDOWS:
        for _ in range(REPLACE_TRIES):
            with suppress(PermissionError):
                draft.replace(target)
                return
            time.sleep(REPLACE_PAUSE_SECONDS)
    draft.replace(target)


def _resolved(path: Path) -> Path:
    """The path with its links followed, so that replacing the file leaves them in place."""
    with suppress(FileNotFoundError):
        path.stat()  # a loop of links is an OSError here, in every Python
    return path.resolve()


@contextmanager
def _explaining_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise EverlearnError(
            f"Cannot write {path}: {cause_of(error)}. Use a writable place with free space."
        ) from error
