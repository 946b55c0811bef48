"""`everlearn info`"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from everlearn.cli import options
from everlearn.cli.opening import require_not_exported
from everlearn.cli.terminal import say, say_json, say_table
from everlearn.results import TaskRecord

if TYPE_CHECKING:
    from everlearn.model import Model

COLUMNS = ("task", "time", "version", "epochs", "seed", "seconds", "held out", "prompts", "taught")


def info(model: options.Model, json: options.Json = False) -> None:
    """Show a model's version, method, backbone, classes and history."""
    from everlearn.store.model_file import ModelFiles, format_of

    require_not_exported(model)
    stored, file_format = ModelFiles().read(model), format_of(model)
    if json:
        say_json(described(stored, file_format))
        return
    found = stored.info()
    say_table(
        [
            ("version", found.version),
            ("method", found.method),
            ("backbone", f"{found.backbone} (hash {found.backbone_sha256[:12]})"),
            ("size", str(found.size)),
            ("region", ",".join(f"{at:g}" for at in found.region or ()) or "whole"),
            ("precision", found.precision),
            ("format", str(file_format)),
            ("tasks", str(found.tasks)),
            ("classes", str(len(found.classes))),
            ("undo", f"takes back {found.undo}" if found.undo else "nothing"),
        ]
    )
    if found.range:
        say(f"In 16-bit images, {found.range[0]} is black and {found.range[1]} is white.")
    if found.settings.get("replay") == "reservoir":
        say(f"This file keeps images: up to {found.settings['replay.images']}, and more to undo.")
    say()
    say_table([(name, str(value)) for name, value in found.settings.items()])
    say()
    say_table([("class", "images"), *((name, str(count)) for name, count in found.images.items())])
    say()
    say_table([COLUMNS, *(row for at in enumerate(found.history, 1) for row in _rows(*at))])


def described(model: "Model", file_format: int) -> dict[str, object]:
    return {"format": file_format} | vars(model.info())


def _rows(number: int, task: TaskRecord) -> Iterator[tuple[str, ...]]:
    held_out = "-" if task.held_out_accuracy is None else f"{task.held_out_accuracy:.1%}"
    taught = ", ".join(
        f"{name} ({images}{', forgotten' * (name in task.forgotten)})"
        for name, images in task.classes.items()
    )
    run = (str(task.epochs), str(task.seed), f"{task.seconds:.1f}", held_out, task.prompts or "-")
    yield str(number), task.time, task.version, *run, taught
    for change in task.changes:
        yield "", change.time, change.version, *[""] * len(run), change.summary
