"""From an experiment's file and the command's options to its runs."""

from collections.abc import Sequence
from itertools import product
from pathlib import Path

import msgspec

from everlearn.bench.data.named import NAMED
from everlearn.bench.data.tasks import described
from everlearn.bench.experiment import Cell, Experiment
from everlearn.bench.layers import (
    EXPERIMENTS,
    FileKeys,
    Layer,
    Line,
    SweepKeys,
    layer_of,
    lines_of,
    merged,
    read_file,
    setups,
    with_epochs_set,
)
from everlearn.bench.measures import RATIO, measure_of
from everlearn.bench.options import Protocol, Run, settings_for
from everlearn.errors import SettingError, require
from everlearn.recipes.catalogue import DEFAULT_METHOD, all_methods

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
            usual = msgspec.structs.asdict(Protocol()) | own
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


def _heading(protocol: Protocol, column: str, *, same_data: bool) -> str:
    data = described(protocol)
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
    options, protocol = msgspec.convert(layer, SweepKeys), msgspec.convert(layer, Protocol)
    require(bool(protocol.data), "Name the data: a folder, or one of " + ", ".join(NAMED) + ".")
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
