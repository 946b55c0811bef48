"""List files: a column of image paths and a column of labels, as spreadsheets save them."""

import csv
import io
import json
import os
import re
import unicodedata
import zipfile
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from everlearn.errors import EverlearnError
from everlearn.images.conventions import (
    is_split,
    split_of,
    splits_among,
    subject_of,
    unlabelled_among,
    words,
)
from everlearn.images.files import subfolders
from everlearn.images.formats import (
    NOTE_SUFFIXES,
    is_image_or_clip,
    looks_like_image,
    other_kind,
    suffix_of,
)
from everlearn.images.list_formats import read_text
from everlearn.images.sources import LabelledImages
from everlearn.names import ADDRESS, class_name, without_secrets
from everlearn.results import Skipped

NUMBERING = re.compile(r"id|index|no\.?|#|unnamed: 0|", re.I)
LABEL_HEADING = re.compile(r"(label|class|category|species)(s|es|[ _]?name)?", re.I)
BOX_HEADING = re.compile(
    r"((b?box|roi) )?([xy] ?(min|max|cent(er|re)|tl|br|[012])|(min|max) ?[xy])"
    r"|(b?box|roi) (x|y|left|top)|(bbox|bounding box)(es)?|region shape.*"
)
SPLIT_HEADING = re.compile(r"(data )?(split|partition)s?")
NO_CLASS_HEADING = re.compile(
    r"(caption|text|prompt|description|comment|note|weight|mass|score|price|age|count|width|height"
    r"|length|angle|temperature|date|time|timestamp|url)s?( (k?g|grams|[cm]?m|lbs?|c|years))?"
)
# What a spreadsheet leaves of a long number, and of a formula that failed.
MANGLED = re.compile(r"\d[.,]\d+E\+\d\d|#(N/A|(REF|VALUE|DIV/0|NUM)!|NAME\?)")
MARKED, UNMARKED = {"1", "1.0", "1,0", "true", "yes", "x"}, {"0", "0.0", "0,0", "false", "no", ""}
# A fraction, or a sentence.
NO_NAME = re.compile(r"-?\d*[.,]\d*[1-9]\d*|\S+( \S+){5,}")
FEWEST_TO_TELL = 3


class Row(NamedTuple):
    line: int
    cells: dict[int, str]
    """Those that are not empty, by column."""


class Column(NamedTuple):
    place: int
    heading: str
    cells: list[str]

    @property
    def name(self) -> str:
        return f"column {self.heading!r}" if self.heading else f"column {self.place + 1}"

    @property
    def is_marks(self) -> bool:
        return {cell.lower() for cell in self.cells} <= MARKED | UNMARKED

    def is_headed(self, kind: re.Pattern[str]) -> bool:
        return bool(kind.fullmatch(" ".join(words(self.heading))))


def labels_of(path: Path, header: dict[int, str], rows: Sequence[Row], paths: int) -> list[str]:
    """Each row's label, or "" where it has none. `paths` is the column of the paths."""
    columns = [
        Column(at, header.get(at, ""), [row.cells.get(at, "") for row in rows])
        for at in sorted({*rows[0].cells, *header} - {paths})
    ]
    _refuse_boxes(path, columns)
    named = [each for each in columns if LABEL_HEADING.fullmatch(each.heading)]
    unnumbered = [each for each in columns if not NUMBERING.fullmatch(each.heading)]
    marks = not named and len(unnumbered) > 1 and all(each.is_marks for each in unnumbered)
    if marks and not splits_among(each.heading for each in unnumbered):
        return _one_hot(path, rows, unnumbered)
    _refuse_splits(path, [each for each in columns if each not in named], alone=len(columns) == 1)
    if len(named) == 1:
        return named[0].cells
    if not columns:
        return [""] * len(rows)
    if len(columns) > 1 or (header and columns[0].place < paths and not unnumbered):
        raise EverlearnError(
            f"Line {rows[0].line} of {path} leaves in doubt which column is the label. "
            "Head just one `label`, and quote any label that holds the delimiter."
        )
    _refuse_measurements(path, columns[0])
    return columns[0].cells


def _one_hot(path: Path, rows: Sequence[Row], columns: list[Column]) -> list[str]:
    """A column for each class, in which its images are marked."""
    labels = []
    for at, row in enumerate(rows):
        marked = [each.heading for each in columns if each.cells[at].lower() in MARKED]
        if len(marked) != 1:
            raise EverlearnError(
                f"Line {row.line} of {path} marks {' and '.join(map(repr, marked)) or 'no column'}"
                ". An image has one class, so mark just one, or head one column `label`."
            )
        labels += marked
    return labels


def _refuse_boxes(path: Path, columns: list[Column]) -> None:
    boxes = [each for each in columns if each.is_headed(BOX_HEADING) and not each.is_marks]
    for corner in ({"x", "y"}, {"cx", "cy"}, {"left", "top"}):
        headed = [each for each in columns if each.heading.lower() in corner and not each.is_marks]
        sized = any(each.heading.lower() in ("w", "width", "right") for each in columns)
        boxes += headed if sized and len(headed) == len(corner) else []
    if boxes:
        raise EverlearnError(
            f"The {boxes[0].name} of {path} is part of a box, so its labels are of things in the "
            "images, and not of whole images. Crop the boxes out, and teach the crops."
        )


def _refuse_splits(path: Path, columns: list[Column], *, alone: bool) -> None:
    """A column that is alone is the labels', unless it plainly is not."""
    for column in columns:
        values, heading = set(column.cells), column.heading
        flag = column.is_marks and is_split(heading) and not alone
        headed = len(values) > 1 and (flag or column.is_headed(SPLIT_HEADING))
        if headed or splits_among(values):
            raise EverlearnError(
                f"The {column.name} of {path} divides its rows into splits, such as training and "
                "test. Save the rows of each split as a list of its own."
            )


def _refuse_measurements(path: Path, column: Column) -> None:
    unnamed = {cell for cell in column.cells if NO_NAME.fullmatch(cell)}
    varied = len(unnamed) >= max(FEWEST_TO_TELL, len(column.cells) / 2)
    if varied or column.is_headed(NO_CLASS_HEADING):
        raise EverlearnError(
            f"The {column.name} of {path} seems to hold measurements or text, such as "
            f"{column.cells[0][:40]!r}, and not classes. If they are classes, head it `label`."
        )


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


FILE_SUFFIX = re.compile(r"\.[A-Za-z]\w{1,3}$")
FILE_NAME = re.compile(r"\.[A-Za-z]\w{1,2}$|^\S*[^\W\d][/\\]\S*\d")
# From the least likely to head the paths to the most.
PATH_HEADINGS = (re.compile(r"id", re.I), re.compile(r"(image|img|file|photo|path).*", re.I))
DELIMITERS = ",\t;| "
SAMPLE_ROWS = 200
USUAL_FORM = "a CSV file with two columns: path and label"


def read_list(path: Path, encoding: str | None = None) -> LabelledImages:
    if looks_like_image(path.name):
        raise EverlearnError(f"{path} is one image. Name its class with --label NAME.")
    if kind := other_kind(path.name):
        raise EverlearnError(f"{path} is {kind}.")
    if path.is_file() and zipfile.is_zipfile(path):  # such as a Teachable Machine project
        raise EverlearnError(f"{path} is a zip archive, so unpack it and give the folder.")
    return _List(path, read_text(path, encoding)).labelled()


def has_label_heading(path: Path) -> bool:
    try:
        first_line = read_text(path, None).lstrip().partition("\n")[0]
    except EverlearnError:  # such as a spreadsheet
        return False
    return any(map(LABEL_HEADING.fullmatch, re.split(r'\s*[,;|\t":]\s*', first_line.strip())))


class _List:
    def __init__(self, path: Path, text: str) -> None:
        if text.lstrip()[:1] == "{" or path.suffix.lower() in (".json", ".jsonl"):
            text = _csv_of_json_lines(path, text)
        self.path, self.text = path, text
        samples = {delimiter: self._sample(delimiter) for delimiter in DELIMITERS}
        cells = {cell for rows in samples.values() for row in rows for cell in row.cells.values()}
        self.files = files_of(path, cells)
        # A space parts the columns only where nothing else does, as names and labels hold spaces.
        fits = {delimiter: self._fit(rows) for delimiter, rows in samples.items()}
        delimiter = max(DELIMITERS[:-1], key=fits.__getitem__)
        spaced = any(fits[" "]) and not any(fits[delimiter])
        self.rows = list(self._rows(" " if spaced else delimiter))
        self.paths = self._path_column(self.rows[:SAMPLE_ROWS])

    def labelled(self) -> LabelledImages:
        start = self._first_entry()
        above = self.rows[start - 1].cells if start else {}
        # pandas leaves the heading of its index empty.
        header = above if self.paths in above or self._label_headings(above) else {}
        rows = [row for row in self.rows[start:] if row.cells != header]  # lists get joined
        labels = labels_of(self.path, header, rows, self.paths)
        self._refuse_files_as_labels(labels)
        width = 1 + max(header if self._label_headings(header) else header | rows[0].cells)
        found, unlabelled = LabelledImages(), unlabelled_among(set(labels))
        for (line, cells), label in zip(rows, labels, strict=True):
            name = cells.get(self.paths, "")
            # A line break in a cell is nearly always a quote that was never closed.
            whole = name and label and max(cells) < width and not {"\n", "\r"} & {*name, *label}
            if not whole or (is_image_or_clip(label) and not self._is_image(name)):
                raise EverlearnError(
                    f"Line {line} of {self.path} must hold an image's path and its label, "
                    f"not {str(list(cells.values()))[:200]}."
                )
            if MANGLED.fullmatch(label):
                raise EverlearnError(
                    f"Line {line} of {self.path} has the label {label}, which a spreadsheet wrote "
                    "in place of the real one. Format that column as text, and enter it again."
                )
            if label in unlabelled:
                found.skipped.append(Skipped(str(self.files.path(name)), f"it is marked {label}"))
            elif self._label_headings(header) or self._is_image(name):
                # A no-break space comes from pasting a web page.
                found.add([self._file(name, line)], class_name(label.replace("\xa0", " ")))
            else:
                found.skipped.append(Skipped(str(self.files.path(name)), "there is no such file"))
        return found

    def _refuse_files_as_labels(self, labels: list[str]) -> None:
        """Such as each image's mask. A lone name is a class, even if some image has it as stem."""

        def is_file(label: str) -> bool:
            if "/" in label or "\\" in label:
                return bool(
                    FILE_SUFFIX.search(label) or ADDRESS.match(label) or self.files.find(label)
                )
            return is_image_or_clip(label) or suffix_of(label) in NOTE_SUFFIXES

        sample = labels[:SAMPLE_ROWS]
        files = sorted(filter(is_file, set(sample)))  # a class comes again, and a mask does not
        if len(files) > max(1, len(sample) / 2):
            raise EverlearnError(
                f"In place of labels, {self.path} has the names of files, such as "
                f"{without_secrets(files[0])!r}. Give each image's class in a column headed "
                "`label`."
            )

    def _fit(self, rows: list[Row]) -> tuple[int, ...]:
        """The rows in which a delimiter finds a file beside more, a name beside more, a name."""
        every = [list(row.cells.values()) for row in rows]
        split = [cells for cells in every if len(cells) > 1]
        tests = [(split, self.files.find), (split, self._is_image), (every, self._is_image)]
        return tuple(sum(any(map(test, cells)) for cells in among) for among, test in tests)

    def _path_column(self, sample: list[Row]) -> int:
        columns = defaultdict[int, set[str]](set)
        for row in sample:
            for at, cell in row.cells.items():
                columns[at].add(cell)

        def count(test: Callable[[str], object], at: int) -> int:
            return sum(bool(test(cell)) for cell in columns[at])

        # Whole names go first, as a label or a row's number may be some image's stem.
        if whole := [at for at in columns if count(self._is_whole_name, at)]:
            return max(
                whole, key=lambda at: (count(self.files.find, at), count(self._is_whole_name, at))
            )
        stems = {at: count(self.files.find, at) for at in columns}
        places = [at for at in columns if stems[at] and not count(LABEL_HEADING.fullmatch, at)]
        for heading in reversed(PATH_HEADINGS):
            if len(headed := [at for at in places if count(heading.fullmatch, at)]) == 1:
                return headed[0]
        if places := [at for at in places if 2 * stems[at] >= max(map(stems.__getitem__, places))]:
            if len(places) > 1:
                raise EverlearnError(
                    f"Columns {places[0] + 1} and {places[1] + 1} of {self.path} could both name "
                    "the images. Head the right one `image`."
                )
            return places[0]
        tried = f" Nothing like {min(sample[-1].cells.items())[1][:60]!r} is in " if sample else ""
        where = " or ".join(map(str, folders_for(self.path))) + "." if sample else ""
        raise EverlearnError(
            f"{self.path} is not a list of images.{tried}{where} Give a folder of class folders, "
            f"or {USUAL_FORM}."
        )

    def _first_entry(self) -> int:
        """The row after the header or, with none, the first that seems to name a file."""
        # A heading may be some image's stem, so whole names go first.
        whole = (
            at
            for at, row in enumerate(self.rows)
            if any(map(self._is_whole_name, row.cells.values()))
        )
        stems = (
            at
            for at, (_, cells) in enumerate(self.rows)
            if self._is_image(cells.get(self.paths, "")) and not self._label_headings(cells)
        )
        first = next(chain(whole, stems), 0)
        if headers := [at for at in range(first) if self._label_headings(self.rows[at].cells)]:
            return headers[-1] + 1
        # A row whose file is missing must be reported, and not pass for a title.
        names = defaultdict[tuple[int, str], set[str | None]](set)
        for _, cells in self.rows if first else ():
            for place in cells.items():
                names[place].add(cells.get(self.paths))

        def is_entry(cells: dict[int, str]) -> bool:
            name = cells.get(self.paths, "")
            numbered = re.fullmatch(r"\S*\d\S*", name) and not _are_numbered_headings(cells)
            shares_label = any(len(names[place]) > 1 for place in cells.items())
            alike = cells.keys() == self.rows[first].cells.keys()
            there = self.files.find(name) and not any(at.fullmatch(name) for at in PATH_HEADINGS)
            return bool(FILE_NAME.search(name) or (alike and (numbered or shares_label or there)))

        while first and is_entry(self.rows[first - 1].cells):
            first -= 1
        return first

    def _label_headings(self, cells: dict[int, str]) -> list[int]:
        return [at for at in cells if at != self.paths and LABEL_HEADING.fullmatch(cells[at])]

    def _is_whole_name(self, cell: str) -> bool:
        return is_image_or_clip(cell) or os.path.isfile(self.files.path(cell))  # noqa: PTH113

    def _is_image(self, cell: str) -> bool:
        return is_image_or_clip(cell) or bool(cell and self.files.find(cell))

    def _file(self, name: str, line: int) -> Path:
        file, *others = self.files.find(name) or [self.files.path(name)]
        if others:
            raise EverlearnError(
                f"Line {line} of {self.path} may mean {file} or {others[0]}. Give the whole name."
            )
        return file

    def _sample(self, delimiter: str) -> list[Row]:
        try:
            return list(islice(self._rows(delimiter), SAMPLE_ROWS))
        except EverlearnError:
            return []

    def _rows(self, delimiter: str) -> Iterator[Row]:
        lines = io.StringIO(self.text, newline="")
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        try:
            for row in reader:
                row = _rejoined(row) if delimiter == " " else row
                if cells := {at: cell.strip() for at, cell in enumerate(row) if cell.strip()}:
                    yield Row(reader.line_num, cells)
        except csv.Error as error:
            raise EverlearnError(
                f"Line {reader.line_num} of {self.path} is not CSV ({error}). Correct it."
            ) from error


def _rejoined(words: list[str]) -> list[str]:
    """A line that was split at its spaces, as a path and a label. Numbers stay columns apart."""
    words = list(filter(None, words))
    end = next((at for at, word in enumerate(words, 1) if is_image_or_clip(word)), len(words) - 1)
    rest = words[end:]
    numbers = all(re.fullmatch(r"[\d.,-]+", word) for word in rest)
    return [" ".join(words[:end]), *(rest if numbers else [" ".join(rest)])]


def _are_numbered_headings(cells: dict[int, str]) -> bool:
    """Such as Column1 and Column2, or 0 and 1."""
    stem = min(cells.items())[1][:-1]
    return any(all(cells[at] == f"{stem}{at + first}" for at in cells) for first in (0, 1))


def _csv_of_json_lines(path: Path, text: str) -> str:
    """Hugging Face's metadata.jsonl has a flat record on each line."""
    try:
        records = [json.loads(line) for line in text.split("\n") if line.strip()]
        if any(isinstance(value, list | dict) for each in records for value in each.values()):
            raise ValueError("nested")
    except (ValueError, AttributeError, RecursionError) as error:
        raise EverlearnError(
            f"{path} is JSON, but not one flat record on each line. Save it as {USUAL_FORM}."
        ) from error
    headings = list(dict.fromkeys(key for each in records for key in each))
    writer = csv.DictWriter(table := io.StringIO(), headings)
    writer.writeheader()
    writer.writerows(records)
    return table.getvalue()
