"""`everlearn info`"""

import shlex
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from everlearn.cli import options
from everlearn.cli.opening import is_export
from everlearn.cli.terminal import say, say_json, say_table
from everlearn.results import ModelInfo, TaskRecord

if TYPE_CHECKING:
    from everlearn.model.model import Model

COLUMNS = (
    "task",
    "id",
    "time",
    "device",
    "epochs",
    "seed",
    "seconds",
    "held out",
    "prompts",
    "taught",
)
MOST_SUSPECTS = 10


def info(
    model: Annotated[Path, Argument(help="The model file, or an export.", metavar="MODEL")],
    json: options.Json = False,
) -> None:
    """Show a model's classes and their estimated accuracy, its settings and its history.

    For an export, show its version, classes and preprocessing.
    """
    if is_export(model):
        _say_export(model, json)
    else:
        _say_model(model, json)


def _say_export(path: Path, json: bool) -> None:
    from everlearn.export.onnx_file import read_metadata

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
    found = _info_of(stored)
    _say_classes(found)
    say()
    say_table(
        [
            ("version", found.version),
            ("method", found.method),
            ("backbone", f"{found.backbone} (hash {found.backbone_sha256[:12]})"),
            ("size", str(found.size)),
            ("region", _listed(found.region or ()) or "whole"),
            ("precision", found.precision),
            (
                "calibrated",
                "no" if found.calibrated is None else f"to a rate of {found.calibrated:g}",
            ),
            ("format", str(file_format)),
            ("tasks", str(found.tasks)),
            ("classes", str(len(found.classes))),
            ("undo", f"takes back {found.undo}" if found.undo else "nothing"),
            *((name, str(value)) for name, value in _settings_that_apply(found.settings).items()),
        ]
    )
    _say_range(found.range)
    if found.settings.get("replay") == "reservoir":
        say(f"This file keeps images: up to {found.settings['replay.images']}, and more to undo.")
    say()
    _say_history(found)


def info_json(model: "Model", file_format: int) -> dict[str, object]:
    return {"format": file_format} | vars(_info_of(model))


def _info_of(model: "Model") -> ModelInfo:
    from everlearn.core.info import info_of

    return info_of(model)


def _say_classes(found: ModelInfo) -> None:
    """Worst first, and then those that have no estimate."""
    accuracy = found.class_accuracy
    taken_for = {each.label: each.taken_for for each in found.lookalikes}
    rows = [
        (
            name,
            str(found.images[name]),
            "-" if accuracy[name] is None else f"{accuracy[name]:.0%}",
            taken_for.get(name, ""),
        )
        for name in sorted(found.classes, key=lambda name: (accuracy[name] is None, accuracy[name]))
    ]
    say_table([("class", "images", "estimated accuracy", "often taken for"), *rows])
    if None in accuracy.values() and found.settings.get("head") == "statistics":
        say("An estimate takes two classes, and two photos that this version of everlearn learned.")
    if found.suspects:
        say()
    for each in found.suspects[:MOST_SUSPECTS]:
        looks = f"like {each.like}" if each.like else "unlike the rest of that class"
        words = (
            ["relabel", "MODEL", each.id, each.like] if each.like else ["unlearn", "MODEL", each.id]
        )
        mend = shlex.join(["everlearn", *words, "--label", each.label])
        say(f"What task {each.id} taught as {each.label} looks {looks}. If that was a slip: {mend}")
    if len(found.suspects) > MOST_SUSPECTS:
        say(f"--json lists {len(found.suspects) - MOST_SUSPECTS} more.")


def _settings_that_apply(settings: Mapping[str, object]) -> dict[str, object]:
    """A model that trains nothing still stores the settings of training."""
    if settings.get("prompts") != "none" or settings.get("head") not in (
        "statistics",
        "projection",
    ):
        return dict(settings)
    slots = (
        ("head", "images", "tokens") if settings.get("tokens") == "merged" else ("head", "images")
    )
    return {name: value for name, value in settings.items() if name.split(".")[0] in slots}


def _say_history(found: ModelInfo) -> None:
    rows: list[tuple[str, ...]] = [COLUMNS]
    for number, task in enumerate(found.history, 1):
        rows += _rows(str(number), task)
    for task in found.undone:
        rows += _rows("undone", task)
    # A column that no task has anything in is left out.
    columns = [each for each in zip(*rows, strict=True) if set(each[1:]) - {"", "-"}]
    say_table(list(zip(*columns, strict=True)))


def _listed(numbers: Iterable[float]) -> str:
    return ",".join(f"{number:g}" for number in numbers)


def _say_range(levels: tuple[int, int] | None) -> None:
    if levels:
        say(f"In 16-bit images, {levels[0]} is black and {levels[1]} is white.")


def _rows(number: str, task: TaskRecord) -> Iterator[tuple[str, ...]]:
    held_out = "-" if task.held_out_accuracy is None else f"{task.held_out_accuracy:.1%}"
    taught = ", ".join(
        f"{name} ({images}, taken back)" if name in task.forgotten else f"{name} ({images})"
        for name, images in task.classes.items()
    )
    training = (str(task.epochs), str(task.seed)) if task.epochs else ("-", "-")
    run = (*training, f"{task.seconds:.1f}", held_out, task.prompts or "-")
    yield number, task.id, task.time, task.device or "-", *run, taught or "(purged)"
    for change in task.changes:
        yield "", "", change.time, "", *[""] * len(run), change.summary
