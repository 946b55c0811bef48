"""Merging learners that were taught images. `test_merge.py` has the arithmetic."""

import shutil

import pytest
from helpers.models import assert_same_moments, moments_in, saved, taught
from helpers.pictures import scenes
from helpers.stored import load_format_1

from everlearn import Learner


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
    assert [(at.label, at.unknown) for at in ours] == [(at.label, at.unknown) for at in theirs]


@pytest.mark.parametrize("name", ["slda", "ncm", "auto-dropped", "auto-not-needed", "auto-too-few"])
def test_copies_of_a_model_of_format_1_learn_apart_and_merge(name, backbone):
    first, second, alone = (load_format_1(name, backbone) for _ in range(3))
    for learner, task in ((first, scenes([1, 5], 4)), (second, scenes([5, 6], 4, seed=1))):
        learner.learn(*task)
        alone.learn(*task)
    first.merge(second)
    assert first.info().images == alone.info().images
    assert moments_in(first).images == pytest.approx(moments_in(alone).images)


def test_models_of_format_1_merge_with_their_like_and_keep_a_threshold(backbone):
    first, second = (
        load_format_1("auto-dropped", backbone),
        load_format_1("auto-not-needed", backbone),
    )
    images = sum(first.info().images.values()) + sum(second.info().images.values())
    first.merge(second)
    assert sum(first.info().images.values()) == images
    assert 0 < first._loaded.method.classifier.head.threshold < 1


def test_photos_taught_on_two_devices_count_once(backbone, caplog):
    first, second = taught(backbone, [0, 1]), taught(backbone, [1, 2])
    first.merge(second)
    assert first.info().images == {"0": 6, "1": 6, "2": 6}
    assert first.learn(*scenes([0, 1, 2], 6)).images == 0
    assert "under two names" not in caplog.text
    (third := Learner(backbone)).learn(scenes([2], 4)[0], "two")
    first.merge(third)
    assert "4 image(s) were taught under two names" in caplog.text


def test_the_same_task_with_the_same_result_is_a_shared_past(backbone):
    first, second = taught(backbone, [0, 1]), taught(backbone, [0, 1])
    second.learn(*scenes([2], 6))
    first.merge(second)
    assert first.info().images == {"0": 6, "1": 6, "2": 6}


def test_each_device_keeps_its_own_calibration(backbone, tmp_path, run):
    learners = [taught(backbone, [0, 1], seed) for seed in range(3)]
    for learner, rate in zip(learners, (0.1, 0.2), strict=False):
        learner.calibrate(*scenes([0, 1], 10, seed=9), rate=rate)
    paths = [saved(learner, tmp_path / f"device{at}") for at, learner in enumerate(learners)]
    hub = tmp_path / "hub"
    assert run("merge", hub, *paths)[0] == 0
    for path in paths:
        assert run("merge", path, hub)[0] == 0
    found = [Learner.load(path).info() for path in (*paths, hub)]
    assert [each.calibrated for each in found] == [0.1, 0.2, None, None]
    assert len({each.version for each in found}) == 1
