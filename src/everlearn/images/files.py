"""Walking a folder for the files that may be photos, past clutter and what accompanies them."""

import logging
import os
import re
import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

from everlearn.errors import EverlearnError, cause_of
from everlearn.images.formats import (
    PLACEHOLDER_SUFFIX,
    RAW_SUFFIXES,
    looks_like_clip,
    looks_like_image,
    suffix_of,
)
from everlearn.images.list_formats import LIST_FORMATS
from everlearn.names import ADDRESS, without_secrets

# What systems, network drives and tools keep beside a user's files. Some of it looks like photos.
CLUTTER = re.compile(
    r"__macosx|__pycache__|icon\r|@eadir"
    r"|system volume information|lost\+found|\.[_@].*|\.d?trash.*|\.pending-.*|\.git|\.svn|\.venv"
    r"|\.cache|\.snapshots?|\.stversions|\.thumbnails|\.ipynb_checkpoints|\.appledouble",
    re.I,
)
# Copies of photos that were deleted or have changed, which a user may have expected to count.
RECYCLE_BIN = re.compile(r"[#@$]recycle(\.bin)?|recycler|[#@](recently-)?snapshot", re.I)
# What people, cameras, editors and labelling tools write about photos.
NOTE_SUFFIXES = {
    *LIST_FORMATS,
    *(".aae", ".xmp", ".json", ".xml", ".txt", ".md", ".yaml", ".yml", ".ini", ".log", ".html"),
    *(".thm", ".db", ".pp3", ".doc", ".docx", ".xls", ".xlsx", ".identifier"),
}
# A live photo's clip lasts about three seconds.
LIVE_PHOTO_SECONDS = 4

log = logging.getLogger(__name__)


def existing_path(path: str | os.PathLike[str]) -> Path:
    """The path that a user gave, which must exist."""
    name = os.fspath(path)
    if os.path.exists(name):  # noqa: PTH110 (pathlib fails on a name that is too long)
        return Path(name)
    if ADDRESS.match(name):
        raise EverlearnError(
            f"{without_secrets(name)} is an address, which only `watch` takes. Download a photo "
            "first, or record a stream: ffmpeg -i ADDRESS -t 10 -c:v copy -an clip.mkv"
        )
    raise EverlearnError(
        f"There is no folder or file at {without_secrets(name)!r}. Check the path."
    )


def files_under(top: Path, avoiding: Iterable[Path] = ()) -> Iterator[Path]:
    """The files at any depth that may be photos, and what cannot be listed, to be reported.

    Links are followed, but to no folder twice, and to none that it is `avoiding`.
    """
    visited = {folder.resolve() for folder in avoiding}

    def walk(folder: Path) -> Iterator[Path]:
        visited.add(folder.resolve())
        if not os.access(folder, os.R_OK | os.X_OK):
            yield folder
            return
        for entry in folder_entries(folder):
            if not entry.is_dir():  # a file, or a broken link
                yield entry
            elif entry.resolve() not in visited and not links_to_ancestor(entry):
                yield from walk(entry)

    return walk(top)


def folder_entries(folder: Path) -> list[Path]:
    """The folders in a folder, and the files in it that may be photos.

    They are sorted, since an image's random draws are keyed by its place.
    """
    try:
        entries = sorted(folder.iterdir(), key=lambda entry: entry.name)
    except OSError as error:
        raise EverlearnError(f"Cannot list {folder}: {cause_of(error)}.") from error
    kept = []
    for entry in entries:
        if RECYCLE_BIN.fullmatch(entry.name):
            log.warning("Left out %s, which holds deleted or earlier files.", entry)
        elif not CLUTTER.fullmatch(entry.name):
            kept.append(entry)
    photos = PhotoNames(kept)
    return [entry for entry in kept if _may_be_photo(entry, photos) or entry.is_dir()]


def subfolders(folder: Path) -> list[Path]:
    """The visible folders in a folder."""
    entries = folder_entries(folder)
    return [entry for entry in entries if entry.is_dir() and not is_hidden(entry, folder)]


def is_hidden(file: Path, top: Path) -> bool:
    """Whether a dot starts its name, or that of a folder between `top` and it."""
    names = file.parts[len(top.parts) :]
    if file.suffix == PLACEHOLDER_SUFFIX:  # it stands for a photo that is in plain sight
        names = names[:-1]
    return any(name.startswith(".") for name in names)


def links_to_ancestor(folder: Path) -> bool:
    """Following such a link would bring in every other class, or the test images."""
    return folder.parent.resolve().is_relative_to(folder.resolve())


class PhotoNames:
    """The names of some photos, by which the files that accompany them are known."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._paths = list(paths)

    @cached_property
    def _names(self) -> set[tuple[str, str]]:
        """Each photo's folder with its name, and with its stem. Most folders never need them."""
        names = set()
        for path in self._paths:
            if looks_like_image(path.name):
                folder = os.path.dirname(path)  # noqa: PTH120 (pathlib is slower)
                names |= {(folder, path.name.lower()), (folder, path.stem.lower())}
        return names

    def is_named_after_photo(self, file: Path) -> bool:
        """Such as 1.xmp or 1.jpg.json beside 1.JPG."""
        return (os.path.dirname(file), file.stem.lower()) in self._names  # noqa: PTH120

    def is_live_photo_clip(self, clip: Path) -> bool:
        """A longer clip with a photo's name is a recorder's, which saves a snapshot beside each."""
        return self.is_named_after_photo(clip) and _is_as_short_as_live_photo(clip)


def _may_be_photo(file: Path, photos: PhotoNames) -> bool:
    """Any file that is not known to be something else is tried, since its content decides."""
    suffix = suffix_of(file.name)
    if looks_like_image(file.name) or suffix in RAW_SUFFIXES:
        return True
    if suffix == PLACEHOLDER_SUFFIX:
        return _may_be_photo(file.parent / file.stem.removeprefix("."), photos)
    if suffix and photos.is_named_after_photo(file):  # such as an editor's settings
        return looks_like_clip(file.name) and not photos.is_live_photo_clip(file)
    return not file.name.startswith(".") and suffix not in NOTE_SUFFIXES


def _is_as_short_as_live_photo(clip: Path) -> bool:
    """Whether it is an MP4 or QuickTime file of a few seconds, or holds nothing at all.

    Its header is read here, since a phone's folder must be understood without the video extra.
    """
    if not clip.is_file():
        return False
    with suppress(OSError, KeyError, struct.error), clip.open("rb") as file:
        if not file.peek(1):
            return True
        top_boxes = _mp4_boxes(file, slice(0, clip.stat().st_size))
        movie_boxes = _mp4_boxes(file, top_boxes[b"moov"])
        if b"mvex" in movie_boxes:  # it is in fragments, and the header times only the first
            return False
        file.seek(movie_boxes[b"mvhd"].start)
        version, ticks_per_second, ticks = struct.unpack(">B11xII", file.read(20))
        return version == 0 and ticks <= LIVE_PHOTO_SECONDS * ticks_per_second
    return False


def _mp4_boxes(file: BinaryIO, within: slice) -> dict[bytes, slice]:
    """Where the content of each kind of box lies. A box starts with its size and kind."""
    boxes = {}
    start = within.start
    while start < within.stop:
        file.seek(start)
        size, kind = struct.unpack(">I4s", file.read(8))
        if size == 1:  # the true size follows
            [size] = struct.unpack(">Q", file.read(8))
        boxes[kind] = slice(file.tell(), start + size)
        if size < 8:  # the last box, or a damaged one
            break
        start += size
    return boxes
