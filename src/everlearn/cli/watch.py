"""`everlearn watch`"""

import threading
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context

from everlearn.cli import options, sensors
from everlearn.cli.opening import open_to_answer
from everlearn.cli.terminal import say, say_json
from everlearn.errors import EverlearnError, require
from everlearn.names import any_spelling, known_name, without_secrets
from everlearn.results import Event
from everlearn.runtime.files import stamp_of

if TYPE_CHECKING:
    from everlearn.box.box import Box
    from everlearn.core.load_options import LoadOptions
    from everlearn.core.model_file import FollowedFile
    from everlearn.core.predict import PredictingModel
    from everlearn.video.watching import Sight

_printing = threading.Lock()


def watch(
    context: Context,
    model: sensors.Model = None,
    source: Annotated[
        str | None,
        Argument(
            help="A clip, a stream's address, a camera such as 0, or - for standard input.",
            metavar="SOURCE",
            envvar="EVERLEARN_SOURCE",
        ),
    ] = None,
    config: sensors.Config = None,
    mqtt: sensors.Mqtt = None,
    backbone: options.MovedBackbone = None,
    *,
    one: sensors.OneSensor,
    hardware: options.Hardware,
    json: options.Json = False,
) -> None:
    """Watch cameras or clips, and print a line whenever an answer changes."""
    from everlearn.box.box import Box

    require(
        not context.args, "Give one SOURCE, in quotes if it has spaces. A broker goes after --mqtt."
    )
    if config:
        settings = sensors.configured_box(config, model, one, mqtt)
    else:
        model = sensors.require_model(model)
        require(source is not None, "Give the SOURCE to watch, after the model.")
        settings = one.box(model, str(source), mqtt)
    box = Box(settings, partial(_followed, options=hardware.load_options(backbone)))
    _require_classes(box)
    for sensor in box.sensors:
        name = sensor.name if config else None
        sensor.observers.append(partial(_say_event, sensor=name, json=json))
    # Ctrl-C is how a watch ends.
    with suppress(KeyboardInterrupt), box.watching() as until_ended:
        until_ended()


def _followed(path: Path, options: "LoadOptions") -> "FollowedFile[PredictingModel]":
    from everlearn.core.model_file import FollowedFile
    from everlearn.core.watched_model import KEEPING_OLD

    if not path.exists():  # it may be a mistyped address, which no later message must quote
        raise EverlearnError(
            f"There is no model file at {without_secrets(path.as_posix())}. Name the model first, "
            "then the camera."
        )
    stamp = stamp_of(path)
    model = open_to_answer(path, options)
    return FollowedFile(
        path, model, stamp, reopen=lambda last: last.reopened(path), warning=KEEPING_OLD
    )


def _require_classes(box: "Box") -> None:
    """Nothing is taught here, so a model that lacks a class would be watched in vain."""
    from everlearn.core.predict import predict

    for sensor in box.sensors:
        settings = sensor.settings
        with box.settings.blaming(settings, "among" if settings.among is not None else "model"):
            predict(sensor.model, [], among=settings.among)
        if settings.on and not any_spelling(settings.on, sensor.model.classes):
            with box.settings.blaming(settings, "on"):
                known_name(settings.on, sensor.model.classes)


def _say_event(sight: "Sight", sensor: str | None, json: bool) -> None:
    if (event := sight.event) is None:
        return
    with _printing:
        if json:
            say_json(asdict(event) | ({"sensor": sensor} if sensor else {}))
        else:
            say(f"{event.time:9.1f} s  {f'{sensor}: ' if sensor else ''}{_describe_event(event)}")


def _describe_event(event: Event) -> str:
    if event.error:
        return f"no answer: {event.error}"
    return (
        f"unknown (nearest: {event.label})"
        if event.unknown
        else f"{event.label}  {event.score:.3f}"
    )
