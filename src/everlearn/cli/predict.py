"""`everlearn predict` and `everlearn eval`"""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from everlearn.cli import options
from everlearn.cli.opening import open_to_predict
from everlearn.cli.terminal import note, say, say_json, say_table, show_progress
from everlearn.errors import EverlearnError, require
from everlearn.names import without_secrets
from everlearn.results import Evaluation, Prediction


def predict(
    model: options.Model,
    paths: Annotated[list[Path], Argument(help="Image files or folders.", metavar="PATH...")],
    top: options.Top = None,
    among: options.Among = None,
    among_file: Annotated[
        Path | None, Option(help="A text file of such classes, one on each line.", metavar="FILE")
    ] = None,
    encoding: options.Encoding = None,
    strict: options.Strict = False,
    backbone: options.MovedBackbone = None,
    region: options.Region = None,
    *,
    hardware: options.Hardware,
    json: options.Json = False,
) -> None:
    """Name the class of each image, or say that it is unknown."""
    from everlearn.images.files import existing_path
    from everlearn.images.list_formats import read_names

    images = existing_path(paths[0]) if len(paths) == 1 else [_shown(path) for path in paths]
    predictor = open_to_predict(model, backbone, hardware)
    if among_file is not None:
        listed = read_names(existing_path(among_file), predictor.classes, encoding)
        among = [*(among or ()), *listed]
    with show_progress() as progress:
        predictions = predictor.predict(
            images, top=top, among=among, region=region, progress=progress
        )
    if json:
        for each in predictions:
            say_json(each)
    else:
        say_table(list(map(_row, predictions)))
    unreadable = sum(each.error is not None for each in predictions)
    if unreadable == len(predictions):
        raise EverlearnError("There are no images that can be read. Check the paths.")
    if unreadable:
        count = f"{unreadable} of {len(predictions)} files could not be read."
        if strict:
            raise EverlearnError(f"{count} Replace or remove them, or leave out --strict.")
        note(f"Warning: {count}")


def evaluate(
    model: options.Model,
    data: options.Data,
    label: options.Label = None,
    top: options.Top = None,
    min_accuracy: Annotated[
        float | None, Option(help="Fail below this accuracy, such as 0.9.", metavar="SHARE")
    ] = None,
    encoding: options.Encoding = None,
    strict: options.Strict = False,
    backbone: options.MovedBackbone = None,
    region: options.Region = None,
    *,
    hardware: options.Hardware,
    json: options.Json = False,
) -> None:
    """Measure accuracy on labelled images, matching classes by name."""
    from everlearn.images.find import find_labelled

    require(
        min_accuracy is None or 0 <= min_accuracy <= 1,
        f"--min-accuracy is a share from 0 to 1, such as 0.9, not {min_accuracy}.",
    )
    labelled = find_labelled(data, label, encoding)
    predictor = open_to_predict(model, backbone, hardware)
    with show_progress() as progress:
        result = predictor.evaluate(
            labelled, top=top, region=region, strict=strict, progress=progress
        )
    if result.untaught:
        note(f"Warning: Left out classes that were never taught: {', '.join(result.untaught)}.")
    if json:
        say_json(result)
    else:
        _say_evaluation(result, top)
    if min_accuracy is not None and result.accuracy < min_accuracy:
        raise EverlearnError(
            f"The accuracy is {result.accuracy:.4g}, below the {min_accuracy:g} that was asked for."
        )


def _shown(path: Path) -> Path | str:
    """Among several, a missing file is reported in its place. It may be a camera's address."""
    return path if os.path.exists(path) else without_secrets(str(path))  # noqa: PTH110


def _say_evaluation(result: Evaluation, top: int | None) -> None:
    if result.mistakes:
        wrong = [(str(each.path), each.label, each.taken_for) for each in result.mistakes]
        say_table([("mistake", "class", "taken for"), *wrong])
        say()
    say_table([(name, f"{accuracy:6.1%}") for name, accuracy in result.per_class.items()])
    if result.confusions:
        say()
        pairs = [(each.label, each.taken_for, str(each.images)) for each in result.confusions]
        say_table([("class", "taken for", "images"), *pairs])
        say()
    say(f"Accuracy {result.accuracy:.1%} on {result.images} images.")
    if result.top_accuracy is not None:
        say(f"For {result.top_accuracy:.1%} of them, the right class is among the best {top}.")
    if result.unknown:
        say(f"{result.unknown:.1%} of them are called unknown, which accuracy does not count.")


def _row(prediction: Prediction) -> tuple[str, str, str]:
    path = str(prediction.path)
    if prediction.error:
        return path, "-", f"unreadable: {prediction.error}"
    others = "".join(f", {each.label} {each.score:.3f}" for each in (prediction.top or [])[1:])
    if prediction.unknown:
        best = f" {prediction.score:.3f}" if prediction.top else ""
        return path, "unknown", f"(nearest: {prediction.label}{best}{others})"
    return path, str(prediction.label), f"{prediction.score:.3f}{others}"
