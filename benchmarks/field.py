"""How the default holds up in the field: accuracy, "unknown" and ordinary slips.

    python benchmarks/field.py grocery trashnet coffee_leaf clothing omniglot

Each folder has `train/`, `test/` and `order.txt`, which lists its classes. The first also serves
for the trials on a few products.
"""

import argparse
import io
import logging
from pathlib import Path

import numpy as np
from PIL import Image

from everlearn import Learner

CLASSES_A_TASK = 8
TRIOS = 8


class Photos:
    def __init__(self, root):
        self.root, self.classes = root, (root / "order.txt").read_text().split()

    def of(self, split, classes, count=None):
        """Pairs of a path and its label."""
        folders = (self.root / split / name for name in classes)
        return [(at, each.name) for each in folders for at in sorted(each.iterdir())[:count]]

    def unknown(self, learner, known, others):
        """The percentages of known classes' test photos, and of the others', called unknown."""
        groups = ([path for path, _ in self.of("test", names)] for names in (known, others))
        return [100 * np.mean([at.unknown for at in learner.predict(each)]) for each in groups]


def show(name, *figures):
    print(f"{name:52}", *(f"{each:6.1f}" for each in figures), flush=True)


def whole_sets(sets, new):
    print("accuracy, top three; with half of the classes: known lost, untaught rejected")
    rows = []
    for photos in sets:
        learner, half = new(), (len(photos.classes) + 1) // 2
        for part in (photos.classes[:half], photos.classes[half:]):
            for start in range(0, len(part), CLASSES_A_TASK):
                learner.learn(photos.of("train", part[start : start + CLASSES_A_TASK]))
            if len(learner.classes) == half:
                rates = photos.unknown(learner, part, photos.classes[half:])
        result = learner.evaluate(photos.root / "test", top=3)
        rows.append([100 * result.accuracy, 100 * result.top_accuracy, *rates])
        show(photos.root.name, *rows[-1])
    show("mean", *np.mean(rows, axis=0))


def taught_singly(photos, classes, new):
    learner = new()
    for name in classes:
        learner.learn(photos.of("train", [name], 10))
    return learner


def trios(photos, new):
    rows, classes = [], photos.classes[: 3 * TRIOS]
    for start in range(0, len(classes), 3):
        trio = classes[start : start + 3]
        others = [name for name in classes if name not in trio]
        rows.append(photos.unknown(taught_singly(photos, trio, new), trio, others))
    show("three products, ten photos each: lost, rejected", *np.mean(rows, axis=0))


def one_more_photo(photos, new):
    rows, classes = [], photos.classes[: 4 * TRIOS]
    for start in range(0, len(classes), 4):
        *trio, fourth = own = classes[start : start + 4]
        others = [name for name in classes if name not in own][:12]
        learner = taught_singly(photos, trio, new)
        before = photos.unknown(learner, trio, others)[1]
        learner.learn(photos.of("train", [fourth], 1))
        rows.append([before, photos.unknown(learner, trio, others)[1]])
    show("rejected before and after one photo of a fourth", *np.mean(rows, axis=0))


def slips(photos, new):
    print("after each slip: known lost, untaught rejected")
    known, others, rng = photos.classes[:4], photos.classes[4:24], np.random.default_rng(0)
    taught = photos.of("train", known, 20)

    def shaken(image):
        left, top = rng.uniform(0, 0.02, 2) * image.size
        box = (left, top, left + 0.98 * image.width, top + 0.98 * image.height)
        return rng.normal(np.asarray(image.crop(box)), 3).clip(0, 255).astype(np.uint8)

    def thumbnail(path):
        Image.open(path).reduce(3).save(file := io.BytesIO(), "JPEG")
        return file.getvalue()

    scene = Image.open(photos.of("train", photos.classes[-1:])[0][0])
    counter = Image.linear_gradient("L").point(lambda level: 150 + level // 8).convert("RGB")
    thumbnails = [(thumbnail(path), name) for path, name in taught]
    black = [(np.zeros((240, 320, 3), np.uint8), known[0])] * 2
    for name, steps in {
        "none": [taught],
        "a burst of one scene as a class": [taught, [(shaken(scene), "b") for _ in range(30)]],
        "an empty scene as a class": [taught, [(shaken(counter), "e") for _ in range(30)]],
        "two black frames": [taught + black],
        "each photo also as a thumbnail": [taught + thumbnails],
        "thumbnails in a later task": [taught, thumbnails],
        "taught again with three more": [taught[3:], taught],
        "all forgotten and taught again": [taught, None, taught],
    }.items():
        learner = new()
        for task in steps:
            learner.learn(task) if task else learner.forget(known)
        show(name, *photos.unknown(learner, known, others))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--size", type=int)
    given = parser.parse_args()
    logging.disable(logging.WARNING)
    sets = [Photos(folder) for folder in given.folders]

    def new():
        return Learner(precision=given.precision, size=given.size)

    whole_sets(sets, new)
    for trial in (trios, one_more_photo, slips):
        trial(sets[0], new)


if __name__ == "__main__":
    main()
