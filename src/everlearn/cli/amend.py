"""`everlearn forget`, `rename`, `undo` and `calibrate`"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from everlearn.cli import options
from everlearn.cli.opening import Running, require_not_exported
from everlearn.cli.terminal import counted, say, say_json, show_progress
from everlearn.runtime.files import locked
from everlearn.runtime.processes import is_main

if TYPE_CHECKING:
    from everlearn.model.model import Model


def forget(
    model: options.Model,
    classes: Annotated[
        list[str] | None, Argument(help="The classes to remove.", metavar="CLASS...")
    ] = None,
    purge: Annotated[
        bool,
        Option("--purge", help="Also drop the undo copy, and forgotten names. Needs no CLASS."),
    ] = False,
    backbone: options.MovedBackbone = None,
    json: options.Json = False,
) -> None:
    """Remove classes from a model."""
    from everlearn.methods.trial import keep_classes_in_all_heads
    from everlearn.recipes.settings import recipe_in

    def change(old: "Model") -> "Model":
        if classes and not recipe_in(old.card).is_frozen:  # its parts know what is theirs to forget
            return Running(backbone).load(model, old).without(classes, purge=purge).model
        return (
            Running(backbone)
            .moved(old)
            .without(classes or (), partial(keep_classes_in_all_heads, old.arrays), purge=purge)
        )

    _, changed = _amend(model, change)
    done = [f"Forgot {', '.join(classes)}."] if classes else []
    done.append("The undo copy is gone." if purge else "`everlearn undo` takes that back.")
    _report(" ".join(done), model, changed, json)


def rename(
    model: options.Model,
    old: Annotated[str, Argument(help="A class that the model knows.", metavar="OLD")],
    new: Annotated[str, Argument(help="Its new name.", metavar="NEW")],
    merge: Annotated[
        bool, Option("--merge", help="NEW is a class too, and OLD's images join it.")
    ] = False,
    backbone: options.MovedBackbone = None,
    json: options.Json = False,
) -> None:
    """Give a class another name, or join two classes."""
    from everlearn.merging.joining import renamed

    moved = Running(backbone).moved
    _, changed = _amend(model, lambda stored: renamed(moved(stored), old, new, merge=merge))
    _report(f"{'Joined' if merge else 'Renamed'} {old} to {new}.", model, changed, json)


def undo(
    model: options.Model, backbone: options.MovedBackbone = None, json: options.Json = False
) -> None:
    """Take back the last learn, forget, rename or calibrate."""
    before, changed = _amend(model, lambda stored: Running(backbone).moved(stored).undone())
    _report(f"Took back {before.last_change}.", model, changed, json)


def calibrate(
    model: options.Model,
    data: options.Data,
    rate: Annotated[
        float,
        Option(help="The share of known classes' images to call unknown.", metavar="SHARE"),
    ] = 0.05,
    label: options.Label = None,
    encoding: options.Encoding = None,
    strict: options.Strict = False,
    backbone: options.MovedBackbone = None,
    region: options.Region = None,
    memory: options.Memory = None,
    precision: options.Precision = None,
    device: options.Device = "auto",
    json: options.Json = False,
) -> None:
    """Reset "unknown" and scores from field images that were not learned."""
    from everlearn.core import calibrate as calibrating
    from everlearn.images.find import find_labelled

    labelled = find_labelled(data, label, encoding)
    running, reports = (
        Running(
            backbone=backbone, device=device, memory=memory, precision=precision, region=region
        ),
        [],
    )

    def change(old: "Model") -> "Model":
        loaded = running.load(model, old)
        with show_progress() as bar:
            loaded, report = calibrating.calibrate(
                loaded, labelled, rate=rate, strict=strict, progress=bar
            )
        reports.append(report)
        return loaded.model

    _amend(model, change)
    [report] = reports
    if json:
        say_json(report)
        return
    say(
        f"Of {report.images} images of known classes, {report.unknown_after:.1%} are now called "
        f"unknown ({report.unknown_before:.1%} before)."
    )
    if report.taught:
        say(f"Left out {counted(report.taught, 'image', 'images')}, as taught or repeated.")
    if report.untaught_unknown is not None:
        say(f"Of the other classes' images, {report.untaught_unknown:.1%} are called unknown.")


def _amend(path: Path, change: Callable[["Model"], "Model"]) -> tuple["Model", "Model"]:
    """The model before the change, and after it."""
    from everlearn.model.file_format import ModelFiles, format_of

    require_not_exported(path)
    format_of(path)  # a wrong path must not be left with a lock file
    with locked(path):
        old = (files := ModelFiles()).read(path)
        new = change(old)
        if is_main():
            files.write(path, new)
    return old, new


def _report(done: str, path: Path, model: "Model", json: bool) -> None:
    if json:
        say_json({"classes": model.card.classes, "version": model.card.version})
    else:
        say(done)
        say(f"{path} knows {counted(len(model.card.classes), 'class', 'classes')}.")
