"""What is worked out from a backbone once, and kept. Any of it may be missing, damaged or stale."""

import hashlib
import os
import re
import shutil
import tempfile
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from platformdirs import user_cache_path

from everlearn.errors import EverlearnError, cause_of
from everlearn.runtime.memory import ran_out_of_memory

CACHE_VARIABLE = "EVERLEARN_CACHE"
CHECKSUM = "checksum"
DRAFT = "draft-"
# Nothing else is removed, as the user may have named a folder that holds files of their own.
OURS = re.compile(rf"[0-9a-f]{{32}}|{DRAFT}[0-9a-f]{{16}}")
MOST_GRAPHS = 8
MOST_NOTES = 64
LONGEST_BUILD_SECONDS = 3600

Opened = TypeVar("Opened")


def cache_folder() -> Path:
    try:
        return Path(os.environ.get(CACHE_VARIABLE) or user_cache_path("everlearn")).expanduser()
    except RuntimeError as error:  # a service's user may have no home
        raise OSError(cause_of(error)) from error


def key_of(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode(errors="backslashreplace")).hexdigest()[:32]


def read_note(key: str) -> bytes:
    """A small fact that was kept about a backbone. It is empty if there is none."""
    with suppress(OSError):
        return (cache_folder() / "backbones" / key).read_bytes()
    return b""


def write_note(key: str, note: bytes) -> None:
    with suppress(OSError):
        folder = cache_folder() / "backbones"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / key).write_bytes(note)
        for old in _by_age(folder)[:-MOST_NOTES]:
            old.unlink()


def cached(key: str, *, build: Callable[[Path], None], load: Callable[[Path], Opened]) -> Opened:
    """Load a folder from the cache, building it first if need be, or else in a temporary place.

    No lock is taken. A folder appears only when whole, and two processes may each build it.
    """
    try:
        folder = cache_folder() / "graphs" / key
        if not _is_whole(folder):
            _publish(folder, build)
        with suppress(OSError):
            os.utime(folder)  # so that it counts as recently used
        return load(folder)
    except Exception as error:  # whatever is wrong with the cache, the next try does without it
        if ran_out_of_memory(error):
            raise
    try:
        with tempfile.TemporaryDirectory(prefix="everlearn-", ignore_cleanup_errors=True) as spare:
            build(Path(spare))
            return load(Path(spare))
    except OSError as error:
        raise EverlearnError(
            f"Cannot write the backbone's graph to the cache or to a temporary folder: "
            f"{cause_of(error)}. Set {CACHE_VARIABLE} to a writable place with free space."
        ) from error


def _publish(folder: Path, build: Callable[[Path], None]) -> None:
    """Build the folder as a draft, and rename it into place."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with suppress(OSError):
        _remove_old(folder.parent)
    draft = folder.with_name(f"{DRAFT}{os.urandom(8).hex()}")
    try:
        draft.mkdir()
        build(draft)
        (draft / CHECKSUM).write_text(_checksum(draft))
        try:
            draft.rename(folder)  # before any check, which another process could outdate
        except OSError:
            if not _is_whole(folder):  # a whole one means that another process was quicker
                shutil.rmtree(folder, ignore_errors=True)
                folder.unlink(missing_ok=True)  # if it was a file
                draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _remove_old(graphs: Path) -> None:
    """Make room for one more graph, and remove the drafts of processes that were killed."""
    entries = _by_age(graphs)
    drafts = [each for each in entries if each.name.startswith(DRAFT)]
    finished = [each for each in entries if each not in drafts]
    too_old = time.time() - LONGEST_BUILD_SECONDS
    abandoned = [each for each in drafts if each.stat().st_mtime < too_old]
    for each in abandoned + finished[: -(MOST_GRAPHS - 1)]:
        shutil.rmtree(each, ignore_errors=True)


def _by_age(folder: Path) -> list[Path]:
    """The entries that the cache wrote, the oldest first."""
    ours = (each for each in folder.iterdir() if OURS.fullmatch(each.name))
    return sorted(ours, key=lambda each: each.stat().st_mtime)


def _is_whole(folder: Path) -> bool:
    with suppress(OSError):
        return (folder / CHECKSUM).read_bytes() == _checksum(folder).encode()
    return False


def _checksum(folder: Path) -> str:
    crc = 0
    for path in sorted(each for each in folder.iterdir() if each.name != CHECKSUM):
        with path.open("rb") as file:
            while block := file.read(2**20):
                crc = zlib.crc32(block, crc)
    return str(crc)
