import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tracemalloc
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load, load_file, save_file

from everlearn import EverlearnError, Learner
from everlearn.bench.digits import write_images
from everlearn.cli import app
from everlearn.encoders.cache import CACHE_VARIABLE
from everlearn.encoders.weights import load_weights
from everlearn.images.decode import decode
from everlearn.images.find import find_labelled
from everlearn.images.sources import as_source
from everlearn.images.views import Views
from everlearn.model.tensor_file import read_checked
from everlearn.recipes.task import Task
from everlearn.runtime.machine import median_seconds
from everlearn.runtime.random import Key

COMMAND = shutil.which("everlearn", path=sysconfig.get_path("scripts"))
COLOURS = {
    "red": (220, 30, 30),
    "green": (30, 200, 30),
    "blue": (30, 30, 220),
    "yellow": (230, 220, 30),
}
QUICK = {"training.epochs": 5, "training.rate": 0.03, "training.batch": 8}
KNOWN_ANSWERS = Path(__file__).parent / "data" / "known_answers.safetensors"

needs_torch = pytest.mark.skipif(not find_spec("torch"), reason="needs torch")
TRAINING_IMPORT = re.compile(r"^(import|from) (torch|sklearn|everlearn\.bench(?!\.digits))", re.M)


def pytest_ignore_collect(collection_path):
    """Where torch is not installed, leave out the files that are all about training."""
    if collection_path.match("test_*.py") and not find_spec("torch"):
        return bool(TRAINING_IMPORT.search(collection_path.read_text("utf-8"))) or None
    return None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """There, also skip a case whose method asks for torch. `test_core.py` says which may not."""
    try:
        return (yield)
    except EverlearnError as error:
        if isinstance(error.__cause__, ModuleNotFoundError) and error.__cause__.name == "torch":
            pytest.skip("needs torch")
        raise


pytest_runtest_setup = pytest_runtest_call


def pytest_addoption(parser):
    parser.addoption("--faults", type=int, default=8, help="how many kills and failed writes")


def write_colours(folder, names, count=8, seed=0):
    """Class folders of noisy plain colours, which any working method can tell apart."""
    rng = np.random.default_rng(seed)
    for name in names:
        (folder / name).mkdir(parents=True)
        for number in range(count):
            pixels = np.clip(rng.normal(COLOURS[name], 20, (40, 48, 3)), 0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(folder / name / f"{number}.png")
    return folder


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def found(root, *given, **options):
    """Each image's path from `root`, and its label."""
    task = find_labelled(*given, **options)
    paths = (image.absolute().relative_to(root).as_posix() for image in task.images)
    return list(zip(paths, task.labels, strict=True))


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


def scenes(classes, count, seed=0, spread=10):
    """As `tinted`, with shapes of each image's own, by which its copies can be told."""
    images, labels = [], []
    for name in classes:
        colour = np.random.default_rng(name).uniform(40, 215, 3)
        rng = np.random.default_rng([seed, name])
        for _ in range(count):
            blots = rng.normal(rng.normal(colour, spread), 20, (8, 8, 3)).clip(0, 255)
            image = Image.fromarray(blots.astype(np.uint8))
            images.append(np.asarray(image.resize((64, 64), Image.Resampling.BICUBIC)))
            labels.append(str(name))
    return images, labels


def scene(name, count, seed=0):
    """Frames from a fixed camera, which differ by its noise alone."""
    frames = np.random.default_rng(seed).normal(scenes([name], 1, 99)[0][0], 3, (count, 64, 64, 3))
    return list(frames.clip(0, 255).astype(np.uint8))


def thumbnails(images):
    return [Image.fromarray(each).resize((48, 48), Image.Resampling.LANCZOS) for each in images]


def picture(width, height):
    noise = np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8)
    return Image.fromarray(noise).resize((width, height), Image.Resampling.BICUBIC)


def seen(image, size=56, **settings):
    """Its test view."""
    return decode(as_source(image), partial(Views(**settings).for_testing, size), size).astype(int)


def everlearn(*words, check=True, **environment):
    done = subprocess.run(
        [COMMAND, *map(str, words)], capture_output=True, text=True, env=os.environ | environment
    )
    assert not check or done.returncode == 0, done.stderr
    return done


def failing(error):
    def fail(*given, **named):
        raise error

    return fail


def task_of(number, classes=(0, 1), known=0):
    return Task(Key(0, number), list(classes), known)


def same(first, second):
    return first.keys() == second.keys() and all(np.array_equal(first[n], second[n]) for n in first)


def contents(path):
    """Of a model file, whose header comes in another order each time that it is written."""
    metadata, arrays = read_checked(path)
    return metadata, {name: array.tobytes() for name, array in arrays.items()}


def traced_peak_bytes(work):
    """Of Python's objects and NumPy's arrays.

    The lesser of two runs counts. Now and then Python rebuilds its table of interned strings, which
    takes megabytes, and the moment depends on everything that the process has done before.
    """
    peaks = []
    for _ in range(2):
        tracemalloc.start()
        try:
            work()
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    return min(peaks)


def write_backbone(folder, tensors, **config):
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


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """So that the tests neither use nor push out the graphs of whoever runs them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(CACHE_VARIABLE, str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def known():
    return pytest.importorskip("safetensors.torch").load_file(KNOWN_ANSWERS)


@pytest.fixture(scope="session")
def weights():
    """Of a miniature ViT, in timm's names."""
    arrays = load_file(KNOWN_ANSWERS)
    return {name[4:]: array for name, array in arrays.items() if name.startswith("vit.")}


@pytest.fixture(scope="session")
def torch_weights(weights):
    torch = pytest.importorskip("torch")
    return {name: torch.tensor(array) for name, array in weights.items()}


@pytest.fixture(scope="session")
def backbone(weights, tmp_path_factory):
    """The folder of a miniature ViT."""
    return write_backbone(tmp_path_factory.mktemp("backbone"), weights)


@pytest.fixture(scope="session")
def vit(backbone):
    return pytest.importorskip("everlearn.train.vit").ViT.of(load_weights(str(backbone)))


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    root = tmp_path_factory.mktemp("photos")
    write_colours(root / "first", ["red", "green"])
    write_colours(root / "second", ["blue", "yellow"], seed=1)
    write_colours(root / "test", COLOURS, count=4, seed=2)
    return root


@pytest.fixture(scope="session")
def data_set(tmp_path_factory):
    """Five classes, c0 to c4, with five training and two test images each."""
    root = tmp_path_factory.mktemp("data")
    for split, count in (("train", 5), ("test", 2)):
        for number in range(5):
            write_images(tinted([number], count, count, 25)[0], root / split / f"c{number}")
    return root


@pytest.fixture
def light_runs(monkeypatch):
    """Runs of `bench` stay in this process, and time one prediction only."""
    from everlearn.bench import launching, probes

    # Each new process would import torch again.
    monkeypatch.setattr(launching, "in_processes", lambda _, runs: launching.in_this_process(runs))
    # Timing its predictions well would be a third of a miniature run.
    monkeypatch.setattr(probes, "median_seconds", lambda *given, **_: median_seconds(*given[:2], 1))


@pytest.fixture
def one_thread():
    """For many tiny runs, whose threads would only wait for the other worker's."""
    torch = pytest.importorskip("torch")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def taught_once(backbone, photos, tmp_path_factory):
    @cache
    def file_of(method):
        learner = Learner(backbone, method=method, settings=QUICK)
        learner.learn(photos / "first")
        path = tmp_path_factory.mktemp("taught") / "model.safetensors"
        learner.save(path)
        return path.read_bytes()

    return file_of


@pytest.fixture
def model(taught_once, tmp_path):
    """A model file of the default method that knows green and red."""
    (path := tmp_path / "model.safetensors").write_bytes(taught_once("auto"))
    return path


@pytest.fixture
def cps_model(taught_once, tmp_path):
    """The same by `cps`, for the tests of what only training does."""
    pytest.importorskip("torch")
    (path := tmp_path / "cps.safetensors").write_bytes(taught_once("cps"))
    return path


@pytest.fixture
def run(monkeypatch, capsys):
    """The command in this process: its status, stdout and stderr."""

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["everlearn", *map(str, words)])
        return app.run(), *capsys.readouterr()

    return run


@pytest.fixture
def tensors_of(tmp_path):
    """What a learner would save, its undo copy aside."""

    def tensors(learner):
        learner.save(probe := tmp_path / "probe.safetensors")
        saved = load(probe.read_bytes())
        probe.unlink()
        return {name: tensor for name, tensor in saved.items() if not name.startswith("undo.")}

    return tensors
