"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from everlearn.errors import require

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
Check = Annotated[
    str | None,
    Option(help="Change nothing if it does worse on these labelled field images.", metavar="DATA"),
]
MaxDrop = Annotated[
    float | None,
    Option(help="The loss of accuracy that --check allows. Default: 0.01.", metavar="SHARE"),
]
Strict = Annotated[bool, Option("--strict", help="Fail if any image cannot be read.")]

Method = Annotated[
    str | None, Option(help="Default: auto. `everlearn methods` lists them.", metavar="NAME")
]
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
Settings = Annotated[
    list[str] | None,
    Option(
        "--set",
        help="Change a setting of the method, such as tokens=uniform. May be repeated.",
        metavar="NAME=VALUE",
    ),
]
Epochs = Annotated[
    int | None,
    Option(help="Training passes over the images. Default: the method's.", metavar="COUNT"),
]

Memory = Annotated[
    str | None,
    Option(help="Cap the whole process's memory, such as 900MB or 850MiB.", metavar="AMOUNT"),
]
Precision = Annotated[
    str | None,
    Option(help="auto, float32, int8 or bfloat16. Default: the model's, or auto.", metavar="NAME"),
]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.", metavar="NAME")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]


def parse_settings(pairs: list[str] | None, flag: str = "--set") -> dict[str, str]:
    settings = {}
    for pair in pairs or []:
        name, equals, value = pair.partition("=")
        require(bool(equals), f"{flag} takes NAME=VALUE, not {pair!r}.")
        settings[name.strip()] = value.strip()
    return settings
