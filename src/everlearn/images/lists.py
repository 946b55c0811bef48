"""List files: a column of image paths and a column of labels, as spreadsheets save them."""

import csv
import io
import logging
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from everlearn.errors import EverlearnError
from everlearn.images.text import read_text

IMAGE_NAME = re.compile(r"\.(jp[eg]|jpeg|jfif|png|webp|bmp|tiff?|gif|p[bgp]m|avif|hei[cf])$", re.I)
FILE_NAME = re.compile(r"\.[A-Za-z]\w{1,2}$|^\S*[^\W\d][/\\]\S*\d")
NUMBERING = re.compile(r"id|index|no\.?|#|", re.I)
LABEL_HEADING = re.compile(r"(label|class|category|species)(s|es|[ _]?name)?", re.I)
DELIMITERS = ",\t;|"
SAMPLE_ROWS = 200

log = logging.getLogger(__name__)


class Row(NamedTuple):
    line: int
    cells: dict[int, str]
    """Those that are not empty, by column."""


def looks_like_image(name: str) -> bool:
    return bool(IMAGE_NAME.search(name))


def read_list(path: Path, encoding: str | None = None) -> list[tuple[Path, str]]:
    """Each image's path, taken from the list's own folder, and its label."""
    if looks_like_image(path.name):
        raise EverlearnError(f"{path} is one image. Name its class with --label NAME.")
    if path.suffix.lower() in (".xls", ".xlsx", ".ods", ".numbers"):
        raise EverlearnError(f"{path} is a spreadsheet. Save it as CSV UTF-8.")
    entries = list(_List(path, read_text(path, encoding)).entries())
    labels = dict(entries)
    if twice := [file for file, label in entries if labels[file] != label]:
        log.warning("%s gives %d image(s) a second label, such as %s.", path, len(twice), twice[0])
    return entries


@dataclass(frozen=True)
class _List:
    path: Path
    text: str

    def entries(self) -> Iterator[tuple[Path, str]]:
        delimiter = max(DELIMITERS, key=self._fit)
        rows = list(self._rows(delimiter))
        paths = self._path_column(rows[:SAMPLE_ROWS])
        start = self._first_entry(rows, paths)
        labels, width = self._label_column(rows[:start], rows[start:], paths)
        for line, cells in rows[start:]:
            file, label = cells.get(paths, ""), cells.get(labels, "")
            # A line break in a cell is nearly always a quote that was never closed.
            whole = label and max(cells) < width and not {"\n", "\r"} & {*file, *label}
            if not (whole and self._is_image(file)):
                raise EverlearnError(
                    f"Line {line} of {self.path} must hold an image's path and its label, "
                    f"not {str(list(cells.values()))[:200]}."
                )
            yield self._resolved(file), label.replace("\xa0", " ")  # as pasted from a web page

    def _fit(self, delimiter: str) -> tuple[int, ...]:
        """The first rows in which it finds a file beside more, a name beside more, and a name."""
        try:
            rows = [list(row.cells.values()) for row in islice(self._rows(delimiter), SAMPLE_ROWS)]
        except EverlearnError:
            return ()
        split = [cells for cells in rows if len(cells) > 1]
        tests = [(split, self._exists), (split, self._is_image), (rows, self._is_image)]
        return tuple(sum(any(map(test, cells)) for cells in among) for among, test in tests)

    def _path_column(self, sample: list[Row]) -> int:
        cells = [(at, cell) for row in sample for at, cell in row.cells.items()]
        found = Counter(at for at, cell in cells if self._exists(cell))
        named = Counter(at for at, cell in cells if self._is_image(cell))
        if not named:
            raise EverlearnError(
                f"{self.path} is not a list of images. Give a folder of class folders, "
                "or a CSV file with two columns: path and label."
            )
        return max(named, key=lambda at: (found[at], named[at]))

    def _first_entry(self, rows: list[Row], paths: int) -> int:
        """The row after the header or, with none, the first that seems to name a file."""
        first = next(
            at for at, row in enumerate(rows) if any(map(self._is_image, row.cells.values()))
        )
        if headers := [at for at in range(first) if _label_headings(rows[at], paths)]:
            return headers[-1] + 1
        # One that we cannot read, or that is missing, must be reported and not pass for a title.
        while first and FILE_NAME.search(rows[first - 1].cells.get(paths, "")):
            first -= 1
        return first

    def _label_column(self, headings: list[Row], rows: list[Row], paths: int) -> tuple[int, int]:
        """With the table's width. Among several columns, only a heading can say which."""
        header = headings[-1].cells if headings and paths in headings[-1].cells else {}
        if header and len(named := _label_headings(headings[-1], paths)) == 1:
            return named[0], max(header) + 1
        others = sorted({*rows[0].cells, *header} - {paths})
        labels = others[0] if others else paths + 1
        row_numbers = labels < paths and header and NUMBERING.fullmatch(header.get(labels, ""))
        if len(others) > 1 or row_numbers:
            raise EverlearnError(
                f"Line {rows[0].line} of {self.path} leaves in doubt which column is the label. "
                "Head just one `label`, and quote any label that holds the delimiter."
            )
        return labels, max(paths, labels) + 1

    def _is_image(self, cell: str) -> bool:
        return looks_like_image(cell) or self._exists(cell)

    def _exists(self, cell: str) -> bool:
        return os.path.isfile(self._resolved(cell))  # noqa: PTH113 (pathlib fails on long names)

    def _resolved(self, cell: str) -> Path:
        """A name from macOS may spell its accents the other way."""
        name = cell.replace("\\", "/")
        forms = (
            []
            if name.isascii()
            else [name, *(unicodedata.normalize(f, name) for f in ("NFC", "NFD"))]
        )
        files = (self.path.parent / form for form in forms)
        return next(filter(os.path.exists, files), self.path.parent / name)

    def _rows(self, delimiter: str) -> Iterator[Row]:
        lines = io.StringIO(self.text, newline="")
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        try:
            for row in reader:
                if cells := {at: cell.strip() for at, cell in enumerate(row) if cell.strip()}:
                    yield Row(reader.line_num, cells)
        except csv.Error as error:
            raise EverlearnError(
                f"Line {reader.line_num} of {self.path} is not CSV ({error}). Correct it."
            ) from error


def _label_headings(row: Row, paths: int) -> list[int]:
    return [at for at, cell in row.cells.items() if at != paths and LABEL_HEADING.fullmatch(cell)]
