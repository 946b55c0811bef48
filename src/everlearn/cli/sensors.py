"""The options with which `watch` and `serve` describe a box, in a config or for one sensor."""

from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Option

from everlearn.cli import options
from everlearn.errors import require
from everlearn.names import ADDRESS, class_name

if TYPE_CHECKING:
    from everlearn.box.config import BoxSettings


def _allow_extra_args(context: Context, model: Path | None) -> Path | None:
    """The parser's own complaint about a further argument would quote it with its password."""
    context.allow_extra_args = True
    return model


Model = Annotated[
    Path | None,
    Argument(
        help="The model file, unless there is --config.",
        metavar="MODEL",
        callback=_allow_extra_args,
    ),
]
Config = Annotated[
    Path | None,
    Option(help="A TOML file of several sensors, each with a model and a camera.", metavar="FILE"),
]
Mqtt = Annotated[
    str | None,
    Option(
        help="Publish to this broker, as mqtt://USER:PASSWORD@HOST:PORT.",
        metavar="URL",
        envvar="EVERLEARN_MQTT",
    ),
]


@dataclass(frozen=True)
class OneSensor:
    """What a config says in each sensor's table."""

    region: options.Region = None
    among: options.Among = None
    hold: Annotated[
        float | None, Option(help="How long a new answer must last.", metavar="SECONDS")
    ] = None
    save_unsure: Annotated[
        Path | None, Option(help="Keep unknown and unsure frames here.", metavar="FOLDER")
    ] = None
    keep: Annotated[
        int | None, Option(help="How many of those to keep. Default: 200.", metavar="COUNT")
    ] = None
    name: Annotated[
        str | None,
        Option(
            help="The sensor's name in MQTT. Default: one for this model on this device.",
            metavar="TEXT",
        ),
    ] = None
    on: Annotated[
        str | None,
        Option(help="Publish a binary sensor, which is on for this class.", metavar="NAME"),
    ] = None
    trust: Annotated[
        Path | None, Option(help="The camera's own certificate, as a PEM file.", metavar="FILE")
    ] = None

    def given(self) -> list[str]:
        """The flags that the user gave."""
        names = (field.name for field in fields(self) if getattr(self, field.name) is not None)
        return [f"--{name.replace('_', '-')}" for name in names]

    def box(self, model: Path, source: str, mqtt: str | None) -> "BoxSettings":
        from everlearn.box.config import BoxSettings, SensorSettings
        from everlearn.images.views import parse_region
        from everlearn.video.saving import MOST_KEPT

        sensor = SensorSettings(
            name=class_name(model.stem.strip() or "sensor"),
            model=model,
            source=source,
            region=parse_region(self.region),
            on=None if self.on is None else class_name(self.on),
            hold=self.hold or 0,
            among=self.among,
            save_unsure=self.save_unsure,
            keep=MOST_KEPT if self.keep is None else self.keep,
            trust=self.trust,
        )
        return BoxSettings([sensor], mqtt, self.name)


def configured_box(
    config: Path, model: Path | None, one: OneSensor, mqtt: str | None
) -> "BoxSettings":
    from everlearn.box.config import ConfigFile

    require(model is None, "The config names each model and camera. Give --config alone.")
    require(
        not one.given(),
        f"With --config, each sensor has its own settings. Move {', '.join(one.given())} there.",
    )
    settings = ConfigFile(config).settings()
    return replace(settings, mqtt=mqtt or settings.mqtt)


def require_model(model: Path | None) -> Path:
    """It may be the camera's address, which no later message must quote."""
    require(model is not None, "Name the MODEL, or give --config.")
    assert model is not None
    require(not ADDRESS.match(model.as_posix()), "Name the model first, and then the camera.")
    require(model.suffix.lower() != ".toml", "That is named as a config. Put --config before it.")
    return model
