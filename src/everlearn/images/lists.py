"""List files: a column of image paths and a column of labels, as spreadsheets save them."""

import codecs
import csv
import io
import os
import re
from itertools import dropwhile
from pathlib import Path

from everlearn.errors import EverlearnError, cause_of

IMAGE_NAME = re.compile(
    r"\.(jpe?g|jfif|png|webp|bmp|tiff?|gif|p[bgp]m|avif|hei[cf])$", re.IGNORECASE
)
FILE_NAME = re.compile(r"\.[A-Za-z]\w{1,3}$|\w[/\\]\w")
DELIMITERS = ",\t;|"

Row = tuple[int, list[str]]
"""A line number and the cells there that are not empty."""


def looks_like_image(name: str) -> bool:
    return bool(IMAGE_NAME.search(name))


def read_list(path: Path) -> list[tuple[Path, str]]:
    """Each image's path, taken from the list's own folder, and its label."""

    def is_image(cell: str) -> bool:
        return looks_like_image(cell) or os.path.isfile(_resolved(path, cell))  # noqa: PTH113

    def has_image(row: Row) -> bool:
        return any(map(is_image, row[1]))

    def is_entry(row: Row) -> bool:
        return len(row[1]) == 2 and has_image(row)

    text = _text(path)
    tables = [_rows(path, text, delimiter) for delimiter in DELIMITERS]
    rows = max(tables, key=lambda rows: (sum(map(is_entry, rows)), sum(map(has_image, rows))))
    if not any(map(has_image, rows)):
        raise EverlearnError(
            f"{path} is not a list of images. Give a folder of class folders, "
            "or a CSV file with two columns: path and label."
        )
    column = max((0, 1), key=lambda at: sum(is_entry(row) and is_image(row[1][at]) for row in rows))

    def is_heading(row: Row) -> bool:
        cells = row[1]
        names_a_file = len(cells) == 2 and FILE_NAME.search(cells[column])
        return not names_a_file and not has_image(row)

    rows = list(dropwhile(is_heading, rows))
    for line, cells in rows:
        if len(cells) != 2 or not is_image(cells[column]):
            raise EverlearnError(
                f"Line {line} of {path} must hold just an image's path and its label, not {cells}."
            )
    return [(_resolved(path, cells[column]), cells[1 - column]) for _, cells in rows]


def _resolved(path: Path, cell: str) -> Path:
    return path.parent / cell.replace("\\", "/")


def _text(path: Path) -> str:
    try:
        if looks_like_image(path.name):
            return ""
        data = path.read_bytes()
        utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return data.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeError as error:
        # Guessing a code page could misspell class names without a sign.
        raise EverlearnError(f"{path} is not UTF-8 text. Save the list as CSV UTF-8.") from error
    except OSError as error:
        raise EverlearnError(f"Cannot read {path}: {cause_of(error)}.") from error


def _rows(path: Path, text: str, delimiter: str) -> list[Row]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in row if cell.strip()]) for row in reader]
    except csv.Error as error:
        raise EverlearnError(
            f"Line {reader.line_num} of {path} is not CSV ({error}). Correct it."
        ) from error
    return [row for row in rows if row[1]]
