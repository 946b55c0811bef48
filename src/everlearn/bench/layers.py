"""Reading experiment files, as layers of options that override one another."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from everlearn.bench.data.named import NAMED
from everlearn.bench.measures import USUAL_MEASURES, measure_of
from everlearn.bench.options import Count, Protocol, Run, Seed
from everlearn.errors import SettingError, cause_of, needing, require
from everlearn.recipes.catalogue import DEFAULT_METHOD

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


OPTIONS = {*SweepKeys.__struct_fields__, *Protocol.__struct_fields__, *Run.__struct_fields__}
OPTIONS -= {"protocol", "seed", "settings"}


def listed() -> dict[str, str]:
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
    if odd := table.keys() - OPTIONS - {"like", *beside.__struct_fields__}:
        known = ", ".join(sorted([*OPTIONS, "like", *beside.__struct_fields__]))
        raise SettingError(
            f"The experiment has no key {min(odd)!r} at that place. Choose from: {known}."
        )
    layer = {key: value for key, value in table.items() if key in OPTIONS}
    layer = with_epochs_set(layer)
    for key in ("data", "copy", "backbone"):  # paths are taken from the file's own folder
        name = layer.get(key)
        if folder and isinstance(name, str) and name not in NAMED and (folder / name).exists():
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
