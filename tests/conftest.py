import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load, load_file, save_file

from everlearn import Learner
from everlearn.backbone.load import load_backbone

COLOURS = {
    "red": (220, 30, 30),
    "green": (30, 200, 30),
    "blue": (30, 30, 220),
    "yellow": (230, 220, 30),
}
QUICK = {"training.epochs": 5, "training.rate": 0.03, "training.batch": 8}


def write_colours(folder, names, count=8, seed=0):
    """Class folders of noisy plain colours, which any working method can tell apart."""
    rng = np.random.default_rng(seed)
    for name in names:
        (folder / name).mkdir(parents=True)
        for number in range(count):
            pixels = np.clip(rng.normal(COLOURS[name], 20, (40, 48, 3)), 0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(folder / name / f"{number}.png")
    return folder


def tinted(classes, count, seed=0, spread=10):
    """Images and labels. Each class is a colour of its own, and each image strays from it."""
    rng, images, labels = np.random.default_rng(seed), [], []
    for name in classes:
        colour = np.random.default_rng(name).uniform(40, 215, 3)
        for _ in range(count):
            pixels = rng.normal(rng.normal(colour, spread), 10, (32, 32, 3))
            images.append(np.clip(pixels, 0, 255).astype(np.uint8))
            labels.append(str(name))
    return images, labels


def same(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[n], second[n]) for n in first)


def write_backbone(folder, tensors, **config):
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    usual = {
        "architecture": "vit_tiny_patch16_224",
        "model_args": {"num_heads": 2},
        "pretrained_cfg": {"mean": [0.5] * 3, "std": [0.5] * 3},
    }
    (folder / "config.json").write_text(json.dumps(usual | config))
    return folder


@pytest.fixture(scope="session")
def known():
    return load_file(Path(__file__).parent / "data" / "known_answers.safetensors")


@pytest.fixture(scope="session")
def weights(known):
    return {name[4:]: tensor for name, tensor in known.items() if name.startswith("vit.")}


@pytest.fixture(scope="session")
def backbone(weights, tmp_path_factory):
    """The folder of a miniature ViT."""
    return write_backbone(tmp_path_factory.mktemp("backbone"), weights)


@pytest.fixture(scope="session")
def vit(backbone):
    return load_backbone(str(backbone)).vit


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    root = tmp_path_factory.mktemp("photos")
    write_colours(root / "first", ["red", "green"])
    write_colours(root / "second", ["blue", "yellow"], seed=1)
    write_colours(root / "test", COLOURS, count=4, seed=2)
    return root


@pytest.fixture(scope="session")
def taught_once(backbone, photos, tmp_path_factory):
    learner = Learner(backbone, method="cps", settings=QUICK)
    learner.learn(photos / "first")
    path = tmp_path_factory.mktemp("taught") / "model.safetensors"
    learner.save(path)
    return path.read_bytes()


@pytest.fixture
def model(taught_once, tmp_path):
    """A model file that knows green and red."""
    path = tmp_path / "model.safetensors"
    path.write_bytes(taught_once)
    return path


@pytest.fixture
def tensors_of(tmp_path):
    """What a learner would save, its undo copy aside."""

    def tensors(learner):
        learner.save(tmp_path / "probe.safetensors")
        saved = load((tmp_path / "probe.safetensors").read_bytes())
        return {name: tensor for name, tensor in saved.items() if not name.startswith("undo.")}

    return tensors
