"""`everlearn info`"""

from collections.abc import Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from everlearn.cli import options
from everlearn.cli.opening import is_export
from everlearn.cli.terminal import say, say_json, say_table
from everlearn.results import TaskRecord

if TYPE_CHECKING:
    from everlearn.model.model import Model

COLUMNS = ("task", "time", "version", "epochs", "seed", "seconds", "held out", "prompts", "taught")


def info(
    model: Annotated[Path, Argument(help="The model file, or an export.", metavar="MODEL")],
    json: options.Json = False,
) -> None:
    """Show a model's version, method, backbone, classes and history.

    For an export, show its version, classes and preprocessing.
    """
    if is_export(model):
        _say_export(model, json)
    else:
        _say_model(model, json)


def _say_export(path: Path, json: bool) -> None:
    from everlearn.export.reading import read_metadata

    found = read_metadata(path)
    images = found.preprocessing
    if json:
        # Flat, so that `size`, `range` and `region` are where a model's are.
        facts = asdict(found)
        facts.update(facts.pop("preprocessing"))
        say_json(facts)
        return
    say_table(
        [
            ("version", found.version or "not recorded"),
            ("method", found.method),
            ("backbone", f"hash {found.backbone_sha256[:12]}"),
            ("size", str(images.size)),
            ("region", _listed(images.region or ()) or "whole"),
            ("view", images.view),
            ("filter", images.filter),
            ("mean", f"{_listed(images.mean)} (the graph applies it)"),
            ("std", f"{_listed(images.std)} (the graph applies it)"),
            ("threshold", "none" if found.threshold is None else f"{found.threshold:g}"),
            ("precision", found.precision),
            ("format", str(found.format)),
            ("classes", str(len(found.classes))),
        ]
    )
    _say_range(images.range)
    say()
    say_table([("label", "class"), *((str(at), name) for at, name in enumerate(found.classes))])


def _say_model(path: Path, json: bool) -> None:
    from everlearn.model.file_format import format_of, read_model

    stored = read_model(path)
    file_format = format_of(path)
    if json:
        say_json(info_json(stored, file_format))
        return
    found = stored.info()
    say_table(
        [
            ("version", found.version),
            ("method", found.method),
            ("backbone", f"{found.backbone} (hash {found.backbone_sha256[:12]})"),
            ("size", str(found.size)),
            ("region", _listed(found.region or ()) or "whole"),
            ("precision", found.precision),
            ("format", str(file_format)),
            ("tasks", str(found.tasks)),
            ("classes", str(len(found.classes))),
            ("undo", f"takes back {found.undo}" if found.undo else "nothing"),
        ]
    )
    _say_range(found.range)
    if found.settings.get("replay") == "reservoir":
        say(f"This file keeps images: up to {found.settings['replay.images']}, and more to undo.")
    say()
    say_table([(name, str(value)) for name, value in found.settings.items()])
    say()
    say_table([("class", "images"), *((name, str(count)) for name, count in found.images.items())])
    say()
    rows: list[tuple[str, ...]] = [COLUMNS]
    for number, task in enumerate(found.history, 1):
        rows += _rows(number, task)
    say_table(rows)


def info_json(model: "Model", file_format: int) -> dict[str, object]:
    return {"format": file_format} | vars(model.info())


def _listed(numbers: Iterable[float]) -> str:
    return ",".join(f"{number:g}" for number in numbers)


def _say_range(levels: tuple[int, int] | None) -> None:
    if levels:
        say(f"In 16-bit images, {levels[0]} is black and {levels[1]} is white.")


def _rows(number: int, task: TaskRecord) -> Iterator[tuple[str, ...]]:
    held_out = "-" if task.held_out_accuracy is None else f"{task.held_out_accuracy:.1%}"
    taught = ", ".join(
        f"{name} ({images}, forgotten)" if name in task.forgotten else f"{name} ({images})"
        for name, images in task.classes.items()
    )
    run = (str(task.epochs), str(task.seed), f"{task.seconds:.1f}", held_out, task.prompts or "-")
    yield str(number), task.time, task.version, *run, taught
    for change in task.changes:
        yield "", change.time, change.version, *[""] * len(run), change.summary
