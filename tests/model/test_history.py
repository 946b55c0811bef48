"""A model's versions, and what its history records."""

import json

from helpers.models import saved, taught
from helpers.pictures import scenes, tinted
from helpers.stored import load_format_1

from everlearn import Learner, Predictor
from everlearn.model.file_format import read_model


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
    assert kinds == [["rename", "rename"], ["merge", "forget"]]  # a calibration is not shared
    plain = run("info", path)[1]
    assert all(
        text in plain for text in (learner.version, "1 (6, taken back)", "renamed 0 to zero")
    )
    assert run("export", path, exported := tmp_path / "model.onnx")[0] == 0
    assert info["version"] == Predictor(exported).version == Learner.load(path).version
    learner.undo()
    assert learner.version == versions[-2]
    learner.forget(purge=True)
    assert learner.version not in versions


def test_a_model_of_format_1_keeps_its_version_when_saved_again(backbone, tmp_path):
    learner = load_format_1("slda", backbone)
    again = Learner.load(saved(learner, tmp_path / "model"))
    assert again.version == learner.version != load_format_1("ncm", backbone).version
    again.undo()
    assert again.version != learner.version


def test_the_history_keeps_what_a_task_taught_until_it_is_purged(backbone, tmp_path, run):
    learner, path = Learner(backbone), tmp_path / "model"

    def history():
        learner.save(path)
        tasks = json.loads(run("info", path, "--json")[1])["history"]
        return [(task["classes"], task["forgotten"]) for task in tasks]

    learner.learn(tinted([0], 3)[0] + tinted([1], 2)[0], list("aaabb"))
    learner.forget("a")
    learner.learn(tinted([0], 1)[0], "a")
    assert history() == [({"a": 3, "b": 2}, ["a"]), ({"a": 1}, [])]
    assert read_model(path).card.images == {"a": 1, "b": 2}
    learner.forget("a")
    learner.rename("b", "a")
    assert history() == [({"a (forgotten)": 3, "a": 2}, ["a (forgotten)"]), ({"a": 1}, ["a"])]
    learner.forget(purge=True)
    assert history() == [({"a": 2}, []), ({}, [])]
