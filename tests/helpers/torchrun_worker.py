"""A script that learns the same tasks alone or under torchrun, and saves each process's result."""

import contextlib
import sys
from pathlib import Path

import torch

from everlearn import EverlearnError, Learner
from everlearn.cli import app
from everlearn.runtime.processes import rank
from everlearn.train.optimisers import Optimiser
from helpers.pictures import tinted

# 17 images in batches of 8 leave one process with no share of the last batch.
SMALL = {"training.epochs": 3, "training.batch": 8}
CASES = {
    "cps": {"prompts.orthogonality": 0.1},
    "os-prompt++": {},
    "l2p": {},
    "er": {},
    "slda": {},
    "ranpac": {"head.width": 16},
    "coda": {"training.prompt_share": 0.4, "training.reused_views": 1},
    "auto": {"prompts": "shared"},
}


def learn_all(backbone):
    found, step = {}, Optimiser.step

    def watched(optimiser, weights, rate):
        gradients.append(torch.cat([weight.grad.flatten() for weight in weights]))
        step(optimiser, weights, rate)

    Optimiser.step = watched
    try:
        for method, settings in CASES.items():
            # Adam would turn the rounding of a gradient near zero into a whole step.
            settings = SMALL | {"optimiser": "sgd"} | settings
            gradients, count = [], 70 if method in ("auto", "slda") else 9
            learner = Learner(backbone, method=method, settings=settings, device="cpu")
            for first in (0, 2):
                images, labels = tinted([first, first + 1], count, spread=45)
                learner.learn(images[1:], labels[1:])
            arrays = learner._loaded.model.arrays
            found[method] = gradients, {name: torch.tensor(arrays[name]) for name in arrays}
    finally:
        Optimiser.step = step
    return found


if __name__ == "__main__":
    backbone, data, out = map(Path, sys.argv[1:])
    found = learn_all(backbone)
    try:
        Learner(backbone, device="cpu").learn(tinted([0, 1], 2, seed=rank()))
    except EverlearnError as error:
        found["refusal"] = str(error)
    torch.save(found, out / f"{rank()}.pt")
    quick = ["--backbone", backbone, "--method", "cps", "--epochs", 3, "--device", "cpu", "--json"]
    with (out / f"{rank()}.txt").open("w") as said, contextlib.redirect_stdout(said):
        for words in (["learn", out / "model", data / "train"], ["bench", data, "--out", out]):
            sys.argv = ["everlearn", *map(str, words + quick)]
            assert app.run() == 0
