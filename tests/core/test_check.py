"""Refusing a change that makes a model worse on field images."""

import copy
import json

import pytest
from helpers.marks import torch_case
from helpers.models import saved, taught
from helpers.pictures import scenes

from everlearn import CheckFailed, EverlearnError, Learner
from everlearn.bench.datasets import write_images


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


@pytest.mark.parametrize("method", ["auto", torch_case("ranpac")])
def test_check_images_that_are_taught_do_not_count(method, backbone, field):
    settings = {"head.width": 200} if method == "ranpac" else {}
    learner = taught(backbone, [0, 1], method=method, settings=settings)
    few = sorted((field / "1").iterdir())[:4]
    check = learner.learn(few, "other", check=field, max_drop=0.99).check
    assert (check.passed, check.images, check.taught) == (True, 16, 4)
    with pytest.raises(EverlearnError, match="Every check image"):
        learner.learn(field, check=field)


def test_a_rise_of_the_unknown_share_fails_too_and_no_repair_is_undone_for_it(backbone):
    learner = taught(backbone, [0, 1], count=20)
    varied = learner.learn(*scenes([0, 1], 20, seed=1, spread=25))
    (other := copy.copy(learner)).unlearn(varied.id)
    field = list(zip(*scenes([0, 1], 20, seed=2, spread=25), strict=True))
    with pytest.raises(CheckFailed) as failure:
        learner.merge(other, check=field, max_drop=0.1, skip_faulty=True)
    check = failure.value.check
    assert (check.accuracy_after > 0.9, check.at_fault) == (True, [])
    assert check.unknown_after > check.unknown_before + 0.1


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
