"""The files under a folder that may be photos."""

import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path

from everlearn.errors import EverlearnError, cause_of
from everlearn.images.filetypes import (
    NOTE_SUFFIXES,
    PLACEHOLDER_SUFFIX,
    RAW_SUFFIXES,
    looks_like_image,
    suffix_of,
)

# What systems, network drives and tools keep beside a user's files. Some of it looks like photos.
CLUTTER = re.compile(
    r"__macosx|__pycache__|icon\r|@eadir"
    r"|system volume information|lost\+found|\.[_@].*|\.d?trash.*|\.pending-.*|\.git|\.svn|\.venv"
    r"|\.cache|\.snapshots?|\.stversions|\.thumbnails|\.ipynb_checkpoints|\.appledouble",
    re.I,
)


# Copies of photos that were deleted or have changed, which a user may have expected to count.
BIN = re.compile(r"[#@$]recycle(\.bin)?|recycler|[#@](recently-)?snapshot", re.I)

log = logging.getLogger(__name__)


def files_under(top: Path, outside: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Links are followed, but to no folder twice, and to none of those `outside`."""
    seen = set(outside)

    def walk(folder: Path) -> Iterator[Path]:
        seen.add(folder.resolve())
        if not os.access(folder, os.R_OK | os.X_OK):
            yield folder  # to be reported
            return
        for entry in entries(folder):
            if not entry.is_dir():
                yield entry  # also a broken link, to be reported
            elif entry.resolve() not in seen and not leads_back(entry):
                yield from walk(entry)

    return walk(top)


def entries(folder: Path) -> list[Path]:
    """Its folders, and the files that may be photos.

    They are sorted, since an image's random draws are keyed by its place.
    """
    try:
        names = sorted(entry.name for entry in folder.iterdir())
    except OSError as error:
        raise EverlearnError(f"Cannot list {folder}: {cause_of(error)}.") from error
    photos = {name.lower() for name in names if looks_like_image(name)}
    photos |= {Path(name).stem for name in photos}

    def may_be_photo(name: str) -> bool:
        suffix = suffix_of(name)
        if looks_like_image(name) or suffix in RAW_SUFFIXES:
            return True
        if suffix == PLACEHOLDER_SUFFIX:
            return may_be_photo(Path(name).stem.removeprefix("."))
        # Such as a live photo's clip. Any other file is tried, since its content decides.
        beside_photo = suffix and Path(name).stem.lower() in photos
        return not (name[0] == "." or suffix in NOTE_SUFFIXES or beside_photo)

    for name in filter(BIN.fullmatch, names):
        log.warning("Left out %s, which holds deleted or earlier files.", folder / name)
    paths = (folder / at for at in names if not (CLUTTER.fullmatch(at) or BIN.fullmatch(at)))
    return [path for path in paths if may_be_photo(path.name) or path.is_dir()]


def subfolders(folder: Path) -> list[Path]:
    return [entry for entry in entries(folder) if entry.is_dir() and not is_hidden(entry, folder)]


def is_hidden(file: Path, top: Path) -> bool:
    """A placeholder is not: it stands for a photo that is in plain sight."""
    parts = file.parts[len(top.parts) : -1 if file.suffix == PLACEHOLDER_SUFFIX else None]
    return any(part[0] == "." for part in parts)


def leads_back(folder: Path) -> bool:
    """A link to a folder above it would bring in every other class, or the test images."""
    return folder.parent.resolve().is_relative_to(folder.resolve())
