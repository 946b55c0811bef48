"""`everlearn export`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from everlearn.cli import options
from everlearn.cli.opening import is_export, require_not_export
from everlearn.cli.terminal import say, say_json, show_progress
from everlearn.errors import require
from everlearn.runtime.units import format_bytes


def export(
    model: options.Model,
    out: Annotated[Path, Argument(help="The file to write.", metavar="OUT.onnx")],
    opset: Annotated[int, Option(help="ONNX's operator set, from 14 to 20.", metavar="N")] = 17,
    precision: Annotated[
        str, Option(help="float32, or int8, which is not for TensorRT.", metavar="NAME")
    ] = "float32",
    check: Annotated[
        Path | None,
        Option(help="Images to check the export on. Default: made-up ones.", metavar="FOLDER"),
    ] = None,
    backbone: options.MovedBackbone = None,
    region: options.Region = None,
    json: options.Json = False,
) -> None:
    """Write a model as one ONNX graph, to predict with here or in another runtime."""
    from everlearn.core.load_options import LoadOptions
    from everlearn.export import writing
    from everlearn.images.files import existing_path
    from everlearn.images.find import find_images

    require_not_export(model)
    require(is_export(out), f"The name of {out} must end in .onnx.")
    images = [] if check is None else find_images(existing_path(check))
    loaded = LoadOptions(backbone, precision="float32").load(model).within(region)
    with show_progress() as progress:
        report = writing.export(
            loaded, out, opset=opset, precision=precision, images=images, progress=progress
        )
    if json:
        say_json(report)
        return
    say(f"Wrote {out}: {format_bytes(report.bytes)}, {precision}, opset {opset}.")
    kind = "made-up images" if report.made_up else "images"
    say(
        f"On {report.images} {kind}, ONNX Runtime gives the learner's "
        f'label for {report.agreement:.1%} and its "unknown" for {report.unknown_agreement:.1%}. '
        f"Scores differ by at most {report.largest_difference:.1e} from the learner's in float32."
    )
