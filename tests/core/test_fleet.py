"""Merging, the gate and versions as users meet them. `test_merging.py` has the arithmetic."""

import copy
import json
import os
import shutil
import subprocess
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from helpers.commands import COMMAND
from helpers.faults import traced_peak_bytes
from helpers.manual import blocks
from helpers.marks import needs_torch
from helpers.models import QUICK, contents
from helpers.pictures import scenes, tinted, write_colours
from helpers.stored import FORMAT_1, weights_of

from everlearn import CheckFailed, EverlearnError, Learner, Predictor
from everlearn.bench.datasets import write_images
from everlearn.model.file_format import ModelFiles


def taught(backbone, classes, seed=0, count=6, **options):
    (learner := Learner(backbone, **options)).learn(*scenes(classes, count, seed))
    return learner


def saved(learner, path):
    learner.save(path)
    return path


def assert_same_moments(first, second):
    order = [second.classes.index(name) for name in first.classes]
    ours, theirs = (each._loaded.model.arrays for each in (first, second))
    assert len(order) == len(second.classes)
    assert ours["head.counts"] == pytest.approx(theirs["head.counts"][order], abs=1e-4)
    assert ours["head.means"] == pytest.approx(theirs["head.means"][order], abs=1e-5)
    scatter = theirs["head.scatter"]
    assert np.abs(ours["head.scatter"] - scatter).max() < 1e-4 * scatter.max()


@pytest.mark.parametrize("method", ["auto", "slda", "ncm"])
def test_ten_rounds_on_five_devices_give_what_one_learner_makes(method, backbone, tmp_path, run):
    alone = Learner(backbone, method=method)
    paths = [saved(alone, tmp_path / f"device{at}") for at in range(5)]
    for number in range(10):
        for at, path in enumerate(paths):
            task = scenes([(number + at) % 12, 12 + at], 4, seed=5 * number + at)
            Learner.load(path).learn(*task, save_to=path)
            alone.learn(*task)
        heard = paths[:4] if number in (3, 4) else paths
        out = tmp_path / f"round{number}"
        assert run("merge", out, *heard)[0] == 0
        for path in heard:
            shutil.copy(out, path)
    fleet = Learner.load(out)
    assert_same_moments(fleet, alone)
    assert (fleet.info().tasks, fleet.info().images) == (50, alone.info().images)
    ours, theirs = (each.predict(scenes(range(24), 10, seed=99)[0]) for each in (fleet, alone))
    assert np.mean([a.label == b.label for a, b in zip(ours, theirs, strict=True)]) >= 0.97
    assert np.mean([at.unknown for at in ours]) == pytest.approx(
        np.mean([at.unknown for at in theirs]), abs=0.03
    )


def test_the_command_needs_no_backbone_and_changes_no_input(backbone, tmp_path, run):
    own = shutil.copytree(backbone, tmp_path / "weights")
    paths = [saved(taught(own, [at, 9], at), tmp_path / f"m{at}") for at in range(2)]
    before = [path.read_bytes() for path in paths]
    shutil.rmtree(own)
    status, said, _ = run("merge", out := tmp_path / "out", *paths, "--json")
    assert (status, [path.read_bytes() for path in paths]) == (0, before)
    assert json.loads(said) == json.loads(run("info", out, "--json")[1]) | {"check": None}
    assert json.loads(said)["images"] == {"0": 6, "9": 12, "1": 6}
    metadata, arrays = contents(out)
    assert [name for name in (*metadata, *arrays) if "undo" in name or "base" in name] == []
    assert "never changes" in run("merge", paths[0], *paths)[2]


def test_out_is_replaced_only_if_it_loses_nothing(backbone, tmp_path, run):
    left = (0, 0, 0.5, 1)
    own = saved(taught(backbone, [0], region=left), tmp_path / "own")
    other, fleet = saved(taught(backbone, [1]), tmp_path / "other"), tmp_path / "fleet"
    before = own.read_bytes()
    status, _, noted = run("merge", own, other)
    assert (status, "would be lost" in noted, own.read_bytes()) == (1, True, before)
    assert "different regions" in run("merge", fleet, own, other)[2]
    assert run("merge", fleet, other, own)[0] == run("merge", own, fleet)[0] == 0
    device, hub = Learner.load(own).info(), Learner.load(fleet).info()
    assert (device.version, device.region, hub.region) == (hub.version, left, None)
    (notes := tmp_path / "notes").write_text("mine")
    assert (run("merge", notes, own)[0], notes.read_text()) == (1, "mine")


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"size": 16}, "size: 32 and 16"),
        ({"method": "slda"}, "method: auto and slda"),
        ({"settings": {"head.features": "class"}}, "features: class token \\+"),
        ({"settings": {"images.test": "centre"}}, "images.test: whole and centre"),
        pytest.param({"method": "cps", "settings": QUICK}, "method cps", marks=needs_torch),
        pytest.param(
            {"method": "ranpac", "settings": {"head.width": 50}}, "method ranpac", marks=needs_torch
        ),
    ],
)
def test_what_differs_is_named(backbone, options, named):
    learner = taught(backbone, [0, 1])
    with pytest.raises(EverlearnError, match=named):
        learner.merge(taught(backbone, [2, 3], **options))
    assert learner.classes == ["0", "1"]


def test_another_backbone_is_named(backbone):
    with pytest.raises(EverlearnError, match=r"differ in backbone.*dinov2"):
        taught(backbone, [0]).merge(taught(FORMAT_1.parent / "dinov2", [1]))


def stored(name, backbone):
    return Learner.load(FORMAT_1 / f"{name}.safetensors", backbone=weights_of(name, backbone))


@pytest.mark.parametrize("name", ["slda", "ncm", "auto-dropped", "auto-not-needed", "auto-too-few"])
def test_copies_of_a_model_of_format_1_learn_apart_and_merge(name, backbone):
    first, second, alone = (stored(name, backbone) for _ in range(3))
    for learner, task in ((first, scenes([1, 5], 4)), (second, scenes([5, 6], 4, seed=1))):
        learner.learn(*task)
        alone.learn(*task)
    first.merge(second)
    assert first.info().images == alone.info().images
    assert first._loaded.model.arrays["head.images"] == pytest.approx(
        float(alone._loaded.model.arrays["head.images"])
    )


def test_models_of_format_1_merge_with_their_like_and_keep_a_threshold(backbone):
    first, second = stored("auto-dropped", backbone), stored("auto-not-needed", backbone)
    images = sum(first.info().images.values()) + sum(second.info().images.values())
    first.merge(second)
    assert sum(first.info().images.values()) == images
    assert 0 < first._loaded.method.classifier.head.threshold < 1


def test_prompts_merge_only_with_the_very_same(backbone):
    first = stored("auto-kept", backbone)
    second, alone = copy.copy(first), copy.copy(first)
    for learner, task in ((first, scenes([7], 1)), (second, scenes([8], 1))):
        assert learner.learn(*task).prompts == alone.learn(*task).prompts == "kept"
    first.merge(second)
    images = scenes([7, 8], 3, seed=1)[0]
    assert first.embed(images) == pytest.approx(alone.embed(images))
    assert [at.label for at in first.predict(images)] == [at.label for at in alone.predict(images)]
    for other in ("auto-later-share", "auto-dropped"):
        with pytest.raises(EverlearnError, match="differ in their trained prompts"):
            first.merge(FORMAT_1 / f"{other}.safetensors")


def test_photos_taught_on_two_devices_are_not_counted_twice_in_silence(backbone, caplog):
    first, second = taught(backbone, [0, 1]), taught(backbone, [1, 2])
    first.merge(second)
    assert "6 image(s) of '1' were taught to several" in caplog.text
    assert first.learn(*scenes([0, 1, 2], 6)).images == 0
    assert "under two names" not in caplog.text
    (third := Learner(backbone)).learn(scenes([2], 4)[0], "two")
    first.merge(third)
    assert "4 image(s) were taught to these models under two names" in caplog.text


def test_the_same_task_with_the_same_result_is_a_shared_past(backbone):
    first, second = taught(backbone, [0, 1]), taught(backbone, [0, 1])
    second.learn(*scenes([2], 6))
    first.merge(second)
    assert first.info().images == {"0": 6, "1": 6, "2": 6}


def test_the_latest_calibration_holds(backbone):
    learners = [taught(backbone, [0, 1], seed) for seed in range(3)]
    for learner, rate in zip(learners, (0.1, 0.2), strict=False):
        learner.calibrate(*scenes([0, 1], 10, seed=9), rate=rate)
    learners[2].merge(learners[:2])
    assert learners[2]._loaded.model.arrays["head.unknown_rate"] == pytest.approx(0.2)


def test_forty_models_take_the_memory_of_three(backbone, tmp_path, run):
    task = tinted(range(200), 1)
    paths = [saved(taught(backbone, [at], count=1), tmp_path / f"m{at}") for at in range(40)]
    (big := Learner(backbone)).learn(*task)
    big.merge(paths[0])
    for at, path in enumerate(paths):
        (own := copy.copy(big)).learn(*scenes([at], 2, seed=1))
        own.save(path, overwrite=True)

    def merge(count):
        assert run("merge", tmp_path / "out", *paths[:count])[0] == 0
        (tmp_path / "out").unlink()

    three, forty = (traced_peak_bytes(partial(merge, count)) for count in (3, 40))
    assert forty < three + 2 * paths[0].stat().st_size


def test_joining_by_the_command_is_teaching_under_one_name(backbone, tmp_path, run):
    split, whole = taught(backbone, [0, 1]), taught(backbone, [0, 1])
    images = scenes([1], 6, seed=1)[0]
    split.learn(images, "one")
    whole.learn(images, "1")
    path = saved(split, tmp_path / "model")
    assert run("rename", path, "one", "1")[0] == run("rename", path, "one", "2", "--merge")[0] == 1
    assert run("rename", path, "one", "1", "--merge")[0] == 0
    assert_same_moments(joined := Learner.load(path), whole)
    assert (joined.undo(), joined.version) == ("joining one to 1", split.version)


def test_joining_counts_no_photo_twice_in_silence(backbone, caplog):
    learner, images = taught(backbone, [0]), scenes([0], 8)[0]
    learner.learn(images[:6], "all again")
    learner.learn(images[4:], "some again")
    with pytest.raises(EverlearnError, match="Forget 'all again' instead"):
        learner.rename("all again", "0", merge=True)
    learner.rename("some again", "0", merge=True)
    assert "2 image(s) were taught under both names" in caplog.text


def test_only_statistics_can_be_joined(cps_model):
    with pytest.raises(EverlearnError, match="Joining two classes needs class statistics"):
        Learner.load(cps_model).rename("red", "green", merge=True)


@pytest.fixture
def field(tmp_path):
    for name in range(3):
        write_images(scenes([name], 10, seed=7)[0], tmp_path / "field" / str(name))
    return tmp_path / "field"


def test_a_mislabelled_task_is_kept_out(backbone, field, tmp_path, run):
    path = saved(taught(backbone, [0, 1]), tmp_path / "model")
    write_images(scenes([0], 12, seed=3)[0], wrong := tmp_path / "wrong" / "beet")
    before, words = path.read_bytes(), ["learn", path, wrong.parent, "--check", field]
    status, said, noted = run(*words, "--json")
    check = json.loads(said)["check"]
    assert (status, path.read_bytes(), "suffered are '0'" in noted) == (1, before, True)
    assert "undo" not in noted
    assert (check["passed"], check["images"], check["accuracy_before"]) == (False, 20, 1)
    assert check["suffered"][0]["accuracy_after"] < 0.9
    assert run(*words, "--max-drop", 0.9)[0] == 0
    assert "beet" in Learner.load(path).classes


@pytest.mark.parametrize("method", ["auto", "ranpac"])
def test_check_images_that_are_taught_do_not_count(method, backbone, field):
    settings = {"head.width": 200} if method == "ranpac" else {}
    learner = taught(backbone, [0, 1], method=method, settings=settings)
    few = sorted((field / "1").iterdir())[:4]
    check = learner.learn(few, "other", check=field, max_drop=0.99).check
    assert (check.passed, check.images, check.taught) == (True, 16, 4)
    with pytest.raises(EverlearnError, match="Every check image"):
        learner.learn(field, check=field)


def test_a_rise_of_the_unknown_share_fails_too(backbone, field):
    learner, other = taught(backbone, [0, 1]), taught(backbone, [0, 1], seed=1)
    other.calibrate(*scenes([0, 1], 10, seed=9), rate=0.8)
    with pytest.raises(CheckFailed) as failure:
        learner.merge(other, check=field)
    check = failure.value.check
    assert (check.accuracy_after, learner.info().tasks) == (1, 1)
    assert check.unknown_after > check.unknown_before + 0.2


def test_a_merge_is_checked_for_every_model_in_any_order(backbone, field, tmp_path, run):
    (bad := Learner(backbone)).learn(scenes([0], 12, seed=3)[0], "beet")
    bad, out = saved(bad, tmp_path / "bad"), tmp_path / "out"
    good = saved(taught(backbone, [0, 1]), tmp_path / "good")
    for models in ((good, bad), (bad, good)):
        status, _, noted = run("merge", out, *models, "--check", field)
        assert (status, out.exists(), "suffered are '0'" in noted) == (1, False, True)
    third = saved(taught(backbone, [2]), tmp_path / "third")
    assert run("merge", out, good, third, "--check", field, "--max-drop", 0.3)[0] == 0


def test_a_rename_takes_no_class_out_of_the_check(backbone, field):
    learner = taught(backbone, [0, 1])
    learner.rename("0", "zero")
    with pytest.raises(CheckFailed, match="suffered are 'zero'"):
        learner.learn(scenes([0], 12, seed=3)[0], "beet", check=field)


def test_a_check_that_cannot_work_stops_before_learning(model, photos, run):
    words = ["learn", model, photos / "second"]
    assert "knows none of these classes" in run(*words, "--check", photos / "second")[2]
    assert run(*words, "--max-drop", 0.1)[0] == 2
    assert run(*words, "--check", photos / "test", "--max-drop", "nan")[0] == 2


def test_eval_lists_its_mistakes_and_can_fail(model, tmp_path, run):
    data = write_colours(tmp_path / "data", ["red", "green"], count=2)
    wrong = (data / "green" / "0.png").rename(data / "red" / "odd.png")
    status, said, _ = run("eval", model, data, "--min-accuracy", 0.8, "--json")
    mistakes = [{"path": str(wrong), "label": "red", "taken_for": "green"}]
    assert (status, json.loads(said)["mistakes"]) == (1, mistakes)
    status, said, _ = run("eval", model, data, "--min-accuracy", 0.75)
    assert (status, said.splitlines()[1].split()) == (0, [str(wrong), "red", "green"])
    assert run("eval", model, data, "--min-accuracy", 90)[0] == 2


def test_every_change_has_its_version_and_its_place_in_the_history(backbone, tmp_path, run):
    learner, versions = Learner(backbone), []
    for change in (
        lambda: None,
        lambda: learner.learn(*scenes([0, 1, 2], 6)),
        lambda: learner.rename("0", "zero"),
        lambda: learner.rename("zero", "0"),
        lambda: learner.calibrate(*scenes([0, 1], 10, seed=9)),
        lambda: learner.merge(taught(backbone, [3])),
        lambda: learner.forget("1"),
    ):
        change()
        versions.append(learner.version)
    assert len(set(versions)) == len(versions)
    path = saved(learner, tmp_path / "model")
    info = json.loads(run("info", path, "--json")[1])
    kinds = [[each["kind"] for each in task["changes"]] for task in info["history"]]
    assert kinds == [["rename", "rename", "calibrate"], ["merge", "forget"]]
    plain = run("info", path)[1]
    assert all(text in plain for text in (learner.version, "1 (6, forgotten)", "renamed 0 to zero"))
    assert run("export", path, exported := tmp_path / "model.onnx")[0] == 0
    assert info["version"] == Predictor(exported).version == Learner.load(path).version
    learner.undo()
    assert learner.version == versions[-2]
    learner.forget(purge=True)
    assert learner.version not in versions


def test_a_model_of_format_1_keeps_its_version_when_saved_again(backbone, tmp_path):
    learner = stored("slda", backbone)
    again = Learner.load(saved(learner, tmp_path / "model"))
    assert again.version == learner.version != stored("ncm", backbone).version
    again.undo()
    assert again.version != learner.version


def test_a_purge_drops_the_copy_of_the_last_merge(backbone, tmp_path):
    (learner := taught(backbone, [0, 1])).merge(taught(backbone, [2]))
    learner.forget("0")
    assert ModelFiles().read(saved(learner, tmp_path / "model")).base
    learner.forget(purge=True)
    assert not ModelFiles().read(saved(learner, tmp_path / "model")).base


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
def fleet(backbone, field, tmp_path, monkeypatch):
    """North knows 0 and 1, and south knows 1 and 2."""
    if not shutil.which("rsync"):
        pytest.skip("needs rsync")
    monkeypatch.chdir(tmp_path)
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
    good = max(Path("rounds").glob("[0-9]*"))
    assert fleet.photos() == [{"0": 40, "1": 40, "2": 60}] * 2
    versions = {Learner.load(at).version for at in fleet.models.values()}
    assert versions == {Learner.load(good).version}

    fleet.teach("north", [0], 6, "beet")
    done = fleet.run("nightly")
    assert (done.returncode, "The check failed" in done.stderr) == (1, True)
    assert ["beet" in each for each in fleet.photos()] == [True, False]
    done = fleet.run("rollback", good, devices=["gone", "south"])
    assert (done.returncode, done.stdout) == (1, "gone was not rolled back\n")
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
