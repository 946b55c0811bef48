"""A fleet against one learner, and what merging and a long history cost.

    python benchmarks/fleet.py grocery

The folder has `train/`, `test/` and `order.txt`, which lists its classes.
"""

import argparse
import copy
import logging
import subprocess
import sys
import time
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from field import Photos

from everlearn import Learner
from everlearn.model.file_format import write_model
from everlearn.model.history import next_header
from everlearn.model.model import Model

DEVICES, ROUNDS = 5, 10
FACTS = {"epochs": 0, "seed": 0, "seconds": 1.0, "held_out_accuracy": 1.0, "prompts": None}
# A child's peak is never less than its parent's, so a small process starts the command.
METER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, capture_output=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss // 1024)
"""


def compare(name, photos, blank, rounds):
    """Each round is a task for each device. The last device misses the second round."""
    alone, fleet, devices = copy.copy(blank), copy.copy(blank), [copy.copy(blank)] * DEVICES
    for number, tasks in enumerate(rounds):
        devices = list(map(copy.copy, devices))
        for device, task in zip(devices, tasks, strict=True):
            device.learn(task)
            alone.learn(task)
        heard = DEVICES - (number == 1 and len(rounds) > 2)
        fleet.merge(devices[:heard])
        devices[:heard] = [fleet] * heard
    ours, theirs = (each._loaded.model.arrays["head.scatter"] for each in (fleet, alone))
    test = photos.of("test", photos.classes)
    taught = np.array([label in alone.classes for _, label in test])
    found = [each.predict([path for path, _ in test]) for each in (fleet, alone)]
    labels = np.array([[at.label for at in each] for each in found])[:, taught]
    unknown = 100 * np.array([[at.unknown for at in each] for each in found])
    right = 100 * (labels == np.array([label for _, label in test])[taught]).mean(axis=1)
    sure = [100 * np.array([at.score for at in each])[taught].mean() for each in found]
    print(
        f"{name}: scatter within {np.abs(ours - theirs).max() / theirs.max():.0e}, "
        f"{100 * (labels[0] == labels[1]).mean():.1f}% the same answers. Merged and alone: "
        f"accuracy {right.round(1)}, mean score {np.round(sure, 1)}, "
        f"known lost {unknown[:, taught].mean(axis=1).round(1)}, "
        f"untaught rejected {unknown[:, ~taught].mean(axis=1).round(1)}",
        flush=True,
    )


def fleets(photos, blank):
    classes = photos.classes[: max(DEVICES, len(photos.classes) * 5 // 8)]
    sites = [photos.of("train", classes[at::DEVICES]) for at in range(DEVICES)]
    compare("each site its own classes", photos, blank, [sites])
    everything = photos.of("train", classes)
    shared = [everything[at::DEVICES] for at in range(DEVICES)]
    compare("each site a fifth of every class", photos, blank, [shared])
    cuts = np.linspace(0, len(everything), DEVICES * ROUNDS + 1).astype(int)
    tasks = [everything[start:end] for start, end in pairwise(cuts)]
    compare("ten rounds", photos, blank, [tasks[at::ROUNDS] for at in range(ROUNDS)])


def cost(name, *words):
    start, command = time.perf_counter(), [sys.executable, "-m", "everlearn", *map(str, words)]
    peak = subprocess.check_output([sys.executable, "-c", METER, *command], text=True)
    print(f"{name:52}{time.perf_counter() - start:6.2f} s {int(peak):5} MiB", flush=True)


def costs(photos, blank, folder):
    """On made-up means, under a real scatter."""
    (learner := copy.copy(blank)).learn(photos.of("train", photos.classes[:2]))
    real, rng = learner._loaded.model, np.random.default_rng(0)
    empty, names = blank._loaded.model, [f"class {number}" for number in range(1000)]

    def thousand():
        means = rng.normal(
            real.arrays["head.means"][0], 0.02, (1000, len(real.arrays["head.scatter"]))
        )
        rows = {at: real.arrays[at][[0] * 1000] for at in ("head.counts", "head.distances")}
        arrays = {**real.arrays, **rows, "head.means": means.astype(np.float32)}
        del arrays["taught.hashes"]
        return empty.taught(empty.card, arrays, dict.fromkeys(names, 20), **FACTS)

    paths = [folder / f"{number}.safetensors" for number in range(40)]
    for path in paths:
        write_model(path, replace(thousand(), undo=None))
    print(f"a model of 1,000 classes is {paths[0].stat().st_size / 2**20:.0f} MiB")
    cost("info", "info", paths[0])
    for count in (3, 40):
        cost(f"merge {count} models", "merge", folder / f"{count}-merged", *paths[:count])

    model, long, photo = thousand(), folder / "long", photos.of("test", photos.classes[:1])[0][0]
    card = model.card
    for number in range(10_000 - 1):
        stamp, some = next_header(card.history, f"{number:016x}"), names[number % 990 :][:10]
        card = card.taught(stamp, dict.fromkeys(some, 20), **FACTS)
    write_model(long, Model(card, model.arrays))
    for name, path in (("1 task", paths[0]), ("10,000 tasks", long)):
        cost(f"{name}: predict", "predict", path, photo)
        cost(f"{name}: learn", "learn", path, photo, "--label", "new")
        cost(f"{name}: rename", "rename", path, "new", "newer")
        cost(f"{name}: info", "info", path)
        cost(f"{name}: merge", "merge", f"{path}-merged", path, paths[1])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", choices=["fleets", "costs"])
    arguments = parser.parse_args()
    logging.getLogger("everlearn").setLevel(logging.ERROR)
    if arguments.only != "costs":
        fleets(Photos(arguments.data), Learner())
    if arguments.only != "fleets":
        with TemporaryDirectory() as scratch:
            costs(Photos(arguments.data), Learner(), Path(scratch))
