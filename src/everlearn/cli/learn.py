"""`everlearn learn`"""

from pathlib import Path
from typing import Annotated

from typer import Option

from everlearn.cli import options
from everlearn.cli.opening import open_or_create, require_not_export
from everlearn.cli.terminal import counted, say, say_json, show_progress
from everlearn.results import TaskReport, Verdict
from everlearn.runtime.files import check_writable
from everlearn.runtime.processes import is_main
from everlearn.runtime.units import format_bytes, format_joules

FEWEST_TO_QUOTE = 4
VERDICTS: dict[Verdict, str] = {
    "kept": "Prompts are in use: they beat plain features on the images held out so far.",
    "set aside": "Prompts are not in use: plain features did better on the images held out. The "
    "next task tries them once more.",
    "dropped": "Prompts were dropped: plain features did better on the images held out so far.",
    "not needed": "No prompts were trained: plain features got every held-out image right.",
    "too few images": "Plain features are in use, which needs no action: prompts are tried only in "
    "a first task of two classes or more, and about 40 images.",
}


def learn(
    model: options.Model,
    data: options.Data,
    label: options.Label = None,
    encoding: options.Encoding = None,
    strict: options.Strict = False,
    *,
    checking: options.Checking,
    design: options.Design,
    epochs: options.Epochs = None,
    seed: Annotated[int, Option(help="Fixes every random draw.", metavar="NUMBER")] = 0,
    region: options.Region = None,
    hardware: options.Hardware,
    json: options.Json = False,
) -> None:
    """Learn one task, creating MODEL if it is absent.

    The model remembers its method, backbone, size and settings. A later call may repeat them,
    and may give --backbone a new place for the same weights. The same command resumes a task
    that was interrupted.
    """
    from everlearn.core.check_report import require_passed
    from everlearn.core.learn import TaskOptions
    from everlearn.core.model_file import ModelFile
    from everlearn.images.find import find_labelled

    require_not_export(model)
    if is_main():
        check_writable(model)
    images = find_labelled(data, label, encoding)
    task_options = TaskOptions(
        epochs=epochs,
        seed=seed,
        region=region,
        strict=strict,
        check=checking.field_check(encoding),
        resume_beside=model,
    )
    file = ModelFile(model)
    with (
        file.editing(
            lambda: open_or_create(file, design, hardware.load_options(design.backbone), region)
        ) as draft,
        show_progress() as progress,
    ):
        report = draft.learn(images, task_options, progress)
    if json:
        say_json(report)
    require_passed(report.check)
    if not json:
        _say_report(report, model, classes=len(draft.model.card.classes))


def _say_report(report: TaskReport, model: Path, *, classes: int) -> None:
    from everlearn.core.check_report import describe_check

    if not report.images:
        say(f"There is nothing new: {model} has already learned each of these images.")
        return
    skipped = f" ({len(report.skipped)} skipped)" if report.skipped else ""
    say(
        f"Task {report.task}: learned {counted(report.images, 'image', 'images')}{skipped} in "
        f"{report.seconds:.1f} s, peak memory {format_bytes(report.peak_memory_bytes)}, "
        f"energy {format_joules(report.energy_joules)}. Its id is {report.id}."
    )
    if report.repeats:
        say(f"Left out {counted(report.repeats, 'image', 'images')} that it already had.")
    say(f"New classes: {', '.join(report.new_classes) or 'none'}.")
    if report.tokens_merged is not None:
        say(f"Merging removes {report.tokens_merged:.0%} of the tokens, over all blocks.")
    if report.prompts is not None:
        say(VERDICTS[report.prompts])
    if report.held_out_accuracy is None:
        say(
            "No held-out estimate: that takes a statistics head, two classes, and a few images "
            "that the model has never seen."
        )
    elif report.held_out_images >= FEWEST_TO_QUOTE:
        say(
            f"Held-out accuracy {report.held_out_accuracy:.1%} on {report.held_out_images} of "
            "these images. Expect less on photos from another day or place, which `eval` measures."
        )
    if report.check:
        say(describe_check(report.check))
    new = "is new, and " if report.task == 1 else ""
    say(f"{model} {new}knows {counted(classes, 'class', 'classes')}.")
