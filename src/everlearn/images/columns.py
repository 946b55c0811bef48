"""Which column of a list gives the classes, and the columns that show it to be another table."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from everlearn.errors import EverlearnError
from everlearn.images.conventions import is_split, splits_among, words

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
