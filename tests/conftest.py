"""The fixtures that several folders use."""

import logging
import sys
import threading
from functools import cache

import pytest
from helpers.cameras import PASSWORD
from helpers.marks import HAS_TORCH
from helpers.models import KNOWN_ANSWERS, QUICK, answering, write_backbone
from helpers.pictures import COLOURS, scenes, tinted, write_colours
from helpers.precision import WIDE, wide_weights
from safetensors.numpy import load, load_file

from everlearn import Learner
from everlearn.bench.datasets import write_images
from everlearn.cli import app
from everlearn.core import learn as learning
from everlearn.encoders.cache import CACHE_VARIABLE
from everlearn.encoders.weights import load_weights
from everlearn.runtime.machine import median_seconds
from everlearn.video import cameras

# These folders test packages that need torch throughout. Elsewhere, a test says so itself.
collect_ignore = [] if HAS_TORCH else ["bench", "train"]


def pytest_addoption(parser):
    parser.addoption("--faults", type=int, default=8, help="how many kills and failed writes")


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """So that the tests neither use nor push out the graphs of whoever runs them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(CACHE_VARIABLE, str(tmp_path_factory.mktemp("cache")))
        yield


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
def wide(tmp_path_factory):
    """The folder of a small ViT that is wide enough to run in int8 by default."""
    return write_backbone(tmp_path_factory.mktemp("wide"), wide_weights(), model_args=WIDE)


@pytest.fixture
def two_threads(monkeypatch):
    """So that there are lanes on any machine, and no clock has a say in the precision."""
    monkeypatch.setattr("everlearn.runtime.runtime.core_limit", lambda: 2)
    if not HAS_TORCH:
        yield
        return
    import torch

    from everlearn.train import linear

    monkeypatch.setattr(linear, "_slowdown", lambda *works: 1)
    linear.unsupported_reason.cache_clear()
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(threads)
    linear.unsupported_reason.cache_clear()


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
    from everlearn.bench import launchers, probes

    # Each new process would import torch again.
    monkeypatch.setattr(launchers, "in_processes", lambda _, runs: launchers.in_this_process(runs))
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
    """What a learner would save of its trained arrays and its fitted heads."""

    def tensors(learner):
        learner.save(probe := tmp_path / "probe.safetensors")
        saved = load(probe.read_bytes())
        probe.unlink()
        return answering(saved)

    return tensors


@pytest.fixture
def field(tmp_path):
    """Labelled photos of the scenes 0 to 2, for checking a change."""
    for name in range(3):
        write_images(scenes([name], 10, seed=7)[0], tmp_path / "field" / str(name))
    return tmp_path / "field"


@pytest.fixture
def quick(monkeypatch, caplog):
    """Cameras with short waits, and no password in any log."""
    monkeypatch.setenv("no_proxy", "*")
    for name, seconds in {
        "GRACE_SECONDS": 0.3,
        "FIRST_RETRY_SECONDS": 0.05,
        "LONGEST_RETRY_SECONDS": 0.2,
    }.items():
        monkeypatch.setattr(cameras, name, seconds)
    caplog.set_level(logging.DEBUG)
    yield
    assert not any(PASSWORD in each.getMessage() for each in caplog.get_records("call"))


@pytest.fixture
def gate(request, monkeypatch):
    """Holds each task of a service at its first step until it is set, or the task is cancelled."""
    if "model" in request.fixturenames:
        request.getfixturevalue("model")  # which may have to be taught
    gate, learn = threading.Event(), learning.learn_task

    def held(*given, progress, **options):
        def step(*state):
            progress(*state)
            while not gate.wait(0.05):
                progress(*state)

        return learn(*given, progress=step, **options)

    monkeypatch.setattr(learning, "learn_task", held)
    yield gate
    gate.set()
