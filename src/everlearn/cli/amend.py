"""The commands that mend a model: forget, rename, unlearn, relabel, restore, undo, calibrate."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from everlearn.cli import options
from everlearn.cli.opening import open_to_change
from everlearn.cli.terminal import counted, say, say_json, show_progress
from everlearn.names import listed

if TYPE_CHECKING:
    from everlearn.model.model import Model

Ids = Annotated[list[str], Argument(help="Tasks, by the ids that `info` shows.", metavar="ID...")]
OneClass = Annotated[
    str | None, Option("--label", help="Only what the task taught this class.", metavar="NAME")
]
PURGED = "That is erased, and cannot be restored."


def forget(
    model: options.Model,
    classes: Annotated[
        list[str] | None, Argument(help="The classes to remove.", metavar="CLASS...")
    ] = None,
    purge: Annotated[
        bool,
        Option("--purge", help="Erase them for good. With no CLASS, all that was taken back."),
    ] = False,
    backbone: options.MovedBackbone = None,
    json: options.Json = False,
) -> None:
    """Remove classes from a model."""
    with open_to_change(model, backbone) as draft:
        draft.forget(classes or (), purge=purge)
    done = [f"Forgot {', '.join(classes)}."] if classes else ["Purged all that was taken back."]
    done.append(PURGED if purge else "`everlearn undo` takes that back.")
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


def unlearn(
    model: options.Model,
    ids: Ids,
    label: OneClass = None,
    purge: Annotated[bool, Option("--purge", help="Erase it for good.")] = False,
    backbone: options.MovedBackbone = None,
    json: options.Json = False,
) -> None:
    """Take back past tasks, as if they had never been taught."""
    with open_to_change(model, backbone) as draft:
        before = draft.model.card.images
        draft.unlearn(ids, label, purge=purge)
    way_back = PURGED if purge else "`everlearn restore` brings that back."
    _report(f"Unlearned. {_differences(before, draft.model)} {way_back}", model, draft.model, json)


def relabel(
    model: options.Model,
    id: Annotated[str, Argument(help="A task, by the id that `info` shows.", metavar="ID")],
    new: Annotated[str, Argument(help="The right class, known or new.", metavar="NEW")],
    label: OneClass = None,
    backbone: options.MovedBackbone = None,
    json: options.Json = False,
) -> None:
    """Move what a past task taught into another class."""
    with open_to_change(model, backbone) as draft:
        before = draft.model.card.images
        draft.relabel(id, new, label)
    _report(f"Relabelled. {_differences(before, draft.model)}", model, draft.model, json)


def restore(
    model: options.Model,
    ids: Ids,
    backbone: options.MovedBackbone = None,
    json: options.Json = False,
) -> None:
    """Bring back tasks that were undone, unlearned or forgotten."""
    with open_to_change(model, backbone) as draft:
        before = draft.model.card.images
        draft.restore(ids)
    _report(f"Restored. {_differences(before, draft.model)}", model, draft.model, json)


def undo(
    model: options.Model, backbone: options.MovedBackbone = None, json: options.Json = False
) -> None:
    """Take back this device's last change. Repeat it to go further back, up to the last merge."""
    with open_to_change(model, backbone) as draft:
        before = draft.model.card.undone
        done = f"Took back {draft.undo()}."
    if ids := [task.id for task in draft.model.card.undone if task not in before]:
        done += f" `everlearn restore` with {' '.join(ids)} brings it back."
    _report(done, model, draft.model, json)


def calibrate(
    model: options.Model,
    data: Annotated[
        str | None,
        Argument(
            help="Class folders or a list, as for learn. A rate of 0 needs none.", metavar="DATA"
        ),
    ] = None,
    rate: Annotated[
        float,
        Option(
            help="The share of known classes' images to call unknown. With 0, nothing ever is.",
            metavar="SHARE",
        ),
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

    images = None if data is None else find_labelled(data, label, encoding)
    with open_to_change(model, backbone, hardware) as draft, show_progress() as progress:
        report = draft.calibrate(images, rate=rate, region=region, strict=strict, progress=progress)
    if json:
        say_json(report)
        return
    if not report.images:
        say("Nothing is called unknown any more. `everlearn undo` takes that back.")
        return
    say(
        f"Of {report.images} images of known classes, {report.unknown_after:.1%} are now called "
        f"unknown ({report.unknown_before:.1%} before)."
    )
    if report.taught:
        say(f"Left out {counted(report.taught, 'image', 'images')}, as taught or repeated.")
    if report.untaught_unknown is not None:
        say(f"Of the other classes' images, {report.untaught_unknown:.1%} are called unknown.")


def _differences(before: dict[str, int], model: "Model") -> str:
    after = model.card.images
    changed = [
        f"{name} from {before.get(name, 0)} to {after.get(name, 0)}"
        for name in before | after
        if before.get(name) != after.get(name)
    ]
    if not changed:
        return "Every class has as many images as before."
    return f"The images went: {listed(changed, quoted=False)}."


def _report(done: str, path: Path, model: "Model", json: bool) -> None:
    if json:
        say_json({"classes": model.card.classes, "version": model.card.version})
    else:
        say(done)
        say(f"{path} knows {counted(len(model.card.classes), 'class', 'classes')}.")
