"""`everlearn demo`"""

import shlex
import sys
from itertools import count
from pathlib import Path
from typing import Annotated

from typer import Argument

from everlearn.cli import options
from everlearn.cli.terminal import say, show_progress
from everlearn.errors import EverlearnError

# The digits are 8 pixels wide, so a larger size would only take longer.
SIZE = 56


def demo(
    folder: Annotated[
        Path | None,
        Argument(help="Where to leave the results. Default: everlearn-demo.", metavar="[FOLDER]"),
    ] = None,
    device: options.Device = "auto",
) -> None:
    """Teach handwritten digits two at a time, and leave a model to try."""
    from everlearn.bench.digits import write_digits
    from everlearn.learner import Learner

    if folder is None:
        names = (Path("everlearn-demo" + (f"-{run}" if run > 1 else "")) for run in count(1))
        folder = next(name for name in names if not name.exists())
    elif folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise EverlearnError(f"{folder} is in use. Name a new or empty folder.")
    learner = Learner(size=SIZE, device=device)
    tasks, model, test = write_digits(folder), folder / "digits.safetensors", folder / "test"
    for task in tasks:
        with show_progress() as progress:
            report = learner.learn(task, progress=progress)
            result = learner.evaluate(test, progress=progress)
        learner.save(model)
        say(
            f"Task {report.task}: learned {' and '.join(report.new_classes)} in "
            f"{report.seconds:.0f} s. Accuracy on all {len(learner.classes)} classes so far: "
            f"{result.accuracy:.1%}"
        )
    say()
    say("Now try:")
    for words in (
        ("predict", model, test / "seven"),
        ("eval", model, test),
        ("info", model),
        ("learn", folder / "mine.safetensors", tasks[0], "--size", SIZE),
    ):
        say("  " + shlex.join(map(str, (sys.argv[0], *words))))
