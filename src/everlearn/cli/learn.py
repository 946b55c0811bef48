"""`everlearn learn`"""

from typing import Annotated

from typer import Option

from everlearn.cli import options
from everlearn.cli.opening import Running, gate_of, opened_to_learn, require_not_exported
from everlearn.cli.terminal import counted, say, say_json, show_progress
from everlearn.results import Verdict
from everlearn.runtime.files import check_writable, locked_by_main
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
    check: options.Check = None,
    max_drop: options.MaxDrop = None,
    method: options.Method = None,
    backbone: options.Backbone = None,
    size: options.Size = None,
    settings: options.Settings = None,
    epochs: options.Epochs = None,
    seed: Annotated[int, Option(help="Fixes every random draw.", metavar="NUMBER")] = 0,
    region: options.Region = None,
    memory: options.Memory = None,
    precision: options.Precision = None,
    device: options.Device = "auto",
    json: options.Json = False,
) -> None:
    """Learn one task, creating MODEL if it is absent.

    The model remembers its method, backbone, size and settings. A later call may repeat them,
    and may give --backbone a new place for the same weights. The same command resumes a task
    that was interrupted.
    """
    from everlearn.core.check import require_passed, summary
    from everlearn.core.learn import learn_task
    from everlearn.images.find import find_labelled
    from everlearn.model.file_format import ModelFiles

    require_not_exported(model)
    if is_main():
        check_writable(model)
    changes, task = options.parse_settings(settings), find_labelled(data, label, encoding)
    gate = gate_of(check, max_drop, encoding)

    # From before it is read, so that a second writer builds on the first.
    with locked_by_main(model):
        files, file = ModelFiles(), model if is_main() else None
        running = Running(
            backbone=backbone, device=device, memory=memory, precision=precision, region=region
        )
        loaded = opened_to_learn(model, files, running, method=method, size=size, settings=changes)
        before = loaded.version
        with show_progress() as progress:
            loaded, report = learn_task(
                loaded,
                task,
                epochs=epochs,
                seed=seed,
                strict=strict,
                gate=gate,
                file=file,
                progress=progress,
            )
        if file and loaded.version != before:
            files.write(file, loaded.model)
    if json:
        say_json(report)
    require_passed(report.check)
    if json:
        return
    if not report.images:
        say(f"There is nothing new: {model} has already learned each of these images.")
        return
    skipped = f" ({len(report.skipped)} skipped)" if report.skipped else ""
    say(
        f"Task {report.task}: learned {counted(report.images, 'image', 'images')}{skipped} in "
        f"{report.seconds:.1f} s, peak memory {format_bytes(report.peak_memory_bytes)}, "
        f"energy {format_joules(report.energy_joules)}."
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
        say(summary(report.check))
    new = "is new, and " if report.task == 1 else ""
    say(f"{model} {new}knows {counted(len(loaded.classes), 'class', 'classes')}.")
