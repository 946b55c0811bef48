"""What a list means: which column names the images, where they are, and which gives the labels.

The rows come from `list_formats.py`. Where they could mean two things, the list is refused.
"""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from everlearn.errors import EverlearnError
from everlearn.images import conventions
from everlearn.images.files import NOTE_SUFFIXES, subfolders
from everlearn.images.formats import is_image_or_clip, looks_like_image, suffix_of
from everlearn.images.list_formats import (
    SAMPLE_ROWS,
    USUAL_FORM,
    Cells,
    ListTable,
    Row,
    peek_headings,
    possible_tables,
)
from everlearn.images.sources import LabelledImages
from everlearn.names import ADDRESS, class_name, without_secrets
from everlearn.results import Skipped

# From the most likely to head the paths to the least.
PATH_HEADINGS = (re.compile(r"(image|img|file|photo|path).*", re.I), re.compile(r"id", re.I))
LABEL_HEADING = re.compile(r"(label|class|category|species)(s|es|[ _]?name)?", re.I)
ROW_NUMBER_HEADING = re.compile(r"id|index|no\.?|#|unnamed: 0|", re.I)
SPLIT_HEADING = re.compile(r"(data )?(split|partition)s?")
BOX_HEADING = re.compile(
    r"((b?box|roi) )?([xy] ?(min|max|cent(er|re)|tl|br|[012])|(min|max) ?[xy])"
    r"|(b?box|roi) (x|y|left|top)|(bbox|bounding box)(es)?|region shape.*"
)
MEASUREMENT_OR_TEXT_HEADING = re.compile(
    r"(caption|text|prompt|description|comment|note|weight|mass|score|price|age|count|width|height"
    r"|length|angle|temperature|date|time|timestamp|url)s?( (k?g|grams|[cm]?m|lbs?|c|years))?"
)

FILE_SUFFIX = re.compile(r"\.[A-Za-z]\w{1,3}$")
# A name with a short suffix, or a path with a number, such as scans/img1.
FILE_NAME = re.compile(r"\.[A-Za-z]\w{1,2}$|^\S*[^\W\d][/\\]\S*\d")
FRACTION_OR_SENTENCE = re.compile(r"-?\d*[.,]\d*[1-9]\d*|\S+( \S+){5,}")
FEWEST_MEASUREMENTS = 3
# What a spreadsheet leaves of a long number, and of a formula that failed.
SPREADSHEET_DAMAGE = re.compile(r"\d[.,]\d+E\+\d\d|#(N/A|(REF|VALUE|DIV/0|NUM)!|NAME\?)")
TRUE_CELLS = {"1", "1.0", "1,0", "true", "yes", "x"}
FALSE_CELLS = {"0", "0.0", "0,0", "false", "no", ""}


def read_list(path: Path, encoding: str | None = None) -> LabelledImages:
    """The images that a list file names, with their labels."""
    tables = possible_tables(path, encoding)
    files = _locate_files(path, tables)
    rows = list(_best_table(tables, files).rows())
    path_column = _find_path_column(path, rows[:SAMPLE_ROWS], files)
    header, rows = _split_off_header(rows, path_column, files)
    entries = _Entries(path, header, rows, path_column)
    labels = _read_labels(entries)
    _refuse_files_as_labels(path, labels, files)
    return _pair_files_with_labels(entries, labels, files)


def has_label_heading(path: Path) -> bool:
    return any(LABEL_HEADING.fullmatch(heading) for heading in peek_headings(path))


class _Entries(NamedTuple):
    """The rows of a list that each stand for an image."""

    path: Path
    header: Cells
    """Empty if the list has none."""
    rows: list[Row]
    path_column: int


# Where the images are


class _ListedFiles:
    """Finds the files that a list names under one folder.

    A name may lack its suffix, or have its case or accents as another system writes them.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._indexes: dict[Path, dict[str, list[Path]]] = {}

    def literal_path(self, name: str) -> Path:
        return self.folder / name.replace("\\", "/")

    def find(self, name: str) -> list[Path]:
        """The existing files that a name may mean."""
        path = self.literal_path(name)
        # os.path, since pathlib fails on a cell that is too long to be a name.
        if os.path.isfile(path):  # noqa: PTH113
            return [path]
        return list(filter(os.path.isfile, self._other_spellings(path)))

    def is_full_name(self, cell: str) -> bool:
        """Whether a cell names a file outright, and is not just the stem of one."""
        return is_image_or_clip(cell) or os.path.isfile(self.literal_path(cell))  # noqa: PTH113

    def may_name_image(self, cell: str) -> bool:
        return is_image_or_clip(cell) or bool(cell and self.find(cell))

    def _other_spellings(self, path: Path) -> list[Path]:
        if os.path.isdir(path.parent) or path.parent == path:  # noqa: PTH112
            folders = [path.parent]
        else:
            folders = self._other_spellings(path.parent)
        name = _normalised(path.name)
        return [entry for folder in folders for entry in self._index(folder).get(name, [])]

    def _index(self, folder: Path) -> dict[str, list[Path]]:
        """A folder's entries by their normalised names, and its images by their stems too."""
        if folder not in self._indexes:
            index = defaultdict[str, list[Path]](list)
            with suppress(OSError):
                for entry in sorted(folder.iterdir()):
                    index[_normalised(entry.name)].append(entry)
                    if looks_like_image(entry.name):
                        index[_normalised(entry.stem)].append(entry)
            self._indexes[folder] = index
        return self._indexes[folder]


def _normalised(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _locate_files(path: Path, tables: Sequence[ListTable]) -> _ListedFiles:
    """The files of the one folder that holds most of what the list's first rows name."""
    cells = {cell for table in tables for row in table.sample for cell in row.cells.values()}
    candidates = [_ListedFiles(folder) for folder in _image_folders(path)]
    found = {files: sum(bool(files.find(cell)) for cell in cells) for files in candidates}
    best, *tied = (files for files in candidates if found[files] == max(found.values()))
    if tied and best.folder != path.parent:
        raise EverlearnError(
            f"The images of {path} are in both {best.folder} and {tied[0].folder}. "
            "Move the list into the one that it means."
        )
    return best


def _image_folders(path: Path) -> list[Path]:
    """Where a list's images may be: beside it, or for train.csv in train_images/ or images/."""
    split, subject = _split_and_subject(path.stem)
    wanted = [(split, subject), (split or "train", subject), (None, ())]
    named = [each for each in subfolders(path.parent) if _split_and_subject(each.name) in wanted]
    # An archive often unpacks into a folder of its own name.
    unpacked = [folder / folder.name for folder in named if (folder / folder.name).is_dir()]
    return [path.parent, *named, *unpacked]


def _split_and_subject(name: str) -> tuple[str | None, tuple[str, ...]]:
    """The subject keeps its numbers, since week1/ is not the folder of week2.csv."""
    numbers = filter(str.isdigit, conventions.words(name))
    return conventions.split_named_in(name), (*conventions.subject_of(name), *numbers)


# Which column holds the paths, and where the entries start


def _best_table(tables: Sequence[ListTable], files: _ListedFiles) -> ListTable:
    """The way of dividing the list that shows the most images."""
    scores = {table: _score(table.sample, files) for table in tables}
    naming_images = [table for table in tables if any(scores[table])]
    preferred = [table for table in naming_images if not table.is_last_resort]
    return max(preferred or naming_images or tables, key=lambda table: scores[table])


def _score(sample: Sequence[Row], files: _ListedFiles) -> tuple[int, int, int]:
    """Counts of the rows that show an image, from the strongest evidence to the weakest."""
    rows = [row.cells.values() for row in sample]
    divided = [cells for cells in rows if len(cells) > 1]
    return (
        sum(any(map(files.find, cells)) for cells in divided),
        sum(any(map(files.may_name_image, cells)) for cells in divided),
        sum(any(map(files.may_name_image, cells)) for cells in rows),
    )


def _find_path_column(path: Path, sample: Sequence[Row], files: _ListedFiles) -> int:
    columns = defaultdict[int, set[str]](set)
    for row in sample:
        for column, cell in row.cells.items():
            columns[column].add(cell)
    found = {at: sum(bool(files.find(cell)) for cell in cells) for at, cells in columns.items()}
    full_names = {at: sum(map(files.is_full_name, cells)) for at, cells in columns.items()}

    # Full names go first, since a label or a row's number may be some image's stem.
    if candidates := [at for at in columns if full_names[at]]:
        return max(candidates, key=lambda at: (found[at], full_names[at]))

    candidates = [
        at for at in columns if found[at] and not any(map(LABEL_HEADING.fullmatch, columns[at]))
    ]
    if not candidates:
        raise _no_list_of_images(path, sample)
    for heading in PATH_HEADINGS:
        headed = [at for at in candidates if any(map(heading.fullmatch, columns[at]))]
        if len(headed) == 1:
            return headed[0]
    most_found = max(found[at] for at in candidates)
    best, *rivals = (at for at in candidates if found[at] >= most_found / 2)
    if rivals:
        raise EverlearnError(
            f"Columns {best + 1} and {rivals[0] + 1} of {path} could both name the images. "
            "Head the right one `image`."
        )
    return best


def _no_list_of_images(path: Path, sample: Sequence[Row]) -> EverlearnError:
    cause = f"{path} is not a list of images."
    if sample:
        example = _first_cell(sample[-1].cells)[:60]
        cause += f" Nothing like {example!r} is in {' or '.join(map(str, _image_folders(path)))}."
    return EverlearnError(f"{cause} Give a folder of class folders, or {USUAL_FORM}.")


def _split_off_header(
    rows: Sequence[Row], path_column: int, files: _ListedFiles
) -> tuple[Cells, list[Row]]:
    """The header, or no cells if there is none, and the entries. Titles are left out."""
    start = _first_entry(rows, path_column, files)
    above = rows[start - 1].cells if start else {}
    # The paths may have no heading: pandas gives its index none.
    is_header = path_column in above or _heads_labels(above, path_column)
    header = above if is_header else {}
    # Lists that were joined repeat their header.
    return header, [row for row in rows[start:] if row.cells != header]


def _first_entry(rows: Sequence[Row], path_column: int, files: _ListedFiles) -> int:
    """The place of the row after the header or, with none, of the first that seems an entry."""
    first = _first_row_with_image(rows, path_column, files)
    if first == 0:
        return 0
    for place in reversed(range(first)):
        if _heads_labels(rows[place].cells, path_column):
            return place + 1

    # A row whose file is missing must be reported, and not pass for a title.
    paths_by_cell = defaultdict[tuple[int, str], set[str | None]](set)
    for row in rows:
        for cell in row.cells.items():
            paths_by_cell[cell].add(row.cells.get(path_column))

    def is_entry(cells: Cells, below: Cells) -> bool:
        name = cells.get(path_column, "")
        if FILE_NAME.search(name):
            return True
        if cells.keys() != below.keys():
            return False
        is_numbered = bool(re.fullmatch(r"\S*\d\S*", name)) and not _are_numbered_headings(cells)
        shares_label = any(len(paths_by_cell[cell]) > 1 for cell in cells.items())
        is_heading = any(heading.fullmatch(name) for heading in PATH_HEADINGS)
        return is_numbered or shares_label or (bool(files.find(name)) and not is_heading)

    while first and is_entry(rows[first - 1].cells, below=rows[first].cells):
        first -= 1
    return first


def _first_row_with_image(rows: Sequence[Row], path_column: int, files: _ListedFiles) -> int:
    # Full names go first, since a heading may be some image's stem.
    for place, row in enumerate(rows):
        if any(map(files.is_full_name, row.cells.values())):
            return place
    for place, row in enumerate(rows):
        name = row.cells.get(path_column, "")
        if files.may_name_image(name) and not _heads_labels(row.cells, path_column):
            return place
    return 0


def _heads_labels(cells: Cells, path_column: int) -> bool:
    """Whether a row has a heading such as `label`."""
    return any(LABEL_HEADING.fullmatch(cell) for at, cell in cells.items() if at != path_column)


def _are_numbered_headings(cells: Cells) -> bool:
    """Such as Column1 and Column2, or 0 and 1."""
    stem = _first_cell(cells)[:-1]
    return any(all(cells[at] == f"{stem}{at + first}" for at in cells) for first in (0, 1))


def _first_cell(cells: Cells) -> str:
    return cells[min(cells)]


# Which column holds the labels


class _Column(NamedTuple):
    number: int
    heading: str
    cells: list[str]

    @property
    def name(self) -> str:
        return f"column {self.heading!r}" if self.heading else f"column {self.number + 1}"

    @property
    def is_boolean(self) -> bool:
        return {cell.lower() for cell in self.cells} <= TRUE_CELLS | FALSE_CELLS

    def is_headed(self, heading: re.Pattern[str]) -> bool:
        """Whether its heading matches, however the words in it are joined."""
        return bool(heading.fullmatch(conventions.phrase_of(self.heading)))


def _read_labels(entries: _Entries) -> list[str]:
    """Each entry's label, or "" where it has none."""
    path, header, rows, path_column = entries
    columns = [
        _Column(number, header.get(number, ""), [row.cells.get(number, "") for row in rows])
        for number in sorted({*rows[0].cells, *header} - {path_column})
    ]
    if not columns:
        return [""] * len(rows)
    _refuse_boxes(path, columns)

    headed_label = [each for each in columns if LABEL_HEADING.fullmatch(each.heading)]
    unnumbered = [each for each in columns if not ROW_NUMBER_HEADING.fullmatch(each.heading)]
    if not headed_label and _are_one_hot(unnumbered):
        return _read_one_hot(entries, unnumbered)
    others = [each for each in columns if each not in headed_label]
    _refuse_split_columns(path, others, only_column=len(columns) == 1)
    if len(headed_label) == 1:
        return headed_label[0].cells

    numbers_rows = bool(header) and not unnumbered and columns[0].number < path_column
    if len(columns) > 1 or numbers_rows:
        raise EverlearnError(
            f"Line {rows[0].line} of {path} leaves in doubt which column is the label. "
            "Head just one `label`, and quote any label that holds the delimiter."
        )
    _refuse_measurements(path, columns[0])
    return columns[0].cells


def _are_one_hot(columns: Sequence[_Column]) -> bool:
    """Whether there is a column for each class, in which its images are marked."""
    return (
        len(columns) > 1
        and all(column.is_boolean for column in columns)
        and not conventions.splits_among(column.heading for column in columns)
    )


def _read_one_hot(entries: _Entries, columns: Sequence[_Column]) -> list[str]:
    labels = []
    for place, row in enumerate(entries.rows):
        marked = [each.heading for each in columns if each.cells[place].lower() in TRUE_CELLS]
        if len(marked) != 1:
            marks = " and ".join(map(repr, marked)) or "no column"
            raise EverlearnError(
                f"Line {row.line} of {entries.path} marks {marks}. An image has one class, so "
                "mark just one, or head one column `label`."
            )
        labels.append(marked[0])
    return labels


def _refuse_boxes(path: Path, columns: Sequence[_Column]) -> None:
    """Refuse the annotations of a detector."""
    values = [column for column in columns if not column.is_boolean]
    boxes = [column for column in values if column.is_headed(BOX_HEADING)]
    # Headings as plain as x and y are a box only as a pair, and beside a size.
    if any(column.heading.lower() in ("w", "width", "right") for column in columns):
        for corner in ({"x", "y"}, {"cx", "cy"}, {"left", "top"}):
            pair = [column for column in values if column.heading.lower() in corner]
            if len(pair) == 2:
                boxes += pair
    if boxes:
        raise EverlearnError(
            f"The {boxes[0].name} of {path} is part of a box, so its labels are of things in the "
            "images, and not of whole images. Crop the boxes out, and teach the crops."
        )


def _refuse_split_columns(path: Path, columns: Sequence[_Column], *, only_column: bool) -> None:
    """Refuse a list that mixes training and test images."""
    for column in columns:
        values = set(column.cells)
        # The only column holds the labels, even if they are yes and no under the heading `valid`.
        is_flag = column.is_boolean and conventions.is_split(column.heading) and not only_column
        headed_as_splits = is_flag or column.is_headed(SPLIT_HEADING)
        if (headed_as_splits and len(values) > 1) or conventions.splits_among(values):
            raise EverlearnError(
                f"The {column.name} of {path} divides its rows into splits, such as training and "
                "test. Save the rows of each split as a list of its own."
            )


def _refuse_measurements(path: Path, column: _Column) -> None:
    """Refuse the targets of a regression, and captions."""
    measurements = {cell for cell in column.cells if FRACTION_OR_SENTENCE.fullmatch(cell)}
    mostly_measurements = len(measurements) >= max(FEWEST_MEASUREMENTS, len(column.cells) / 2)
    if mostly_measurements or column.is_headed(MEASUREMENT_OR_TEXT_HEADING):
        raise EverlearnError(
            f"The {column.name} of {path} seems to hold measurements or text, such as "
            f"{column.cells[0][:40]!r}, and not classes. If they are classes, head it `label`."
        )


def _refuse_files_as_labels(path: Path, labels: Sequence[str], files: _ListedFiles) -> None:
    """Refuse a column that names another file for each image, such as its mask."""

    def is_file(label: str) -> bool:
        if "/" in label or "\\" in label:
            return bool(FILE_SUFFIX.search(label) or ADDRESS.match(label) or files.find(label))
        # A bare name is a class, even if it is some image's stem.
        return is_image_or_clip(label) or suffix_of(label) in NOTE_SUFFIXES

    sample = labels[:SAMPLE_ROWS]
    # Each counts once, since a class comes again and a mask does not.
    file_names = sorted(filter(is_file, set(sample)))
    if len(file_names) > max(1, len(sample) / 2):
        raise EverlearnError(
            f"In place of labels, {path} has the names of files, such as "
            f"{without_secrets(file_names[0])!r}. Give each image's class in a column headed "
            "`label`."
        )


# Each entry's file and label


def _pair_files_with_labels(
    entries: _Entries, labels: Sequence[str], files: _ListedFiles
) -> LabelledImages:
    path, header, rows, path_column = entries
    has_label_header = _heads_labels(header, path_column)
    last_column = max(header if has_label_header else header | rows[0].cells)
    unlabelled = conventions.unlabelled_among(set(labels))
    found = LabelledImages()
    for row, label in zip(rows, labels, strict=True):
        name = row.cells.get(path_column, "")
        is_well_formed = (
            _is_one_line(name) and _is_one_line(label) and max(row.cells) <= last_column
        )
        is_swapped = is_image_or_clip(label) and not files.may_name_image(name)
        if not is_well_formed or is_swapped:
            raise EverlearnError(
                f"Line {row.line} of {path} must hold an image's path and its label, "
                f"not {str(list(row.cells.values()))[:200]}."
            )
        if SPREADSHEET_DAMAGE.fullmatch(label):
            raise EverlearnError(
                f"Line {row.line} of {path} has the label {label}, which a spreadsheet wrote in "
                "place of the real one. Format that column as text, and enter it again."
            )
        if label in unlabelled:
            found.skipped.append(Skipped(str(files.literal_path(name)), f"it is marked {label}"))
        elif has_label_header or files.may_name_image(name):
            file = _one_file(path, row, name, files)
            # A no-break space comes from pasting a web page.
            found.add([file], class_name(label.replace("\xa0", " ")))
        else:
            found.skipped.append(Skipped(str(files.literal_path(name)), "there is no such file"))
    return found


def _is_one_line(cell: str) -> bool:
    """A line break in a cell is nearly always a quote that was never closed."""
    return bool(cell) and "\n" not in cell and "\r" not in cell


def _one_file(path: Path, row: Row, name: str, files: _ListedFiles) -> Path:
    """The file that a row names. One that is missing is reported when it is read."""
    file, *others = files.find(name) or [files.literal_path(name)]
    if others:
        raise EverlearnError(
            f"Line {row.line} of {path} may mean {file} or {others[0]}. Give the whole name."
        )
    return file
