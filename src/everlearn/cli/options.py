"""The arguments and options that several commands share, singly and in groups."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from everlearn.errors import require

if TYPE_CHECKING:
    from everlearn.core.check import FieldCheck
    from everlearn.core.load_options import LoadOptions

Model = Annotated[Path, Argument(help="The model file.", metavar="MODEL")]
Data = Annotated[
    str,
    Argument(help="A folder of class folders, or a CSV list of path and label.", metavar="DATA"),
]
Label = Annotated[
    str | None,
    Option(help="The class of every image in DATA, a folder, an image or a clip.", metavar="NAME"),
]
Encoding = Annotated[
    str | None,
    Option(help="A list's code page, such as cp1251, if it is not Unicode.", metavar="NAME"),
]
Region = Annotated[
    str | None,
    Option(
        help="Look only at this part of each frame, in shares, such as 0.25,0,1,0.5.",
        metavar="L,T,R,B",
    ),
]
Among = Annotated[
    list[str] | None, Option(help="Answer only with this class. May be repeated.", metavar="NAME")
]
Top = Annotated[
    int | None, Option(help="Also consider this many of the best classes.", metavar="K", min=1)
]
Strict = Annotated[bool, Option("--strict", help="Fail if any image cannot be read.")]

Backbone = Annotated[
    str | None,
    Option(
        help="A Hugging Face name, a folder or a file. Default: facebook/dinov2-small.",
        metavar="NAME",
    ),
]
MovedBackbone = Annotated[
    str | None, Option(help="Where the model's backbone is, if it has moved.", metavar="PATH")
]
Size = Annotated[
    int | None,
    Option(help="Image side, a multiple of the backbone's patch. Default: 224.", metavar="PIXELS"),
]
Epochs = Annotated[
    int | None,
    Option(help="Training passes over the images. Default: the method's.", metavar="COUNT"),
]

Memory = Annotated[
    str | None,
    Option(help="Cap the whole process's memory, such as 900MB or 850MiB.", metavar="AMOUNT"),
]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.", metavar="NAME")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]


@dataclass(frozen=True)
class Hardware:
    """The options that say where and how a model runs."""

    memory: Memory = None
    precision: Annotated[
        str | None,
        Option(
            help="auto, float32, int8 or bfloat16. Default: the model's, or auto.", metavar="NAME"
        ),
    ] = None
    device: Device = "auto"

    def load_options(self, backbone: str | None) -> "LoadOptions":
        from everlearn.core.load_options import LoadOptions

        return LoadOptions(backbone, self.device, self.memory, self.precision)


@dataclass(frozen=True)
class Design:
    """The options that make a new model, and are then fixed for its life."""

    method: Annotated[
        str | None, Option(help="Default: auto. `everlearn methods` lists them.", metavar="NAME")
    ] = None
    backbone: Backbone = None
    size: Size = None
    settings: Annotated[
        list[str] | None,
        Option(
            "--set",
            help="Change a setting of the method, such as tokens=uniform. May be repeated.",
            metavar="NAME=VALUE",
        ),
    ] = None


@dataclass(frozen=True)
class Checking:
    """The options that refuse a change if it makes the model worse."""

    check: Annotated[
        str | None,
        Option(
            help="Change nothing if it does worse on these labelled field images.", metavar="DATA"
        ),
    ] = None
    max_drop: Annotated[
        float | None,
        Option(help="The loss of accuracy that --check allows. Default: 0.01.", metavar="SHARE"),
    ] = None

    def field_check(
        self, encoding: str | None, *, skip_faulty: bool = False
    ) -> "FieldCheck | None":
        if self.check is None:
            require(self.max_drop is None, "--max-drop does nothing without --check. Give both.")
            require(not skip_faulty, "--skip-faulty does nothing without --check. Give both.")
            return None
        from everlearn.core.check import MAX_DROP, FieldCheck
        from everlearn.images.find import find_labelled

        images = find_labelled(self.check, None, encoding)
        max_drop = MAX_DROP if self.max_drop is None else self.max_drop
        return FieldCheck(images, max_drop, skip_faulty)


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Let a command take a group of options, such as `Hardware`, as one parameter.

    Typer has no groups, so it is shown each group's fields in the place of that parameter.
    """
    groups: dict[str, Any] = {}
    shown: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        if is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            shown += inspect.signature(groups[name]).parameters.values()
        else:
            shown.append(parameter)

    @wraps(command)
    def gathering(**given: Any) -> None:
        for name, group in groups.items():
            given[name] = group(**{field.name: given.pop(field.name) for field in fields(group)})
        command(**given)

    shown = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in shown]
    gathering.__signature__ = inspect.Signature(shown)  # type: ignore[attr-defined]
    gathering.__annotations__ = {parameter.name: parameter.annotation for parameter in shown}
    return gathering


def parse_settings(pairs: list[str] | None, flag: str = "--set") -> dict[str, str]:
    settings = {}
    for pair in pairs or []:
        name, equals, value = pair.partition("=")
        require(bool(equals), f"{flag} takes NAME=VALUE, not {pair!r}.")
        settings[name.strip()] = value.strip()
    return settings
