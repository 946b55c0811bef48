"""`everlearn watch`"""

from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from everlearn.cli import options
from everlearn.cli.opening import open_to_predict
from everlearn.cli.terminal import say, say_json
from everlearn.errors import EverlearnError, require
from everlearn.names import without_secrets
from everlearn.results import Event


def _allow_extra_args(context: Context, source: str) -> str:
    """The parser's own complaint about a further argument would quote it with its password."""
    context.allow_extra_args = True
    return source


def watch(
    context: Context,
    model: options.Model,
    source: Annotated[
        str,
        Argument(
            help="A clip, a stream's address, a camera such as 0, or - for standard input.",
            metavar="SOURCE",
            envvar="EVERLEARN_SOURCE",
            callback=_allow_extra_args,
        ),
    ],
    region: options.Region = None,
    among: options.Among = None,
    save_unsure: Annotated[
        Path | None, Option(help="Keep unknown and unsure frames here.", metavar="FOLDER")
    ] = None,
    keep: Annotated[int, Option(help="How many of those to keep.", metavar="COUNT")] = 200,
    mqtt: Annotated[
        str | None,
        Option(
            help="Publish to this broker, as mqtt://USER:PASSWORD@HOST:PORT.",
            metavar="URL",
            envvar="EVERLEARN_MQTT",
        ),
    ] = None,
    name: Annotated[
        str | None,
        Option(
            help="The sensor's name in MQTT. Default: one for this model on this device.",
            metavar="TEXT",
        ),
    ] = None,
    trust: Annotated[
        Path | None, Option(help="The camera's own certificate, as a PEM file.", metavar="FILE")
    ] = None,
    backbone: options.MovedBackbone = None,
    *,
    hardware: options.Hardware,
    json: options.Json = False,
) -> None:
    """Watch a camera or a clip, and print a line whenever the answer changes."""
    from everlearn.video.mqtt import Sensor, default_name

    require(
        not context.args, "Give one SOURCE, in quotes if it has spaces. A broker goes after --mqtt."
    )
    if not model.exists():  # it may be the camera's address, which no later message must quote
        raise EverlearnError(
            f"There is no model file at {without_secrets(model.as_posix())}. Name the model first, "
            "then the camera."
        )
    predictor = open_to_predict(model, backbone, hardware)
    events = predictor.watch(
        source, region=region, among=among, save_unsure=save_unsure, keep=keep, trust=trust
    )
    # Ctrl-C is how a watch ends.
    with suppress(KeyboardInterrupt), closing(events), ExitStack() as stack:
        sensor = None
        if mqtt:
            sensor = stack.enter_context(closing(Sensor(mqtt, name or default_name(model))))
        for event in events:
            if json:
                say_json(event)
            else:
                say(f"{event.time:9.1f} s  {_describe_event(event)}")
            if sensor:
                sensor.publish(event)


def _describe_event(event: Event) -> str:
    if event.error:
        return f"no answer: {event.error}"
    return (
        f"unknown (nearest: {event.label})"
        if event.unknown
        else f"{event.label}  {event.score:.3f}"
    )
