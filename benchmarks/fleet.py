"""Mending slips, a fleet against one learner, and what many classes and tasks cost.

    python benchmarks/fleet.py grocery

The folder has `train/`, `test/` and `order.txt`, which lists its classes.
"""

import argparse
import copy
import logging
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from field import Photos

from everlearn import Learner
from everlearn.model import changes
from everlearn.model.assignment import Assignment
from everlearn.model.file_format import write_model
from everlearn.model.history import TaskEntry, next_header
from everlearn.model.model import Model
from everlearn.model.parts import Part, Summary, spread_of
from everlearn.stats.fitting import with_fitted_heads

DEVICES = 5
# A child's peak is never less than its parent's, so a small process starts the command.
METER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, capture_output=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss // 1024)
"""


def answers(learner, photos, classes):
    found = learner.predict([path for path, _ in photos.of("test", classes)])
    return [(each.label, each.unknown) for each in found]


def repairs(photos, blank):
    """The fifth class is taught as the first by mistake, and then mended in each way."""
    first, *_, fifth = classes = photos.classes[:5]
    wrong = [path for path, _ in photos.of("train", [fifth], 12)]
    (start := copy.copy(blank)).learn(photos.of("train", classes[:4]))
    never_misled, misled = copy.copy(start), copy.copy(start)
    never_misled.learn(wrong, fifth)
    slip = misled.learn(wrong, first).id
    unlearned, relabelled, forgotten = (copy.copy(misled) for _ in range(3))
    unlearned.unlearn(slip)
    unlearned.learn(wrong, fifth)
    relabelled.relabel(slip, fifth)
    forgotten.forget(first, purge=True)
    forgotten.learn(photos.of("train", [first]))
    forgotten.learn(wrong, fifth)
    expected = answers(never_misled, photos, photos.classes[:10])
    for name, each in (("unlearn", unlearned), ("relabel", relabelled), ("forget", forgotten)):
        found = answers(each, photos, photos.classes[:10])
        same = np.mean([ours == theirs for ours, theirs in zip(found, expected, strict=True)])
        print(f"{name}: {same:.0%} the same labels and unknowns as if never misled", flush=True)


def fleets(photos, blank):
    """The same photos in one task, and shared out among devices in two ways."""
    classes = photos.classes[: max(DEVICES, len(photos.classes) * 5 // 8)]
    everything = photos.of("train", classes)
    test = photos.of("test", photos.classes)
    truth = np.array([label for _, label in test])
    taught = np.isin(truth, classes)
    print("accuracy, mean score, known lost, untaught rejected")
    for name, tasks in {
        "one task": [everything],
        "each device its own classes": [
            photos.of("train", classes[at::DEVICES]) for at in range(DEVICES)
        ],
        "each device a fifth of every class": [everything[at::DEVICES] for at in range(DEVICES)],
    }.items():
        devices = [copy.copy(blank) for _ in tasks]
        for device, task in zip(devices, tasks, strict=True):
            device.learn(task)
        (fleet := copy.copy(blank)).merge(devices)
        found = fleet.predict([path for path, _ in test])
        right = np.array([each.label for each in found]) == truth
        scores, unknown = np.array([(each.score, each.unknown) for each in found]).T
        shares = [
            each.mean()
            for each in (right[taught], scores[taught], unknown[taught], unknown[~taught])
        ]
        print(f"{name:52}", *(f"{100 * each:6.1f}" for each in shares), flush=True)


def estimates(photos, blank):
    (learner := copy.copy(blank)).learn(photos.of("train", photos.classes))
    info, measured = learner.info(), learner.evaluate(photos.root / "test")
    worst = sorted(measured.per_class, key=measured.per_class.get)[:10]
    ranked = sorted(info.classes, key=info.class_accuracy.get)
    flagged = [measured.per_class[each.label] for each in info.lookalikes]
    print(
        f"estimated {np.mean(list(info.class_accuracy.values())):.1%}, and measured "
        f"{measured.accuracy:.1%}. The twenty that it ranks worst hold "
        f"{len(set(worst) & set(ranked[:20]))} of the ten that are. The classes with a look-alike "
        f"score {sorted(flagged)}",
        flush=True,
    )


def cost(name, *words):
    start, command = time.perf_counter(), [sys.executable, "-m", "everlearn", *map(str, words)]
    peak = subprocess.check_output([sys.executable, "-c", METER, *command], text=True)
    print(f"{name:52}{time.perf_counter() - start:6.2f} s {int(peak):5} MiB", flush=True)


def made_up(card, centre, classes, corrections, seed=0):
    """One task of twenty photos a class, and then so many tasks of one photo."""
    rng = np.random.default_rng(seed)
    means = rng.normal(centre, 0.02, (classes, len(centre))).astype(np.float32)
    names = {f"{seed}.{number}": f"class {number}" for number in range(classes)}
    tasks = [dict.fromkeys(names, 20)] + [
        {f"{seed}.{at % classes}": 1} for at in range(corrections)
    ]
    history, parts = [], []
    for number, images in enumerate(tasks):
        header = next_header(history, f"{number:08x}{seed:08x}")
        facts = {"device": "bench", "epochs": 0, "seed": 0, "seconds": 1.0}
        history.append(TaskEntry(images=images, names={} if number else names, **facts, **header))
        for key, count in images.items():
            noise = 0.02 * rng.standard_normal((count, len(centre)), np.float32)
            _, mean, rows = spread_of(means[int(key.split(".")[1])] + noise, [1] * count)
            by_kind = [rows, rows[:0], rows[:0]]
            summary = Summary.of(count, count - 1, mean, by_kind, rng, exact=False, most_rows=count)
            hashes = rng.integers(2**62, size=(count, 2))
            parts.append(Part([(header["version"], key)], count, hashes, {"head": summary}))
    parts = changes.within_limits(parts, Assignment(history))
    card = replace(card, history=history, version=history[-1].version)
    return with_fitted_heads(Model.of(card, {}, parts, []))


def costs(photos, blank, folder, sizes):
    """On made-up features, as wide as the backbone's."""
    photo = photos.of("test", photos.classes[:1])[0][0]
    card, centre = blank._loaded.card, blank.embed(photo)[0]
    model, copied = folder / "model", folder / "copied"
    for classes, tasks in sizes:
        write_model(model, made_up(card, centre, classes, tasks - 1))
        print(f"{classes} classes and {tasks} tasks: {model.stat().st_size / 1e6:.1f} MB")
        shutil.copy(model, copied)
        cost("  predict", "predict", model, photo)
        cost("  learn one photo", "learn", model, photo, "--label", "class 0")
        print(f"  which makes {model.stat().st_size / 1e6:.1f} MB")
        cost("  info", "info", model)
        cost("  merge two", "merge", folder / f"merged-{classes}-{tasks}", model, copied)
        cost("  undo", "undo", model)

    devices = [folder / f"device{seed}" for seed in range(40)]
    for seed, path in enumerate(devices):
        write_model(path, made_up(card, centre, sizes[0][0], 0, seed))
    for count in (4, 40):
        cost(
            f"merge {count} unrelated models of the first size",
            "merge",
            folder / str(count),
            *devices[:count],
        )


def main():
    trials = {"repairs": repairs, "fleets": fleets, "estimates": estimates}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", choices=[*trials, "costs"])
    parser.add_argument("--size", type=int)
    given = parser.parse_args()
    logging.getLogger("everlearn").setLevel(logging.ERROR)
    photos, blank = Photos(given.data), Learner(size=given.size)
    for name, trial in trials.items():
        if given.only in (None, name):
            trial(photos, blank)
    if given.only in (None, "costs"):
        with TemporaryDirectory() as scratch:
            costs(
                photos,
                blank,
                Path(scratch),
                [(100, 1), (1000, 1), (100, 1000), (100, 10_000), (1000, 10_000)],
            )


if __name__ == "__main__":
    main()
