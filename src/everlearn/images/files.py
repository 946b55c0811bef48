"""The files under a folder that may be photos."""

import logging
import os
import re
import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from everlearn.errors import EverlearnError, cause_of
from everlearn.images.formats import (
    NOTE_SUFFIXES,
    PLACEHOLDER_SUFFIX,
    RAW_SUFFIXES,
    looks_like_clip,
    looks_like_image,
    suffix_of,
)
from everlearn.names import ADDRESS, without_secrets

# What systems, network drives and tools keep beside a user's files. Some of it looks like photos.
CLUTTER = re.compile(
    r"__macosx|__pycache__|icon\r|@eadir"
    r"|system volume information|lost\+found|\.[_@].*|\.d?trash.*|\.pending-.*|\.git|\.svn|\.venv"
    r"|\.cache|\.snapshots?|\.stversions|\.thumbnails|\.ipynb_checkpoints|\.appledouble",
    re.I,
)


# Copies of photos that were deleted or have changed, which a user may have expected to count.
BIN = re.compile(r"[#@$]recycle(\.bin)?|recycler|[#@](recently-)?snapshot", re.I)
# A live photo's clip lasts about three seconds.
LIVE_PHOTO_SECONDS = 4

log = logging.getLogger(__name__)


def existing_path(path: str | os.PathLike[str]) -> Path:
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
    for name in filter(BIN.fullmatch, names):
        log.warning("Left out %s, which holds deleted or earlier files.", folder / name)
    paths = [folder / at for at in names if not (CLUTTER.fullmatch(at) or BIN.fullmatch(at))]
    photos = PhotoNames(paths)
    return [path for path in paths if _may_be_photo(path, photos) or path.is_dir()]


class PhotoNames:
    """The names of some photos, by which the files that accompany them are known."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._names = set[tuple[str, str]]()
        for path in paths:
            if looks_like_image(path.name):
                folder = os.path.dirname(path)  # noqa: PTH120 (pathlib is slower)
                self._names |= {(folder, path.name.lower()), (folder, path.stem.lower())}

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
        boxes = _boxes(file, _boxes(file, slice(0, clip.stat().st_size))[b"moov"])
        file.seek(boxes[b"mvhd"].start)
        version, ticks_a_second, ticks = struct.unpack(">B11xII", file.read(20))
        # With mvex, the file is in fragments, and the header gives only the first one's length.
        return (
            version == 0 and b"mvex" not in boxes and ticks <= LIVE_PHOTO_SECONDS * ticks_a_second
        )
    return False


def _boxes(file: BinaryIO, within: slice) -> dict[bytes, slice]:
    """Where each kind's content lies. A box starts with its size and kind."""
    found, start = {}, within.start
    while start < within.stop:
        file.seek(start)
        size, kind = struct.unpack(">I4s", file.read(8))
        if size == 1:  # the true size follows
            [size] = struct.unpack(">Q", file.read(8))
        found[kind] = slice(file.tell(), start + size)
        start = start + size if size >= 8 else within.stop
    return found


def subfolders(folder: Path) -> list[Path]:
    return [entry for entry in entries(folder) if entry.is_dir() and not is_hidden(entry, folder)]


def is_hidden(file: Path, top: Path) -> bool:
    """A placeholder is not: it stands for a photo that is in plain sight."""
    parts = file.parts[len(top.parts) : -1 if file.suffix == PLACEHOLDER_SUFFIX else None]
    return any(part[0] == "." for part in parts)


def leads_back(folder: Path) -> bool:
    """A link to a folder above it would bring in every other class, or the test images."""
    return folder.parent.resolve().is_relative_to(folder.resolve())
