"""Making one class of two."""

import pytest
from helpers.models import assert_same_moments, saved, taught
from helpers.pictures import scenes

from everlearn import EverlearnError, Learner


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
    learner.rename("all again", "0", merge=True)
    assert learner.info().images == {"0": 6, "some again": 4}
    learner.rename("some again", "0", merge=True)
    assert "2 image(s) of '0' are in several tasks that overlap" in caplog.text


def test_only_statistics_can_be_joined(cps_model):
    with pytest.raises(EverlearnError, match="Joining two classes needs class statistics"):
        Learner.load(cps_model).rename("red", "green", merge=True)
