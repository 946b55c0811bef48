"""`everlearn predict` and `everlearn eval`"""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from everlearn.cli import options
from everlearn.cli.opening import Running, opened_to_predict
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
    memory: options.Memory = None,
    precision: options.Precision = None,
    device: options.Device = "auto",
    json: options.Json = False,
) -> None:
    """Name the class of each image, or say that it is unknown."""
    from everlearn.core import predict as predicting
    from everlearn.images.files import existing_path
    from everlearn.images.find import find_images
    from everlearn.images.list_formats import read_names

    # Among several, a file that has gone is reported in its place like any that cannot be read.
    shown = [at if os.path.exists(at) else without_secrets(str(at)) for at in paths]  # noqa: PTH110
    images = find_images(shown if len(paths) > 1 else existing_path(paths[0]))
    running = Running(
        backbone=backbone, device=device, memory=memory, precision=precision, region=region
    )
    loaded = opened_to_predict(model, running)
    if among_file is not None:
        among = [*(among or ()), *read_names(existing_path(among_file), loaded.classes, encoding)]
    with show_progress() as progress:
        predictions = predicting.predict(loaded, images, top=top, among=among, progress=progress)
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
    memory: options.Memory = None,
    precision: options.Precision = None,
    device: options.Device = "auto",
    json: options.Json = False,
) -> None:
    """Measure accuracy on labelled images, matching classes by name."""
    from everlearn.core import predict as predicting
    from everlearn.images.find import find_labelled

    require(
        min_accuracy is None or 0 <= min_accuracy <= 1,
        f"--min-accuracy is a share from 0 to 1, such as 0.9, not {min_accuracy}.",
    )
    labelled = find_labelled(data, label, encoding)
    running = Running(
        backbone=backbone, device=device, memory=memory, precision=precision, region=region
    )
    loaded = opened_to_predict(model, running)
    with show_progress() as progress:
        result = predicting.evaluate(loaded, labelled, top=top, strict=strict, progress=progress)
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
