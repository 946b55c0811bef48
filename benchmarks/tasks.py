"""Teach a data set in equal tasks, and print a line of JSON for each seed.

DATA holds `train/<class>/`, a split to score such as `test/<class>/`, and `order.txt` with the
class order. `everlearn learn` and `eval` give the same figures; this only saves starting them.
"""

import argparse
import json
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from everlearn import Learner


def labelled(split, classes):
    files = [file for name in classes for file in sorted((split / name).glob("*"))]
    return files, [file.parent.name for file in files]


def accuracy(learner, tests):
    results = list(map(learner.evaluate, tests))
    right = sum(result.accuracy * result.images for result in results)
    return round(right / sum(result.images for result in results), 4)


def run(args, seed):
    settings = dict(pair.split("=") for pair in args.set)
    learner = Learner(
        method=args.method, size=args.size, settings=settings, precision=args.precision
    )
    reports = []
    orders = {data: (data / "order.txt").read_text("utf-8").split() for data in args.data}
    for (data, order), tasks in zip(orders.items(), args.tasks, strict=True):
        for classes in np.array_split(order, tasks):
            task = labelled(data / "train", classes)
            reports.append(learner.learn(task, epochs=args.epochs, seed=seed))
    tests = [labelled(data / args.split, order) for data, order in orders.items()]
    accuracies = {"accuracy": accuracy(learner, tests)}
    if args.also_score_in:
        with TemporaryDirectory() as folder:
            learner.save(path := Path(folder) / "model")
            other = Learner.load(path, precision=args.also_score_in)
        accuracies[f"accuracy in {args.also_score_in}"] = accuracy(other, tests)
    return {
        "seed": seed,
        **accuracies,
        "seconds": round(sum(report.seconds for report in reports), 1),
        "images": sum(report.images for report in reports),
        "peak_memory_bytes": reports[-1].peak_memory_bytes,
        "prompts": [report.prompts for report in reports if report.prompts],
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="+", help="several are taught one after another")
    parser.add_argument("--tasks", type=int, nargs="+", default=[10], help="for each DATA")
    parser.add_argument("--split", default="test")
    parser.add_argument("--method", default="auto")
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--precision", default="float32")
    parser.add_argument("--also-score-in", metavar="PRECISION")
    parser.add_argument("--set", action="append", default=[], metavar="NAME=VALUE")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args()
    for each in arguments.seeds:
        print(json.dumps(run(arguments, each)), flush=True)
