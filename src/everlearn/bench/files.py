"""Hashing and writing a sweep's files, without ever replacing one of the user's own."""

import hashlib
import json
import os
from pathlib import Path

import msgspec

from everlearn.errors import EverlearnError
from everlearn.runtime.files import locked, write_atomically


def digest(facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:16]


def file_digest(file: Path, algorithm: str) -> str:
    found = hashlib.new(algorithm, usedforsecurity=False)
    with file.open("rb") as opened:
        while block := opened.read(2**20):
            found.update(block)
    return found.hexdigest()


FIGURES = "report-figures"
NAMES = ("results.json", "results.csv", "results.md", "results.tex", "report.html")
LEDGER = ".everlearn-bench"


def write_json(path: Path, content: object, indent: int | None = 1) -> None:
    write_text(path, json_text(content, indent))


def write_text(path: Path, text: str) -> None:
    with locked(path):
        write_atomically(path, lambda draft: draft.write_bytes(text_bytes(text)))


def json_text(content: object, indent: int | None = 1) -> str:
    # Python's own encoder, as a file's name need not be valid Unicode.
    return json.dumps(content, indent=indent, default=msgspec.to_builtins)


def text_bytes(text: str) -> bytes:
    return text.replace("\n", os.linesep).encode(errors="backslashreplace")


def would_be_lost(file: Path) -> EverlearnError:
    return EverlearnError(
        f"{file} is not as bench wrote it, and would be lost. Move it away, or give --out "
        "another folder."
    )


class OutputFolder:
    """A file is replaced or removed only if a ledger has its name and hash."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._ledger = folder, folder / LEDGER

    def require_room(self) -> None:
        """Before the runs, and not after hours of them."""
        figures = (self.folder / FIGURES).glob("[0-9]*-[0-9]*-*.[sp][vd][gf]")
        for file in (*(self.folder / name for name in NAMES), *figures):
            self._require_ours(file)

    def write(self, name: str, content: bytes) -> None:
        def write(draft: Path) -> None:
            draft.write_bytes(content)
            with self._ledger.open("a") as ledger:  # first, in case this process is killed
                ledger.write(f"{file_digest(draft, 'sha256')} {Path(name).name}\n")

        with locked(self._ledger):
            self._require_ours(file := self.folder / name)
            write_atomically(file, write)

    def remove_figures(self) -> None:
        for file in filter(self._is_ours, list((self.folder / FIGURES).glob("*"))):
            file.unlink()

    def _require_ours(self, file: Path) -> None:
        if file.exists() and not self._is_ours(file):
            raise would_be_lost(file)

    def _is_ours(self, file: Path) -> bool:
        written = self._ledger.read_text().splitlines() if self._ledger.exists() else []
        return file.is_file() and f"{file_digest(file, 'sha256')} {file.name}" in written
