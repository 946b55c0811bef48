"""How the default holds up on a fixed camera: small details, changing light and new things.

    python benchmarks/camera.py DATA

DATA has `webcams/NAME/day` and `night`, whose frames sort by time, and `videos/car-detection.mp4`.
It also has `grocery`, `clothing` and `trashnet`, as `field.py` takes them. Every class is a task.
"""

import argparse
import logging
from collections import defaultdict
from pathlib import Path

import numpy as np
import scenes
from scenes import photos_in

from everlearn import Learner

DRAWS = 2


def taught(tasks):
    learner = Learner()
    for name, images in tasks:
        learner.learn(images, name)
    return learner


class Rows:
    """Gathers each row's answers over its trials."""

    def __init__(self):
        self.outcomes = defaultdict(list)

    def run(self, title, trial):
        learner = taught(trial.tasks)
        for name, shown in trial.shown.items():
            images, labels = zip(*shown, strict=True)
            for answer, label in zip(learner.predict(list(images)), labels, strict=True):
                is_right = answer.label == label
                self.outcomes[f"{title}: {name}"].append(
                    [is_right, is_right and not answer.unknown, answer.unknown]
                )

    def show(self):
        for name, outcomes in self.outcomes.items():
            figures = (f"{100 * each:6.1f}" for each in np.mean(outcomes, axis=0))
            print(f"{name:52} {len(outcomes):6}", *figures, flush=True)
        self.outcomes.clear()


def cameras_in(data):
    return sorted((data / "webcams").iterdir())


def things_in(data):
    """What no camera is taught: the last test photo of some classes."""
    sets = (
        sorted((data / name / "test").iterdir()) for name in ("clothing", "trashnet", "grocery")
    )
    return [photos_in(folder)[-1] for folders in sets for folder in folders[-10:]]


def products_in(data, first, count):
    """So many of the grocery classes, with their photos to teach and to show."""
    names = (data / "grocery/order.txt").read_text().split()[first : first + count]
    splits = (data / "grocery" / split for split in ("train", "test"))
    return [[(name, photos_in(split / name)) for name in names] for split in splits]


def states(data, rows, rng):
    things = things_in(data)
    for share in (0.08, 0.2):
        for folder in cameras_in(data):
            for apart in (False, True) * DRAWS:
                trial = scenes.webcam(folder, share, things, rng, apart=apart)
                rows.run(f"a state in {share:.0%} of the width", trial)


def nights(data, rows, rng):
    for folder in cameras_in(data):
        together, later = scenes.day_and_night(folder, rng)
        rows.run("night in the first tasks", together)
        rows.run("night in later tasks", later)
        rows.run("night never taught", scenes.Trial(later.tasks[:2], later.shown))


def lane(data, rows, rng):
    frames = scenes.frames_of(data / "videos/car-detection.mp4")
    for _ in range(DRAWS):
        rows.run("a lane", scenes.lane(frames, things_in(data), rng))


def lamps(data, rows, rng):
    for folder in cameras_in(data):
        frames = scenes.lamp(photos_in(folder / "day")[0], rng)
        learner = taught([(state, frames(state, scenes.TAUGHT_FRAMES)) for state in ("off", "on")])
        shown = [frame for state in ("off", "on", "off") for frame in frames(state, 20)]
        events = ["unknown" if at.unknown else at.label for at in learner.watch(shown)]
        print(f"a lamp goes off, on, off before {folder.name}:", *events, flush=True)


def products(data, rows, rng):
    for first in (0, 6):
        for left in (0, scenes.WIDTH - 160):
            trial = scenes.at_the_end(*products_in(data, first, 6), left)
            rows.run("six products at the end of a white frame", trial)


def backgrounds(data, rows, rng):
    photos = [photos_in(folder / "day")[0] for folder in cameras_in(data)]
    for first in (0, 4, 8):
        colours = [scenes.plain_colour(rng) for _ in range(4)]
        for kind, own in (("colour", colours), ("photo", (2 * photos)[first // 4 :])):
            trial = scenes.own_backgrounds(*products_in(data, first, 4), own, rng)
            rows.run(f"each product on its own {kind}", trial)


TRIALS = {each.__name__: each for each in (states, nights, lane, lamps, products, backgrounds)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", choices=TRIALS, nargs="+", default=TRIALS)
    given = parser.parse_args()
    logging.disable(logging.WARNING)
    print("frames; percent with the right label, right and not unknown, unknown")
    rows = Rows()
    for name in given.only:
        TRIALS[name](given.data, rows, np.random.default_rng(0))
        rows.show()


if __name__ == "__main__":
    main()
