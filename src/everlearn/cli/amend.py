"""`everlearn forget`, `rename`, `undo` and `calibrate`"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from everlearn.cli import options
from everlearn.cli.opening import require_not_exported
from everlearn.cli.terminal import counted, say, say_json, show_progress
from everlearn.store.atomic import locked

if TYPE_CHECKING:
    from everlearn.learner import Learner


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
    with _amending(model, backbone) as learner:
        learner.forget(classes or (), purge=purge)
    done = [f"Forgot {', '.join(classes)}."] if classes else []
    done.append("The undo copy is gone." if purge else "`everlearn undo` takes that back.")
    _report(" ".join(done), model, learner, json)


def rename(
    model: options.Model,
    old: Annotated[str, Argument(help="A class that the model knows.", metavar="OLD")],
    new: Annotated[str, Argument(help="Its new name.", metavar="NEW")],
    backbone: options.MovedBackbone = None,
    json: options.Json = False,
) -> None:
    """Give a class another name."""
    with _amending(model, backbone) as learner:
        learner.rename(old, new)
    _report(f"Renamed {old} to {new}.", model, learner, json)


def undo(
    model: options.Model, backbone: options.MovedBackbone = None, json: options.Json = False
) -> None:
    """Take back the last learn, forget, rename or calibrate."""
    with _amending(model, backbone) as learner:
        change = learner.undo()
    _report(f"Took back {change}.", model, learner, json)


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
    memory: options.Memory = None,
    precision: options.Precision = "float32",
    device: options.Device = "auto",
    json: options.Json = False,
) -> None:
    """Reset "unknown" and scores from field images that were not learned."""
    from everlearn.images.find import find_labelled

    labelled = find_labelled(data, label, encoding)
    with _amending(model, backbone, device, memory, precision) as learner, show_progress() as bar:
        report = learner.calibrate(labelled, rate=rate, strict=strict, progress=bar)
    if json:
        say_json(report)
        return
    say(
        f"Of {report.images} images of known classes, {report.unknown_after:.1%} are now called "
        f"unknown ({report.unknown_before:.1%} before)."
    )
    if report.untaught_unknown is not None:
        say(f"Of the other classes' images, {report.untaught_unknown:.1%} are.")


@contextmanager
def _amending(
    model: Path,
    backbone: str | None,
    device: str = "cpu",
    memory: str | None = None,
    precision: str = "float32",
) -> Iterator["Learner"]:
    from everlearn.store.model_file import format_of

    require_not_exported(model)
    format_of(model)  # a wrong path must not be left with a lock file

    from everlearn.learner import Learner

    with locked(model):
        learner = Learner.load(
            model, backbone=backbone, device=device, memory=memory, precision=precision
        )
        yield learner
        learner.save(model)


def _report(done: str, model: Path, learner: "Learner", json: bool) -> None:
    if json:
        say_json({"classes": learner.classes})
    else:
        say(done)
        say(f"{model} knows {counted(len(learner.classes), 'class', 'classes')}.")
