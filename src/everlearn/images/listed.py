"""Finding the files that a list names, however it spells them."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from everlearn.errors import EverlearnError
from everlearn.images.conventions import split_of, subject_of, words
from everlearn.images.filetypes import looks_like_image
from everlearn.images.folders import subfolders


class ListedFiles:
    """A name may lack its extension, or have its case or accents as another system writes them."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._indexes: dict[Path, dict[str, list[Path]]] = {}

    def path(self, name: str) -> Path:
        """As the list spells it."""
        return self.folder / name.replace("\\", "/")

    def find(self, name: str) -> list[Path]:
        """The files that it may mean."""
        # os.path, since pathlib fails on a cell that is too long to be a name.
        if os.path.isfile(path := self.path(name)):  # noqa: PTH113
            return [path]
        return list(filter(os.path.isfile, self._spellings(path)))

    def _spellings(self, path: Path) -> list[Path]:
        if os.path.isdir(path.parent) or path.parent == path:  # noqa: PTH112
            folders = [path.parent]
        else:
            folders = self._spellings(path.parent)
        return [each for at in folders for each in self._index(at).get(_plain(path.name), [])]

    def _index(self, folder: Path) -> dict[str, list[Path]]:
        if folder not in self._indexes:
            self._indexes[folder] = index = defaultdict[str, list[Path]](list)
            with suppress(OSError):
                for entry in sorted(folder.iterdir()):
                    index[_plain(entry.name)].append(entry)
                    if looks_like_image(entry.name):
                        index[_plain(entry.stem)].append(entry)
        return self._indexes[folder]


def folders_for(path: Path) -> list[Path]:
    """Where a list's images may be: beside it, or for train.csv in train_images/ or images/."""
    split, subject = _kind(path.stem)
    kinds = [(split, subject), (None, ()), (split or "train", subject)]
    named = [folder for folder in subfolders(path.parent) if _kind(folder.name) in kinds]
    # An archive often unpacks into a folder of its own name.
    twice = [inner for folder in named if (inner := folder / folder.name).is_dir()]
    return [path.parent, *named, *twice]


def files_of(path: Path, names: Collection[str]) -> ListedFiles:
    """Those in the one folder that has the most of these names."""
    own, *others = map(ListedFiles, folders_for(path))
    counts = {files: sum(bool(files.find(name)) for name in names) for files in (own, *others)}
    best, *equal = (files for files, count in counts.items() if count == max(counts.values()))
    if best is not own and equal:
        raise EverlearnError(
            f"The images of {path} are in both {best.folder} and {equal[0].folder}. "
            "Move the list into the one that it means."
        )
    return best


def _kind(name: str) -> tuple[str | None, tuple[str, ...]]:
    """With its numbers, as week1/ is not the folder of week2.csv."""
    return split_of(name), (*subject_of(name), *filter(str.isdigit, words(name)))


def _plain(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
