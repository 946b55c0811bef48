"""The kinds of list file, each read into rows of cells. `lists.py` says what the rows mean.

To add a kind, write a function that gives its `ListTable`, and enter it in `LIST_FORMATS`.
If the kind is not text, `peek_headings` must learn to read its first row too.
"""

import csv
import io
import json
import logging
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from everlearn.errors import EverlearnError, SettingError, cause_of
from everlearn.images.formats import is_image_or_clip, looks_like_image, other_kind, suffix_of
from everlearn.names import class_name

MOST_BYTES = 200_000_000
SAMPLE_ROWS = 200
DELIMITERS = ",\t;|"
USUAL_FORM = "a CSV file with two columns: path and label"
# A list has too few words to tell one code page from another: offered more, chardet takes a
# quarter of French and Spanish lists for Greek, Cyrillic or Central European.
UNICODE_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
WESTERN_CODE_PAGE = "cp1252"
ENCODING_ADVICE = (
    "Save the list as CSV UTF-8, or give the command its code page, as in --encoding cp1251."
)

log = logging.getLogger(__name__)

Cells = dict[int, str]
"""The cells of a row that are not empty, by the number of their column."""


class Row(NamedTuple):
    line: int
    cells: Cells


@dataclass(frozen=True)
class ListTable:
    """One way to divide a list file into rows and columns."""

    read_lines: Callable[[], Iterable[tuple[int, Sequence[str]]]]
    """Gives the number and the cells of each line, the header included."""
    is_last_resort: bool = False
    """Whether to choose it only if no other table of the file names any image."""

    def rows(self) -> Iterator[Row]:
        """The rows that are not empty."""
        for line, texts in self.read_lines():
            cells = {column: text.strip() for column, text in enumerate(texts) if text.strip()}
            if cells:
                yield Row(line, cells)

    @cached_property
    def sample(self) -> list[Row]:
        """The first rows, or none if the file cannot be divided in this way."""
        try:
            return list(islice(self.rows(), SAMPLE_ROWS))
        except EverlearnError:
            return []


def possible_tables(path: Path, encoding: str | None) -> list[ListTable]:
    """Every way to divide a list file. Delimited text has several, since it names no delimiter."""
    read = LIST_FORMATS.get(suffix_of(path.name), _read_by_content)
    return read(path, encoding)


def _read_delimited(path: Path, encoding: str | None) -> list[ListTable]:
    text = _read_list_text(path, encoding)
    if text.lstrip().startswith("{"):  # JSON under another name
        return _json_lines_tables(path, text)
    return _delimited_tables(path, text)


def _read_json_lines(path: Path, encoding: str | None) -> list[ListTable]:
    return _json_lines_tables(path, _read_list_text(path, encoding))


LIST_FORMATS: dict[str, Callable[[Path, str | None], list[ListTable]]] = {
    ".csv": _read_delimited,
    ".tsv": _read_delimited,
    ".jsonl": _read_json_lines,
}
"""The reader of each suffix that marks a file as a list."""
TABLE_SUFFIXES = {*LIST_FORMATS, ".xls", ".xlsx", ".ods", ".parquet"}
"""Files that may hold labels, whether or not we can read them."""


def _read_by_content(path: Path, encoding: str | None) -> list[ListTable]:
    """A file with any other suffix is tried as text, unless it is known to be no list."""
    if looks_like_image(path.name):
        raise EverlearnError(f"{path} is one image. Name its class with --label NAME.")
    if kind := other_kind(path.name):
        raise EverlearnError(f"{path} is {kind}.")
    if suffix_of(path.name) == ".json":
        return _read_json_lines(path, encoding)
    return _read_delimited(path, encoding)


def _read_list_text(path: Path, encoding: str | None) -> str:
    if path.is_file() and zipfile.is_zipfile(path):  # such as a Teachable Machine project
        raise EverlearnError(f"{path} is a zip archive, so unpack it and give the folder.")
    return read_text(path, encoding)


def _delimited_tables(path: Path, text: str) -> list[ListTable]:
    tables = [ListTable(partial(_csv_lines, path, text, delimiter)) for delimiter in DELIMITERS]
    # Spaces divide the columns only where nothing else does, since names and labels hold spaces.
    return [*tables, ListTable(partial(_csv_lines, path, text, " "), is_last_resort=True)]


def _csv_lines(path: Path, text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            yield reader.line_num, _path_and_label(cells) if delimiter == " " else cells
    except csv.Error as error:
        raise EverlearnError(
            f"Line {reader.line_num} of {path} is not CSV ({error}). Correct it."
        ) from error


def _path_and_label(words: list[str]) -> list[str]:
    """Rejoin a line that was split at its spaces. Numbers after the path stay separate cells."""
    words = [word for word in words if word]
    path_ends = (place + 1 for place, word in enumerate(words) if is_image_or_clip(word))
    path_end = next(path_ends, len(words) - 1)
    path = " ".join(words[:path_end])
    rest = words[path_end:]
    if all(re.fullmatch(r"[\d.,-]+", word) for word in rest):
        return [path, *rest]
    return [path, " ".join(rest)]


def _json_lines_tables(path: Path, text: str) -> list[ListTable]:
    """A flat record on each line, as in Hugging Face's metadata.jsonl. Its keys are the header."""
    lines = enumerate(text.split("\n"), start=1)
    try:
        records = {number: _flat_record(line) for number, line in lines if line.strip()}
    except (ValueError, RecursionError) as error:
        raise EverlearnError(
            f"{path} is JSON, but not one flat record on each line. Save it as {USUAL_FORM}."
        ) from error
    headings = list(dict.fromkeys(key for record in records.values() for key in record))

    def read_lines() -> Iterator[tuple[int, list[str]]]:
        yield 1, headings
        for number, record in records.items():
            yield number, [record.get(heading, "") for heading in headings]

    return [ListTable(read_lines)]


def _flat_record(line: str) -> dict[str, str]:
    record = json.loads(line)
    if not isinstance(record, dict) or any(
        isinstance(each, list | dict) for each in record.values()
    ):
        raise ValueError("not a flat record")
    return {key: "" if value is None else str(value) for key, value in record.items()}


def peek_headings(path: Path) -> list[str]:
    """What may be a table's headings: its first line, split at any delimiter or quote."""
    try:
        first_line = read_text(path, None).lstrip().partition("\n")[0]
    except EverlearnError:  # such as a spreadsheet
        return []
    return re.split(r'\s*[,;|\t":]\s*', first_line.strip())


def read_names(path: Path, known: Sequence[str], encoding: str | None) -> list[str]:
    """Class names, one on each line, as typed or as a spreadsheet saves a column."""
    known_names = set(known)
    names = []
    for line in re.split(r"[\r\n]+", read_text(path, encoding)):
        name = class_name(line) if line.strip() else ""
        if name not in known_names:
            name = _unquoted(name.replace("\xa0", " ").strip(",; \t"))
        if name:
            names.append(name)
    if not names:
        raise EverlearnError(f"{path} names no class. Put one on each line.")
    return names


def _unquoted(cell: str) -> str:
    is_quoted = len(cell) > 1 and cell[0] == cell[-1] == '"'
    return cell[1:-1].replace('""', '"') if is_quoted else cell


def read_text(path: Path, encoding: str | None) -> str:
    """A file's text, in the encoding given, or else in any that spreadsheets save."""
    data = _read_bytes(path)
    codec = encoding or _detect_encoding(data)
    if not codec:
        raise EverlearnError(
            f"{path} is not a text file. Give a folder, a list saved as CSV UTF-8, or an image or "
            "a clip with --label NAME."
        )
    try:
        text = data.decode(codec).lstrip("\ufeff")
    except LookupError as error:
        raise SettingError(f"There is no encoding {encoding!r}. {ENCODING_ADVICE}") from error
    except UnicodeError as error:
        raise EverlearnError(f"{path} is not {codec} text. {ENCODING_ADVICE}") from error
    if codec == WESTERN_CODE_PAGE and not encoding:
        log.warning(
            "Read %s as Windows-1252. If its names come out wrong: %s", path, ENCODING_ADVICE
        )
    return text


def _read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            if path.stat().st_size > MOST_BYTES:
                raise EverlearnError(
                    f"{path} is larger than the {MOST_BYTES // 10**6} MB that a list may be. "
                    "Split it into tasks."
                )
            return file.read(MOST_BYTES)
    except OSError as error:
        raise EverlearnError(f"Cannot read {path}: {cause_of(error)}.") from error


def _detect_encoding(data: bytes) -> str | None:
    import chardet  # here, since only a list needs it

    encodings = [*UNICODE_ENCODINGS, WESTERN_CODE_PAGE]
    found = chardet.detect(
        data, include_encodings=encodings, max_bytes=MOST_BYTES, compat_names=False
    )
    return found["encoding"]
