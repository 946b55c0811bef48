"""Miniature backbones and models, and comparing what they hold."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from everlearn import Learner
from everlearn.model.arrays import without
from everlearn.model.tensor_file import read_checked
from everlearn.recipes.task import Task
from everlearn.runtime.random import Key
from helpers.features import evidence_of
from helpers.paths import DATA
from helpers.pictures import scenes

QUICK = {"training.epochs": 5, "training.rate": 0.03, "training.batch": 8}
KNOWN_ANSWERS = DATA / "known_answers.safetensors"


def write_backbone(folder, tensors, **config):
    """A backbone's folder in timm's layout."""
    folder.mkdir(exist_ok=True)
    arrays = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
    save_file(arrays, folder / "model.safetensors")
    usual = {
        "architecture": "vit_tiny_patch16_224",
        "model_args": {"num_heads": 2},
        "pretrained_cfg": {"mean": [0.5] * 3, "std": [0.5] * 3},
    }
    (folder / "config.json").write_text(json.dumps(usual | config))
    return folder


def task_of(number, classes=(0, 1), known=0):
    return Task(Key(0, number), list(classes), known)


def same(first, second):
    """Whether two dictionaries hold equal arrays under the same names."""
    return first.keys() == second.keys() and all(np.array_equal(first[n], second[n]) for n in first)


def contents(path):
    """A model file's metadata and arrays. Its bytes would not do, as its header's order varies."""
    metadata, arrays = read_checked(path)
    return metadata, {name: array.tobytes() for name, array in arrays.items()}


def taught(backbone, classes, seed=0, count=6, **options):
    """A learner that has learned `count` scenes of each class."""
    (learner := Learner(backbone, **options)).learn(*scenes(classes, count, seed))
    return learner


def saved(learner, path):
    learner.save(path)
    return path


def answering(arrays):
    """Those of a model file's arrays that its answers come from."""
    return without(arrays, "undo.", "log", "parts.", "inherited.", "fitted.fingerprint")


def moments_in(learner):
    return evidence_of(learner._loaded.model).moments()


def assert_same_moments(first, second):
    order = [second.classes.index(name) for name in first.classes]
    ours, theirs = moments_in(first), moments_in(second)
    assert len(order) == len(second.classes)
    assert ours.counts == pytest.approx(theirs.counts[order], abs=1e-4)
    assert ours.means == pytest.approx(theirs.means[order], abs=1e-5)
    assert np.abs(ours.scatter - theirs.scatter).max() < 1e-4 * theirs.scatter.max()
