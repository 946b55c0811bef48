"""Experiments as data: a table of rows and columns, each cell of which is some runs."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from everlearn.bench.data.named import NAMED
from everlearn.bench.measures import RATIO, USUAL_MEASURES, measure_of
from everlearn.bench.options import Count, Protocol, Run, Seed, settings_for
from everlearn.errors import SettingError, cause_of, needing, require
from everlearn.images.text import read_text
from everlearn.methods.catalogue import DEFAULT_METHOD

EXPERIMENTS = Path(__file__).with_name("experiments")
SETUPS = Path(__file__).with_name("setups.toml")
SHOWN_AXES = 2
# These change no result.
INCIDENTAL = {"copy", "encoding", "device", "strict"}

Layer = dict[str, Any]
"""Some options. Those of a later layer replace an earlier one's, and add to its `set`."""


class _Options(Struct):
    """Those that are not a run's own."""

    seeds: list[Seed] = msgspec.field(default_factory=lambda: [0])
    epochs: Count | None = None
    set: list[str] = msgspec.field(default_factory=list)
    sweep: list[str] = msgspec.field(default_factory=list)


class _Line(Struct):
    name: str = ""
    published: dict[str, float | list[float]] = msgspec.field(default_factory=dict)


class _Page(Struct):
    title: str = ""
    note: str = ""
    published_in: str = ""
    show: list[str] = msgspec.field(default_factory=lambda: list(USUAL_MEASURES))
    relative_to: str | None = None
    rows: list[Layer] = msgspec.field(default_factory=list)
    columns: list[Layer] = msgspec.field(default_factory=list)


OPTIONS = {*_Options.__struct_fields__, *Protocol.__struct_fields__, *Run.__struct_fields__}
OPTIONS -= {"protocol", "seed", "settings"}


@dataclass(frozen=True)
class Cell:
    row: str
    column: str
    point: tuple[tuple[str, str], ...]
    """The swept settings and their values."""
    runs: list[Run]
    published: dict[str, float]

    @property
    def label(self) -> str:
        return ", ".join([self.row, *(f"{name}={value}" for name, value in self.point)])


@dataclass(frozen=True)
class Experiment:
    title: str
    note: str
    published_in: str
    show: list[str]
    relative_to: str | None
    cells: list[Cell]
    changes: list[str]
    """How these runs depart from the file's."""

    @cached_property
    def runs(self) -> dict[str, tuple[str, Run]]:
        """Each once, by its id, with a label."""
        runs: dict[str, tuple[str, Run]] = {}
        for cell in self.cells:
            for run in cell.runs:
                label = ", ".join(filter(None, [cell.label, cell.column, f"seed {run.seed}"]))
                runs.setdefault(run.id, (label, run))
        return runs


def listed() -> dict[str, str]:
    """The titles of the experiments that come with everlearn."""
    return {file.stem: _read(file)["title"] for file in sorted(EXPERIMENTS.glob("*.toml"))}


def experiment_of(name: str | None, methods: Sequence[str], given: Layer) -> Experiment:
    """One of ours, a file, or with no name a comparison of the methods. `given` overrides it."""
    if name is None:
        rows = [{"method": method} for method in dict.fromkeys(methods or [DEFAULT_METHOD])]
        title = f"Continual learning on {Path(given.get('data', '')).name}"
        return _built({"title": title, "rows": rows}, (), given, "the command", None)
    file = Path(name) if Path(name).is_file() else EXPERIMENTS / f"{name}.toml"
    require(file.is_file(), f"There is no experiment {name!r}. `everlearn bench --list` has them.")
    return _built({"title": file.stem} | _read(file), methods, given, name, file.parent)


def _read(file: Path) -> Layer:
    try:
        with needing("bench", "Before Python 3.11, an experiment"):
            return msgspec.toml.decode(read_text(file, None))
    except msgspec.DecodeError as error:
        raise SettingError(f"{file} is not TOML: {cause_of(error)}. Correct it.") from error


def _built(
    top: Layer, methods: Sequence[str], given: Layer, source: str, folder: Path | None
) -> Experiment:
    try:
        page = msgspec.convert(top, _Page)
        for key in page.show:
            measure_of(key)
        base = _layer(top, _Page, folder)
        rows, columns = _lines(page.rows, base, folder), _lines(page.columns, None, folder)
        require(
            page.relative_to in rows or not any(key.endswith(RATIO) for key in page.show),
            f"A ratio in {source} needs `relative_to`, with the name of a row.",
        )
        chosen = [row for row in rows.values() if not methods or row.method in methods]
        if absent := set(methods) - {row.method for row in chosen}:
            raise SettingError(f"{source} has no row of {min(absent)}. Choose among its methods.")
        asked, taken, cells, changed = set[str](), set[str](), [], set[str]()
        for row, (place, column) in product(chosen, enumerate(columns.values())):
            own = _merged(base, column.layer, row.layer)
            changed |= {key for key in given if given[key] != own.get(key)} - INCIDENTAL
            for point, runs in _points(_merged(own, _with_epochs_set(given)), asked, taken):
                published = {} if point else row.published(place, len(columns))
                cells.append(Cell(row.name, column.name, point, runs, published))
    except msgspec.ValidationError as error:
        reason = str(error).replace("`", "").replace("$.", "")
        raise SettingError(f"A value in {source} is wrong: {reason}.") from error
    unused = (
        asked - taken - {pair for each in _read(SETUPS).values() for pair in each.get("set", [])}
    )
    if methods:  # the rows left out may be those that the file's settings are for
        unused &= {*given.get("set", [])}
    if unused:
        raise SettingError(
            f"No method here takes {min(unused)}. `everlearn methods` lists their settings."
        )
    changes = [f"{key} {_text(given[key])}" for key in sorted(changed)] if folder else []
    about = (page.title, page.note, page.published_in, page.show, page.relative_to)
    return Experiment(*about, cells, changes)


@dataclass(frozen=True)
class _Named:
    """A row or a column."""

    name: str
    method: str
    layer: Layer
    figures: dict[str, float | list[float]]

    def published(self, column: int, columns: int) -> dict[str, float]:
        found = {}
        for key, figures in self.figures.items():
            measure_of(key)
            each = figures if isinstance(figures, list) else [figures]
            require(
                len(each) == columns,
                f"{self.name} needs {columns} published {key}, one a column. Write nan for none.",
            )
            found[key] = each[column]
        return {key: figure for key, figure in found.items() if math.isfinite(figure)}


def _lines(lines: list[Layer], base: Layer | None, folder: Path | None) -> dict[str, _Named]:
    """Rows, which are given the `base` to take their method and name from, or columns."""
    named: dict[str, _Named] = {}
    for line in lines or [{}]:
        layer, about = _layer(line, _Line, folder), msgspec.convert(line, _Line)
        method = "" if base is None else str((base | layer).get("method", DEFAULT_METHOD))
        name = about.name or method
        require(name not in named, f"Two rows or columns are named {name!r}. Give each a `name`.")
        named[name] = _Named(name, method, layer, about.published)
    return named


def _layer(table: Layer, beside: type[Struct], folder: Path | None) -> Layer:
    """Its options, on top of those of the setup that it is `like`."""
    if odd := table.keys() - OPTIONS - {"like", *beside.__struct_fields__}:
        known = ", ".join(sorted([*OPTIONS, "like", *beside.__struct_fields__]))
        raise SettingError(f"There is no key {min(odd)!r} here. Choose from: {known}.")
    layer = {key: value for key, value in table.items() if key in OPTIONS}
    layer = _with_epochs_set(layer)
    for key in ("data", "copy", "backbone"):  # paths are taken from the file's own folder
        name = layer.get(key)
        if folder and isinstance(name, str) and name not in NAMED and (folder / name).exists():
            layer[key] = str((folder / name).resolve())
    if "like" not in table:
        return layer
    setups, like = _read(SETUPS), str(table["like"])
    require(like in setups, f"There is no setup {like!r}. Choose from: {', '.join(setups)}.")
    return _merged(_layer(setups[like], Struct, None), layer)


def _with_epochs_set(layer: Layer) -> Layer:
    """First among the layer's settings, so that those and a later layer's override it."""
    options = msgspec.convert(layer, _Options)
    epochs = [] if options.epochs is None else [f"training.epochs={options.epochs}"]
    return layer | {"set": epochs + options.set}


def _merged(*layers: Layer) -> Layer:
    merged = {key: value for layer in layers for key, value in layer.items()}
    return merged | {"set": [pair for layer in layers for pair in layer.get("set", [])]}


def _points(
    layer: Layer, asked: set[str], taken: set[str]
) -> Iterator[tuple[tuple[tuple[str, str], ...], list[Run]]]:
    """A sweep's further axes are averaged over, so their runs share a point."""
    options, protocol = msgspec.convert(layer, _Options), msgspec.convert(layer, Protocol)
    require(bool(protocol.data), "Name the data: a folder, or one of " + ", ".join(NAMED) + ".")
    require(bool(options.seeds), "Give at least one seed.")
    axes = [_axis(text) for text in options.sweep]
    for point in product(*axes[:SHOWN_AXES]):
        runs = []
        for rest in product(*axes[SHOWN_AXES:]):
            pairs = [*options.set, *map("=".join, (*point, *rest))]
            settings, used = settings_for(str(layer.get("method", DEFAULT_METHOD)), pairs)
            asked.update(pairs)
            taken.update(used)
            for seed in dict.fromkeys(options.seeds):
                own = {"protocol": protocol, "seed": seed, "settings": settings}
                runs.append(msgspec.convert(layer | own, Run))
        yield point, runs


def _axis(text: str) -> list[tuple[str, str]]:
    name, _, values = text.partition("=")
    require(bool(values.strip()), f"A sweep is NAME=VALUE,VALUE,..., not {text!r}.")
    return list(dict.fromkeys((name.strip(), value.strip()) for value in values.split(",")))


def _text(value: object) -> str:
    return " ".join(map(str, value)) if isinstance(value, list) else str(value)
