"""Hashing and writing a sweep's files, without ever replacing one of the user's own."""

import hashlib
import json
import os
from pathlib import Path

import msgspec

from everlearn.errors import EverlearnError
from everlearn.runtime.files import locked, write_atomically

OUTPUT_NAMES = ("results.json", "results.csv", "results.md", "results.tex", "report.html")
FIGURES_FOLDER = "report-figures"
FIGURE_PATTERN = "[0-9]*-[0-9]*-*.[sp][vd][gf]"  # COLUMN-NUMBER-NAME.svg or .pdf
MANIFEST = ".everlearn-bench"


def json_digest(value: object) -> str:
    """A short hash of anything that JSON can hold. Results folders are named by it."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def file_digest(file: Path, algorithm: str = "sha256") -> str:
    hasher = hashlib.new(algorithm, usedforsecurity=False)
    with file.open("rb") as opened:
        while block := opened.read(2**20):
            hasher.update(block)
    return hasher.hexdigest()


def json_text(content: object, indent: int | None = 1) -> str:
    # Not msgspec's encoder, which refuses a file name that is not valid Unicode.
    return json.dumps(content, indent=indent, default=msgspec.to_builtins)


def write_json(path: Path, content: object, indent: int | None = 1) -> None:
    write_text(path, json_text(content, indent))


def write_text(path: Path, text: str) -> None:
    with locked(path):
        write_atomically(path, lambda draft: draft.write_bytes(_encode(text)))


def _encode(text: str) -> bytes:
    return text.replace("\n", os.linesep).encode(errors="backslashreplace")


def would_be_lost(file: Path) -> EverlearnError:
    return EverlearnError(
        f"{file} is not as bench wrote it, and would be lost. Move it away, or give --out "
        "another folder."
    )


class OutputFolder:
    """The folder of the results and the report, which may hold the user's own files too.

    A manifest lists the hash and name of every file written here. Only a file that it lists is
    ever replaced or removed.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._manifest = path / MANIFEST

    def require_replaceable(self) -> None:
        """Refuse a file that is in the way now, and not after hours of runs."""
        for name in OUTPUT_NAMES:
            self._require_ours(self.path / name)
        for figure in (self.path / FIGURES_FOLDER).glob(FIGURE_PATTERN):
            self._require_ours(figure)

    def write(self, name: str, content: str | bytes) -> None:
        file = self.path / name

        def write_draft(draft: Path) -> None:
            draft.write_bytes(_encode(content) if isinstance(content, str) else content)
            # Listed before it takes its name, in case this process is killed in between.
            with self._manifest.open("a") as manifest:
                manifest.write(f"{file_digest(draft)} {file.name}\n")

        with locked(self._manifest):
            self._require_ours(file)
            write_atomically(file, write_draft)

    def remove_figures(self) -> None:
        for file in list((self.path / FIGURES_FOLDER).glob("*")):
            if self._is_ours(file):
                file.unlink()

    def _require_ours(self, file: Path) -> None:
        if file.exists() and not self._is_ours(file):
            raise would_be_lost(file)

    def _is_ours(self, file: Path) -> bool:
        written = self._manifest.read_text().splitlines() if self._manifest.exists() else []
        return file.is_file() and f"{file_digest(file)} {file.name}" in written
