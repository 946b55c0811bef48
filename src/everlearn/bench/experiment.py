"""Experiments: from a TOML file and the command's options to a table of runs.

A cell's options are the file's, then its column's, then its row's, then the command's. Each
overrides those before it. The cell then has a run for each seed and each swept value.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from everlearn.bench.datasets import PUBLIC_SETS, describe_data
from everlearn.bench.metrics import DEFAULT_MEASURES, RATIO, measure_of
from everlearn.bench.records import DataProtocol, Run, Seed
from everlearn.errors import SettingError, cause_of, needing, require
from everlearn.recipes.catalogue import DEFAULT_METHOD, all_methods, recipe_of
from everlearn.recipes.parts import Count
from everlearn.recipes.settings import CHOSEN, Value, configured, settings_of

EXPERIMENTS = Path(__file__).with_name("experiments")
SETUPS = Path(__file__).with_name("setups.toml")
SHOWN_AXES = 2  # results are averaged over any further swept settings
# Options that change how a run is computed, and not what it is asked to compute.
INCIDENTAL = {"copy", "encoding", "device", "precision", "memory", "strict", "final_only"}
# With any of these changed, a published figure would stand beside data that is not its own.
DATA_KEYS = {"data", "by", "tasks", "classes", "images", "test_images", "validation", "stop_after"}

Keys = dict[str, Any]
"""A table of the TOML file, or the command's options under the same names."""
SweepPoint = tuple[tuple[str, str], ...]
"""Swept settings, each with one of its values."""


@dataclass(frozen=True)
class Cell:
    """The runs whose mean is one line of a table."""

    row: str
    column: str
    point: SweepPoint
    runs: list[Run]
    published: dict[str, float]
    """The paper's figures, by measure."""
    heading: str
    """The heading of its table: the data that it runs on, and its column."""
    same_data: bool
    """Whether it runs on the experiment's own data, which the column may be named after."""

    @property
    def label(self) -> str:
        return ", ".join([self.row, *(f"{name}={value}" for name, value in self.point)])

    def label_of(self, run: Run) -> str:
        parts = [self.label]
        if self.column:
            parts.append(self.column if self.same_data else f"column “{self.column}”")
        return ", ".join([*filter(None, parts), f"seed {run.seed}"])


@dataclass(frozen=True)
class Experiment:
    title: str
    note: str
    published_in: str
    show: list[str]
    """The keys of the measures in its tables."""
    relative_to: str | None
    """The row that ratios are divided by."""
    cells: list[Cell]
    changes: list[str]
    """How the command's options depart from the file's."""

    @cached_property
    def runs(self) -> dict[str, Run]:
        """Every run by its id. Cells may share a run, which is then listed once."""
        runs: dict[str, Run] = {}
        for cell in self.cells:
            for run in cell.runs:
                runs.setdefault(run.id, run)
        return runs

    @cached_property
    def labels(self) -> dict[str, str]:
        """What to call each run, by its id."""
        labels: dict[str, str] = {}
        for cell in self.cells:
            for run in cell.runs:
                labels.setdefault(run.id, cell.label_of(run))
        return labels


def built_in_experiments() -> dict[str, str]:
    """The titles of the experiments that come with everlearn, by name."""
    return {file.stem: _read_toml(file)["title"] for file in sorted(EXPERIMENTS.glob("*.toml"))}


def load_experiment(name: str | None, methods: Sequence[str], overrides: Keys) -> Experiment:
    """A built-in experiment, a TOML file, or with no name a comparison of the methods.

    `methods` keeps only their rows, and `overrides` are the command's options.
    """
    methods = list(all_methods() if list(methods) == ["all"] else dict.fromkeys(methods))
    if name is None:
        title = f"Continual learning on {Path(overrides.get('data', '')).name}"
        rows = [{"method": method} for method in methods or [DEFAULT_METHOD]]
        return _expand({"title": title, "rows": rows}, (), overrides, "the command", folder=None)
    file = Path(name) if Path(name).is_file() else EXPERIMENTS / f"{name}.toml"
    require(file.is_file(), f"There is no experiment {name!r}. `everlearn bench --list` has them.")
    return _expand({"title": file.stem} | _read_toml(file), methods, overrides, name, file.parent)


# Reading the file


class FileKeys(Struct):
    """The keys that only the top of a file may have."""

    title: str = ""
    note: str = ""
    published_in: str = ""
    show: list[str] = msgspec.field(default_factory=lambda: list(DEFAULT_MEASURES))
    relative_to: str | None = None
    rows: list[Keys] = msgspec.field(default_factory=list)
    columns: list[Keys] = msgspec.field(default_factory=list)


class _RowKeys(Struct):
    """The keys that only a row or a column may have."""

    name: str = ""
    published: dict[str, float | list[float]] = msgspec.field(default_factory=dict)


class _SweepKeys(Struct):
    """The options that are not fields of a run, but decide its seed and settings."""

    seeds: list[Seed] = msgspec.field(default_factory=lambda: [0])
    epochs: Count | None = None
    set: list[str] = msgspec.field(default_factory=list)
    sweep: list[str] = msgspec.field(default_factory=list)


OPTION_NAMES = {
    *_SweepKeys.__struct_fields__,
    *DataProtocol.__struct_fields__,
    *Run.__struct_fields__,
} - {"protocol", "seed", "settings"}
"""The keys that may stand anywhere in a file."""


@dataclass(frozen=True)
class _RowOrColumn:
    name: str
    method: str
    """Empty for a column."""
    options: Keys
    published: dict[str, float | list[float]]
    """A row's published figures by measure, with one for each column."""

    def published_in_column(self, column: int, columns: int) -> dict[str, float]:
        found = {}
        for key, given in self.published.items():
            measure_of(key)  # refuses a misspelt key
            figures = given if isinstance(given, list) else [given]
            require(
                len(figures) == columns,
                f"{self.name} needs {columns} published {key}, one a column. Write nan for none.",
            )
            if math.isfinite(figures[column]):
                found[key] = figures[column]
        return found


def _read_toml(file: Path) -> Keys:
    try:
        with needing("bench", "Before Python 3.11, an experiment"):
            return msgspec.toml.decode(file.read_text("utf-8-sig"))
    except UnicodeError as error:
        raise SettingError(f"{file} is not UTF-8, as TOML must be. Save it as UTF-8.") from error
    except msgspec.DecodeError as error:
        raise SettingError(f"{file} is not TOML: {cause_of(error)}. Correct it.") from error


def _read_rows(tables: list[Keys], base: Keys | None, folder: Path | None) -> list[_RowOrColumn]:
    """Rows, which may take their method from the file's options `base`. With None, columns."""
    by_name: dict[str, _RowOrColumn] = {}
    for table in tables or [{}]:
        options = _read_options(table, _RowKeys.__struct_fields__, folder)
        keys = msgspec.convert(table, _RowKeys)
        method = "" if base is None else str((base | options).get("method", DEFAULT_METHOD))
        name = keys.name or method
        require(name not in by_name, f"Two rows or columns are named {name!r}. Give each a `name`.")
        by_name[name] = _RowOrColumn(name, method, options, keys.published)
    return list(by_name.values())


def _read_options(table: Keys, other_keys: Iterable[str], folder: Path | None) -> Keys:
    """A table's options, on top of those of the setup that it is `like`."""
    known = {*OPTION_NAMES, "like", *other_keys}
    if unknown := table.keys() - known:
        raise SettingError(
            f"The experiment has no key {min(unknown)!r} at that place. "
            f"Choose from: {', '.join(sorted(known))}."
        )
    options = _epochs_as_setting({key: table[key] for key in table if key in OPTION_NAMES})
    for key in ("data", "copy", "backbone"):  # a path starts from the file's own folder
        name = options.get(key)
        may_be_path = isinstance(name, str) and name not in PUBLIC_SETS
        if folder and may_be_path and (folder / options[key]).exists():
            options[key] = str((folder / options[key]).resolve())
    if "like" not in table:
        return options
    setups = _read_toml(SETUPS)
    like = str(table["like"])
    require(like in setups, f"There is no setup {like!r}. Choose from: {', '.join(setups)}.")
    return _overlay(_read_options(setups[like], (), None), options)


def _epochs_as_setting(options: Keys) -> Keys:
    """Put `epochs` first in `set`, so that any other setting of the epochs overrides it."""
    keys = msgspec.convert(options, _SweepKeys)
    epochs = [] if keys.epochs is None else [f"training.epochs={keys.epochs}"]
    return options | {"set": epochs + keys.set}


def _overlay(*layers: Keys) -> Keys:
    """A later layer's options replace an earlier one's, except that their `set` lists add up."""
    options = {key: value for layer in layers for key, value in layer.items()}
    options["set"] = [pair for layer in layers for pair in layer.get("set", [])]
    return options


# Expanding it into runs


def _expand(
    table: Keys, methods: Sequence[str], overrides: Keys, source: str, folder: Path | None
) -> Experiment:
    """The experiment of a file's top table. `source` names it in errors."""
    builder = _CellBuilder(overrides)
    try:
        keys = msgspec.convert(table, FileKeys)
        for key in keys.show:
            measure_of(key)  # refuses a misspelt key
        base = _read_options(table, FileKeys.__struct_fields__, folder)
        rows = _read_rows(keys.rows, base, folder)
        columns = _read_rows(keys.columns, None, folder)
        if any(key.endswith(RATIO) for key in keys.show):
            require(
                any(row.name == keys.relative_to for row in rows),
                f"A ratio in {source} needs `relative_to`, with the name of a row.",
            )
        for row in _rows_of_methods(rows, methods, base, folder):
            for number in _columns_of_data(columns, overrides, base):
                builder.add(base, row, columns, number)
    except msgspec.ValidationError as error:
        reason = str(error).replace("`", "").replace("$.", "")
        raise SettingError(f"A value in {source} is wrong: {reason}.") from error

    # With only some methods, the file's settings may be meant for the rows that were left out.
    builder.require_settings_used(only_overrides=bool(methods))
    changes = [f"{key} {_as_text(overrides[key])}" for key in sorted(builder.changed_keys)]
    # The note of a paper's experiment is about the published figures, and goes with them.
    keeps_note = not keys.published_in or any(cell.same_data for cell in builder.cells)
    return Experiment(
        title=keys.title,
        note=keys.note if keeps_note else "",
        published_in=keys.published_in,
        show=keys.show,
        relative_to=keys.relative_to,
        cells=builder.cells,
        changes=changes if folder else [],  # without a file there is nothing to depart from
    )


def _rows_of_methods(
    rows: list[_RowOrColumn], methods: Sequence[str], base: Keys, folder: Path | None
) -> list[_RowOrColumn]:
    """The rows of these methods, with a new row for each method that has none."""
    if not methods:
        return rows
    kept = [row for row in rows if row.method in methods]
    present = {row.method for row in kept}
    added = [{"method": method} for method in methods if method not in present]
    if added:
        kept += _read_rows(added, base, folder)
    return kept


def _columns_of_data(columns: list[_RowOrColumn], overrides: Keys, base: Keys) -> list[int]:
    """The numbers of the columns for the data that the command names, or else of all."""
    matching = [
        number
        for number, column in enumerate(columns)
        if "data" in overrides and (base | column.options).get("data") == overrides["data"]
    ]
    return matching or list(range(len(columns)))


class _CellBuilder:
    """Makes an experiment's cells, and notes which options and settings had an effect."""

    def __init__(self, overrides: Keys) -> None:
        self.overrides = overrides
        self.cells: list[Cell] = []
        self.changed_keys: set[str] = set()
        self._asked_settings: set[str] = set()
        self._used_settings: set[str] = set()

    def add(self, base: Keys, row: _RowOrColumn, columns: list[_RowOrColumn], number: int) -> None:
        """Add a row's cell in one column, or a cell for each point of its sweep."""
        column = columns[number]
        file_options = _overlay(base, column.options, row.options)
        changed = self._changed(file_options)
        self.changed_keys |= changed
        same_data = not changed & DATA_KEYS
        options = _overlay(file_options, _epochs_as_setting(self.overrides))
        for point, runs in self._runs_by_point(options).items():
            comparable = same_data and not point
            cell = Cell(
                row=row.name,
                column=column.name,
                point=point,
                runs=runs,
                published=row.published_in_column(number, len(columns)) if comparable else {},
                heading=_heading(runs[0].protocol, column.name, same_data=same_data),
                same_data=same_data,
            )
            self.cells.append(cell)

    def require_settings_used(self, *, only_overrides: bool) -> None:
        """Refuse a setting that no method took, as it is probably misspelt."""
        of_setups = {pair for setup in _read_toml(SETUPS).values() for pair in setup.get("set", [])}
        unused = self._asked_settings - self._used_settings - of_setups
        if only_overrides:
            unused &= set(self.overrides.get("set", []))
        if unused:
            raise SettingError(
                f"No method here takes {min(unused)}. `everlearn methods` lists their settings."
            )

    def _changed(self, file_options: Keys) -> set[str]:
        """The keys by which the command departs from the file's setting."""
        free = INCIDENTAL if "data" in file_options else {*INCIDENTAL, "data"}
        setting = msgspec.structs.asdict(DataProtocol()) | file_options
        return {key for key, value in self.overrides.items() if value != setting.get(key)} - free

    def _runs_by_point(self, options: Keys) -> dict[SweepPoint, list[Run]]:
        """The runs at each point of the shown axes: one for each seed and each further value."""
        keys = msgspec.convert(options, _SweepKeys)
        protocol = msgspec.convert(options, DataProtocol)
        require(
            bool(protocol.data), f"Name the data: a folder, or one of {', '.join(PUBLIC_SETS)}."
        )
        require(bool(keys.seeds), "Give at least one seed.")
        method = str(options.get("method", DEFAULT_METHOD))
        axes = [_parse_axis(text) for text in keys.sweep]
        runs_by_point = {}
        for point in product(*axes[:SHOWN_AXES]):
            runs = []
            for averaged in product(*axes[SHOWN_AXES:]):
                pairs = [*keys.set, *(f"{name}={value}" for name, value in point + averaged)]
                settings, used = _apply_settings(method, pairs)
                self._asked_settings.update(pairs)
                self._used_settings.update(used)
                for seed in dict.fromkeys(keys.seeds):
                    fields = {"protocol": protocol, "seed": seed, "settings": settings}
                    runs.append(msgspec.convert(options | fields, Run))
            # Leave out an axis that the method lacks, or it would seem to make no difference.
            shown = tuple((name, value) for name, value in point if f"{name}={value}" in used)
            runs_by_point[shown] = runs
        return runs_by_point


def _apply_settings(method: str, pairs: Iterable[str]) -> tuple[dict[str, Value], set[str]]:
    """All the method's settings after these `[METHOD:]NAME=VALUE` pairs, and the pairs it took.

    A setting that the method lacks is passed over, so that one command can compare many methods.
    """
    recipe = recipe_of(method)
    values: dict[str, str] = {}
    name_in_pair: dict[str, str] = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        require(bool(equals), f"A setting is NAME=VALUE or METHOD:NAME=VALUE, not {pair!r}.")
        only_for, _, name = key.strip().rpartition(":")
        if only_for in ("", method):
            values[name] = value.strip()
            name_in_pair[pair] = name
        else:
            recipe_of(only_for)  # refuses a misspelt method
    # The kinds of part go first, since they decide which other settings there are.
    recipe = configured(recipe, {name: values[name] for name in values if name in CHOSEN})
    known = settings_of(recipe)
    recipe = configured(recipe, {name: values[name] for name in values if name in known})
    return settings_of(recipe), {pair for pair, name in name_in_pair.items() if name in known}


def _parse_axis(text: str) -> list[tuple[str, str]]:
    """`NAME=A,B` as the pairs (NAME, A) and (NAME, B)."""
    name, _, values = text.partition("=")
    require(bool(values.strip()), f"A sweep is NAME=VALUE,VALUE,..., not {text!r}.")
    return list(dict.fromkeys((name.strip(), value.strip()) for value in values.split(",")))


def _heading(protocol: DataProtocol, column: str, *, same_data: bool) -> str:
    data = describe_data(protocol)
    if not column or column in data.split(", "):
        return data
    if same_data:
        return f"{data}: {column}"
    return f"{data}, with the settings of the column “{column}”"


def _as_text(value: object) -> str:
    return " ".join(map(str, value)) if isinstance(value, list) else str(value)
