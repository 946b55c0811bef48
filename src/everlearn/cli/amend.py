"""`everlearn forget`, `rename`, `undo` and `calibrate`"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from everlearn.cli import options
from everlearn.cli.opening import open_to_change
from everlearn.cli.terminal import counted, say, say_json, show_progress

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
    with open_to_change(model, backbone) as draft:
        draft.forget(classes or (), purge=purge)
    done = [f"Forgot {', '.join(classes)}."] if classes else []
    done.append("The undo copy is gone." if purge else "`everlearn undo` takes that back.")
    _report(" ".join(done), model, draft.model, json)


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
    with open_to_change(model, backbone) as draft:
        draft.rename(old, new, merge=merge)
    _report(f"{'Joined' if merge else 'Renamed'} {old} to {new}.", model, draft.model, json)


def undo(
    model: options.Model, backbone: options.MovedBackbone = None, json: options.Json = False
) -> None:
    """Take back the last learn, forget, rename or calibrate."""
    with open_to_change(model, backbone) as draft:
        change = draft.undo()
    _report(f"Took back {change}.", model, draft.model, json)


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
    *,
    hardware: options.Hardware,
    json: options.Json = False,
) -> None:
    """Reset "unknown" and scores from field images that were not learned."""
    from everlearn.images.find import find_labelled

    images = find_labelled(data, label, encoding)
    with open_to_change(model, backbone, hardware) as draft, show_progress() as progress:
        report = draft.calibrate(images, rate=rate, region=region, strict=strict, progress=progress)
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


def _report(done: str, path: Path, model: "Model", json: bool) -> None:
    if json:
        say_json({"classes": model.card.classes, "version": model.card.version})
    else:
        say(done)
        say(f"{path} knows {counted(len(model.card.classes), 'class', 'classes')}.")
