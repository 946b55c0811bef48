"""Experiments: from a TOML file and the command's options to a table of runs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from everlearn.bench.datasets import PUBLIC_SETS
from everlearn.bench.metrics import RATIO, USUAL_MEASURES, measure_of
from everlearn.bench.records import Count, DataProtocol, Run, Seed, settings_for
from everlearn.bench.tasks import describe_data
from everlearn.errors import SettingError, cause_of, needing, require
from everlearn.recipes.catalogue import DEFAULT_METHOD, all_methods


@dataclass(frozen=True)
class Cell:
    row: str
    column: str
    point: tuple[tuple[str, str], ...]
    """The swept settings and their values."""
    runs: list[Run]
    published: dict[str, float]
    heading: str
    """Of its table: the data that it runs on, and its column."""
    same_data: bool
    """Whether that is the experiment's own data, which the column may be named after."""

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
            column = cell.column if cell.same_data else cell.column and f"column “{cell.column}”"
            for run in cell.runs:
                label = ", ".join(filter(None, [cell.label, column, f"seed {run.seed}"]))
                runs.setdefault(run.id, (label, run))
        return runs


EXPERIMENTS = Path(__file__).with_name("experiments")
SETUPS = Path(__file__).with_name("setups.toml")

Layer = dict[str, Any]
"""Some options. Those of a later layer replace an earlier one's, and add to its `set`."""


class SweepKeys(Struct):
    """Those that are not a run's own."""

    seeds: list[Seed] = msgspec.field(default_factory=lambda: [0])
    epochs: Count | None = None
    set: list[str] = msgspec.field(default_factory=list)
    sweep: list[str] = msgspec.field(default_factory=list)


class _LineKeys(Struct):
    name: str = ""
    published: dict[str, float | list[float]] = msgspec.field(default_factory=dict)


class FileKeys(Struct):
    title: str = ""
    note: str = ""
    published_in: str = ""
    show: list[str] = msgspec.field(default_factory=lambda: list(USUAL_MEASURES))
    relative_to: str | None = None
    rows: list[Layer] = msgspec.field(default_factory=list)
    columns: list[Layer] = msgspec.field(default_factory=list)


OPTION_NAMES = {
    *SweepKeys.__struct_fields__,
    *DataProtocol.__struct_fields__,
    *Run.__struct_fields__,
}
OPTION_NAMES -= {"protocol", "seed", "settings"}


def built_in_experiments() -> dict[str, str]:
    """The titles of the experiments that come with everlearn."""
    return {file.stem: read_file(file)["title"] for file in sorted(EXPERIMENTS.glob("*.toml"))}


def read_file(file: Path) -> Layer:
    try:
        with needing("bench", "Before Python 3.11, an experiment"):
            return msgspec.toml.decode(file.read_text("utf-8-sig"))
    except UnicodeError as error:
        raise SettingError(f"{file} is not UTF-8, as TOML must be. Save it as UTF-8.") from error
    except msgspec.DecodeError as error:
        raise SettingError(f"{file} is not TOML: {cause_of(error)}. Correct it.") from error


def setups() -> dict[str, Layer]:
    return read_file(SETUPS)


@dataclass(frozen=True)
class Line:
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


def lines_of(lines: list[Layer], base: Layer | None, folder: Path | None) -> dict[str, Line]:
    """Rows, which are given the `base` to take their method and name from, or columns."""
    named: dict[str, Line] = {}
    for line in lines or [{}]:
        layer, about = layer_of(line, _LineKeys, folder), msgspec.convert(line, _LineKeys)
        method = "" if base is None else str((base | layer).get("method", DEFAULT_METHOD))
        name = about.name or method
        require(name not in named, f"Two rows or columns are named {name!r}. Give each a `name`.")
        named[name] = Line(name, method, layer, about.published)
    return named


def layer_of(table: Layer, beside: type[Struct], folder: Path | None) -> Layer:
    """Its options, on top of those of the setup that it is `like`."""
    if odd := table.keys() - OPTION_NAMES - {"like", *beside.__struct_fields__}:
        known = ", ".join(sorted([*OPTION_NAMES, "like", *beside.__struct_fields__]))
        raise SettingError(
            f"The experiment has no key {min(odd)!r} at that place. Choose from: {known}."
        )
    layer = {key: value for key, value in table.items() if key in OPTION_NAMES}
    layer = with_epochs_set(layer)
    for key in ("data", "copy", "backbone"):  # paths are taken from the file's own folder
        name = layer.get(key)
        if (
            folder
            and isinstance(name, str)
            and name not in PUBLIC_SETS
            and (folder / name).exists()
        ):
            layer[key] = str((folder / name).resolve())
    if "like" not in table:
        return layer
    usual, like = setups(), str(table["like"])
    require(like in usual, f"There is no setup {like!r}. Choose from: {', '.join(usual)}.")
    return merged(layer_of(usual[like], Struct, None), layer)


def with_epochs_set(layer: Layer) -> Layer:
    """First among the layer's settings, so that those and a later layer's override it."""
    options = msgspec.convert(layer, SweepKeys)
    epochs = [] if options.epochs is None else [f"training.epochs={options.epochs}"]
    return layer | {"set": epochs + options.set}


def merged(*layers: Layer) -> Layer:
    last = {key: value for layer in layers for key, value in layer.items()}
    return last | {"set": [pair for layer in layers for pair in layer.get("set", [])]}


SHOWN_AXES = 2
# These change how a run is computed, and not what it is asked to compute.
INCIDENTAL = {"copy", "encoding", "device", "precision", "memory", "strict", "final_only"}
# With any of these changed, a published figure would stand beside data that is not its own.
CUTS = {"data", "by", "tasks", "classes", "images", "test_images", "validation", "stop_after"}


def experiment_of(name: str | None, methods: Sequence[str], given: Layer) -> Experiment:
    """One of ours, a file, or with no name a comparison of the methods. `given` overrides it."""
    methods = list(all_methods() if list(methods) == ["all"] else dict.fromkeys(methods))
    if name is None:
        rows = [{"method": method} for method in methods or [DEFAULT_METHOD]]
        title = f"Continual learning on {Path(given.get('data', '')).name}"
        return _built({"title": title, "rows": rows}, (), given, "the command", None)
    file = Path(name) if Path(name).is_file() else EXPERIMENTS / f"{name}.toml"
    require(file.is_file(), f"There is no experiment {name!r}. `everlearn bench --list` has them.")
    return _built({"title": file.stem} | read_file(file), methods, given, name, file.parent)


def _built(
    top: Layer, methods: Sequence[str], given: Layer, source: str, folder: Path | None
) -> Experiment:
    try:
        page = msgspec.convert(top, FileKeys)
        for key in page.show:
            measure_of(key)
        base = layer_of(top, FileKeys, folder)
        rows, columns = lines_of(page.rows, base, folder), lines_of(page.columns, None, folder)
        require(
            page.relative_to in rows or not any(key.endswith(RATIO) for key in page.show),
            f"A ratio in {source} needs `relative_to`, with the name of a row.",
        )
        chosen = [row for row in rows.values() if not methods or row.method in methods]
        if absent := [at for at in methods if at not in {row.method for row in chosen}]:
            chosen += lines_of([{"method": method} for method in absent], base, folder).values()
        asked, taken, cells, changed = set[str](), set[str](), [], set[str]()
        for row, (place, column) in product(chosen, _columns_for(given, base, columns)):
            own = merged(base, column.layer, row.layer)
            open_choices = INCIDENTAL if "data" in own else {*INCIDENTAL, "data"}
            usual = msgspec.structs.asdict(DataProtocol()) | own
            departures = {key for key in given if given[key] != usual.get(key)} - open_choices
            changed |= departures
            same_data = not departures & CUTS
            for point, runs in _points(merged(own, with_epochs_set(given)), asked, taken).items():
                published = row.published(place, len(columns)) if same_data and not point else {}
                heading = _heading(runs[0].protocol, column.name, same_data=same_data)
                cells.append(
                    Cell(row.name, column.name, point, runs, published, heading, same_data)
                )
    except msgspec.ValidationError as error:
        reason = str(error).replace("`", "").replace("$.", "")
        raise SettingError(f"A value in {source} is wrong: {reason}.") from error
    unused = asked - taken - {pair for each in setups().values() for pair in each.get("set", [])}
    if methods:  # the rows left out may be those that the file's settings are for
        unused &= {*given.get("set", [])}
    if unused:
        raise SettingError(
            f"No method here takes {min(unused)}. `everlearn methods` lists their settings."
        )
    changes = [f"{key} {_text(given[key])}" for key in sorted(changed)] if folder else []
    # The note of a paper's experiment is about the published figures, and goes with them.
    note = page.note if any(cell.same_data for cell in cells) or not page.published_in else ""
    about = (page.title, note, page.published_in, page.show, page.relative_to)
    return Experiment(*about, cells, changes)


def _columns_for(given: Layer, base: Layer, columns: dict[str, Line]) -> list[tuple[int, Line]]:
    """With their places. If some are for the data that was given, the others are left out."""
    every = list(enumerate(columns.values()))
    own = [at for at in every if merged(base, at[1].layer).get("data") == given.get("data")]
    return own if own and "data" in given else every


def _heading(protocol: DataProtocol, column: str, *, same_data: bool) -> str:
    data = describe_data(protocol)
    if not column or column in data.split(", "):
        return data
    return (
        f"{data}: {column}" if same_data else f"{data}, with the settings of the column “{column}”"
    )


def _points(
    layer: Layer, asked: set[str], taken: set[str]
) -> dict[tuple[tuple[str, str], ...], list[Run]]:
    """A sweep's further axes are averaged over, so their runs share a point.

    An axis that the method lacks is left out, or it would seem to have made no difference.
    """
    options, protocol = msgspec.convert(layer, SweepKeys), msgspec.convert(layer, DataProtocol)
    require(
        bool(protocol.data), "Name the data: a folder, or one of " + ", ".join(PUBLIC_SETS) + "."
    )
    require(bool(options.seeds), "Give at least one seed.")
    axes, points = [_axis(text) for text in options.sweep], {}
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
        points[tuple(pair for pair in point if "=".join(pair) in used)] = runs
    return points


def _axis(text: str) -> list[tuple[str, str]]:
    name, _, values = text.partition("=")
    require(bool(values.strip()), f"A sweep is NAME=VALUE,VALUE,..., not {text!r}.")
    return list(dict.fromkeys((name.strip(), value.strip()) for value in values.split(",")))


def _text(value: object) -> str:
    return " ".join(map(str, value)) if isinstance(value, list) else str(value)
