"""`everlearn demo`"""

import random
import sys
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from everlearn.cli import options
from everlearn.cli.terminal import say, show_progress
from everlearn.errors import EverlearnError, command_line, install_command

if TYPE_CHECKING:
    from PIL.Image import Image

# A digit has little detail, so a larger size would only take longer.
SIZE, DRAWN_SIDE = 56, 64
NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
CLASSES_A_TASK, TRAIN_IMAGES, TEST_IMAGES = 2, 30, 10


def demo(
    folder: Annotated[
        Path | None,
        Argument(help="Where to leave the results. Default: everlearn-demo.", metavar="[FOLDER]"),
    ] = None,
    device: options.Device = "auto",
) -> None:
    """Teach drawn digits two at a time, and leave a model and a camera's clip to try."""
    from everlearn.cli.demo_box import write_box
    from everlearn.learner import Learner
    from everlearn.results import without_advice

    if folder is None:
        names = (Path("everlearn-demo" + (f"-{run}" if run > 1 else "")) for run in count(1))
        folder = next(name for name in names if not name.exists())
    elif folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise EverlearnError(f"{folder} is in use. Name a new or empty folder.")
    learner = Learner(size=SIZE, device=device)
    tasks, model, test = _write_digits(folder), folder / "digits.safetensors", folder / "test"
    for task in tasks:
        with show_progress() as progress, without_advice():
            report = learner.learn(task, progress=progress)
            result = learner.evaluate(test, progress=progress)
        learner.save(model)
        say(
            f"Task {report.task}: learned {' and '.join(report.new_classes)} in "
            f"{report.seconds:.0f} s. Accuracy on all {len(learner.classes)} classes so far: "
            f"{result.accuracy:.1%}"
        )
    config = write_box(folder / "box", device)
    say("Taught two sensors, of a doorstep and a garage, and drew a clip for them to watch.")
    say()
    say("Now try:")
    for words in (
        ("predict", model, test / "seven"),
        ("eval", model, test),
        ("info", model),
        ("learn", folder / "mine.safetensors", tasks[0], "--size", SIZE),
    ):
        say("  " + command_line([sys.argv[0], *words]))
    say()
    say("To watch the clip, and to name what it does not know, open the page that this serves:")
    if not all(map(find_spec, ("av", "fastapi", "tomlkit"))):
        say("  " + install_command("serve,video"))
    say("  " + command_line([sys.argv[0], "serve", "--config", config]))


def _write_digits(folder: Path) -> list[Path]:
    """Write `task1/`, `task2/`, … and `test/`, and return the tasks' folders."""
    tasks = [folder / f"task{number + 1}" for number in range(len(NAMES) // CLASSES_A_TASK)]
    rng = random.Random(0)
    for digit, name in enumerate(NAMES):
        task = tasks[digit // CLASSES_A_TASK]
        for place, images in ((task, TRAIN_IMAGES), (folder / "test", TEST_IMAGES)):
            (place / name).mkdir(parents=True)
            for number in range(images):
                _drawn(digit, rng).save(place / name / f"{number:03}.png")
    return tasks


def _drawn(digit: int, rng: random.Random) -> "Image":
    """In ink and on paper of any colour, at any size, and a little askew."""
    from PIL import Image, ImageDraw

    paper, ink = (tuple(rng.randint(*ends) for _ in "RGB") for ends in ((170, 255), (0, 100)))
    image = Image.new("RGB", (DRAWN_SIDE, DRAWN_SIDE), paper)
    ImageDraw.Draw(image).text(
        (DRAWN_SIDE * rng.uniform(0.44, 0.56), DRAWN_SIDE * rng.uniform(0.44, 0.56)),
        str(digit),
        fill=ink,
        anchor="mm",
        font_size=DRAWN_SIDE * rng.uniform(0.6, 0.9),
        stroke_width=rng.randrange(3),
    )
    return image.rotate(rng.uniform(-20, 20), Image.Resampling.BICUBIC, fillcolor=paper)
