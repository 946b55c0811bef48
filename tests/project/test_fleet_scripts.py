"""The nightly and rollback scripts of `docs/fleet.md`, run on folders that stand for devices."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers.commands import COMMAND
from helpers.manual import blocks
from helpers.pictures import scenes

from everlearn import Learner
from everlearn.bench.datasets import write_images


class Fleet:
    """The scripts of the docs, on a hub in the working folder. A device is a folder in it."""

    def __init__(self, backbone):
        self.backbone = backbone
        # As cron and sshd give it, with no environment activated.
        bare = os.pathsep.join([os.defpath, str(Path(shutil.which("rsync")).parent)])
        ssh = f'#!/bin/sh\ncd "$1" || exit 255\nshift\nPATH={bare} exec sh -c "$*"'
        nightly, rollback = (at for at in blocks("docs/fleet.md", "sh") if at.startswith("#!"))
        for name, text in (("nightly", nightly), ("rollback", rollback), ("ssh", ssh)):
            Path(name).write_text(text)
            Path(name).chmod(0o755)
        self.environment = os.environ | {"PATH": os.pathsep.join([str(Path.cwd()), bare])}
        self.environment.pop("RSYNC_RSH", None)
        self.models = {name: Path(name, "shop.safetensors") for name in ("north", "south")}
        for folder in (".", *self.models):
            Path(folder, ".venv/bin").mkdir(parents=True)
            Path(folder, ".venv/bin/everlearn").symlink_to(COMMAND)
        Path(".venv/bin/python").symlink_to(sys.executable)

    def run(self, *words, devices=("north", "south")):
        return subprocess.run(
            [*words, *devices], capture_output=True, text=True, env=self.environment
        )

    def teach(self, name, classes, seed, label=None):
        model = self.models[name]
        learner = Learner.load(model) if model.exists() else Learner(self.backbone)
        images, labels = scenes(classes, 20, seed)
        learner.learn(images, label or labels, save_to=model)

    def photos(self):
        return [Learner.load(path).info().images for path in self.models.values()]


@pytest.fixture
def fleet(backbone, tmp_path, monkeypatch):
    """North knows 0 and 1, and south knows 1 and 2."""
    if not shutil.which("rsync"):
        pytest.skip("needs rsync")
    monkeypatch.chdir(tmp_path)
    for name in range(3):  # well within the limits, so that only a slip fails the check
        write_images(scenes([name], 10, seed=7, spread=4)[0], tmp_path / "field" / str(name))
    fleet = Fleet(backbone)
    fleet.teach("north", [0, 1], 1)
    fleet.teach("south", [1, 2], 2)
    return fleet


def test_the_nightly_round_of_the_docs(fleet):
    assert (done := fleet.run("nightly")).returncode == 0, done.stderr
    assert fleet.photos() == [{"0": 20, "1": 40, "2": 20}] * 2

    fleet.teach("north", [0], 3)
    fleet.teach("south", [2], 4)
    Path("south").rename("away")
    done = fleet.run("nightly")
    assert (done.returncode, "south is away" in done.stdout) == (0, True)
    Path("away").rename("south")
    fleet.teach("south", [2], 5)
    assert (done := fleet.run("nightly")).returncode == 0, done.stderr
    good = shutil.copy(max(Path("rounds").glob("[0-9]*")), "good")
    assert fleet.photos() == [{"0": 40, "1": 40, "2": 60}] * 2
    versions = {Learner.load(at).version for at in fleet.models.values()}
    assert versions == {Learner.load(good).version}

    fleet.teach("north", [0], 6, "beet")
    fleet.teach("south", [1], 7)
    done = fleet.run("nightly")
    assert (done.returncode, "has unlearned beet" in done.stderr) == (0, True)
    assert fleet.photos() == [{"0": 40, "1": 60, "2": 60}] * 2
    done = fleet.run("rollback", good, devices=["gone", "south"])
    assert (done.returncode, "gone was not rolled back" in done.stdout) == (1, True)
    assert fleet.run("rollback", good).returncode == fleet.run("nightly").returncode == 0
    assert fleet.photos() == [{"0": 40, "1": 40, "2": 60}] * 2


def test_a_model_that_is_a_link_is_updated_and_rolled_back_and_stays_a_link(fleet):
    link, target = fleet.models["north"], Path("my models", "today.safetensors")
    (link.parent / target.parent).mkdir()
    link.rename(link.parent / target)
    link.symlink_to(target)
    assert (done := fleet.run("nightly")).returncode == 0, done.stderr
    merged = [{"0": 20, "1": 40, "2": 20}] * 2
    assert (link.is_symlink(), fleet.photos()) == (True, merged)

    fleet.teach("north", [0], 6, "beet")
    Path("good").symlink_to(max(Path("rounds").glob("[0-9]*")))
    assert (done := fleet.run("rollback", "good")).returncode == 0, done.stderr
    assert (link.is_symlink(), fleet.photos()) == (True, merged)


@pytest.mark.parametrize(
    ("missing", "said"),
    [(".venv/bin/everlearn", "north was not updated"), ("shop.safetensors", "north sent no model")],
)
def test_a_round_fails_if_a_device_is_reached_and_not_updated(missing, said, fleet):
    Path("north", missing).unlink()
    done = fleet.run("nightly")
    assert (done.returncode, said in done.stdout) == (1, True)
    [round_] = Path("rounds").glob("[0-9]*")
    assert Learner.load(fleet.models["south"]).version == Learner.load(round_).version


def test_the_scripts_fail_and_change_nothing_if_there_is_nothing_to_work_on(fleet):
    assert fleet.run("nightly").returncode == 0
    [round_] = Path("rounds").glob("[0-9]*")
    assert fleet.run("nightly", devices=["gone", "lost"]).returncode == 1
    assert fleet.run("rollback", round_, devices=[]).returncode == 2
    assert fleet.run("rollback", "rounds").returncode == 2
    assert list(Path("rounds").glob("[0-9]*")) == [round_]
    assert Path("inbox/north.safetensors").exists()
