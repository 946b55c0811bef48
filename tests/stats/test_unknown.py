"""The limits of "unknown", which stay as they are when little has changed."""

import copy

import numpy as np
import pytest
from helpers.pictures import scene, scenes, thumbnails, tinted
from helpers.stored import FORMAT_1
from numpy.testing import assert_allclose

from everlearn import Learner
from everlearn.stats.calibration import FEWEST_TO_TAKE_OVER, NO_COSINE
from everlearn.stats.unknown import FEWEST_TO_CLUMP, MOST_WIDENING, Spreads, histograms, widening

IMAGES, LABELS = scenes(range(4), 12)
KNOWN, UNTAUGHT = scenes(range(4), 25, seed=1)[0], scenes(range(10, 30), 5)[0]
BLACK = [np.full((64, 64, 3), level, np.uint8) for level in (0, 1)]


def unknown(learner, images, among=None):
    return np.mean([each.unknown for each in learner.predict(images, among=among)])


def rates(learner):
    """Of known photos that are lost, and of untaught ones that are rejected."""
    # A later class rightly takes the untaught photos that happen to be of its colour.
    return [unknown(learner, KNOWN), unknown(learner, UNTAUGHT, among=range(4))]


@pytest.fixture(scope="module")
def taught(backbone):
    learner = Learner(backbone)
    learner.learn(IMAGES, LABELS)
    return learner


@pytest.fixture(scope="module")
def steady(taught):
    lost, rejected = found = rates(taught)
    assert lost <= 0.12 < 0.5 < rejected
    return pytest.approx(found, abs=0.0501)


@pytest.fixture
def learner(taught):
    return copy.copy(taught)


LATER = {
    "a burst of a new class": (scene(40, 60), "burst"),
    "a burst of a known class": (scene(0, 60), "0"),
    "an empty scene": (tinted([77], 30, spread=0)[0], "empty"),
    "black frames as a class": (BLACK * 10, "dark"),
    "a repeat": (IMAGES, LABELS),
    "thumbnails": (thumbnails(IMAGES), LABELS),
}
BESIDE = {
    "black frames": (BLACK, ["0", "1"]),
    "copies": (IMAGES, LABELS),
    "a burst": (scene(0, 60), ["0"] * 60),
}


@pytest.mark.parametrize("what", LATER)
def test_rates_hardly_move_after(learner, steady, what):
    learner.learn(*LATER[what])
    assert rates(learner) == steady


@pytest.mark.parametrize("what", BESIDE)
def test_rates_hardly_move_if_a_task_also_has(backbone, steady, what):
    learner, (images, labels) = Learner(backbone), BESIDE[what]
    learner.learn(IMAGES + images, LABELS + labels)
    assert rates(learner) == steady


def test_rates_stay_as_promised_if_a_task_also_has_thumbnails(backbone):
    learner = Learner(backbone)
    learner.learn(IMAGES + thumbnails(IMAGES), LABELS * 2)
    lost, rejected = rates(learner)
    assert 0.05 <= lost <= 0.1 < 0.5 < rejected


@pytest.mark.parametrize("classes", [["1"], ["0", "1", "2", "3"]], ids=["one", "all"])
def test_rates_hardly_move_after_forgetting_and_teaching_again(learner, steady, classes):
    learner.forget(classes)
    assert learner.learn(IMAGES, LABELS).images == 12 * len(classes)
    assert rates(learner) == steady


def test_blank_frames_hardly_count_among_photos_and_make_a_class_alone(backbone, tensors_of):
    learner = Learner(backbone)
    report = learner.learn(IMAGES[:12] + BLACK, ["0"] * 13 + ["dark"])
    assert report.held_out_images == 12
    assert tensors_of(learner)["head.counts"].tolist() == pytest.approx([12.1, 1])
    assert [each.label for each in learner.predict(BLACK)] == ["dark"] * 2


def test_a_model_of_one_photo_a_class_can_be_calibrated(backbone):
    learner = Learner(backbone)
    learner.learn(scenes(range(4), 1))
    assert rates(learner) == [0, 0]
    report = learner.calibrate(scenes(range(4), 20, seed=2), rate=0.1)
    assert (report.unknown_before, report.unknown_after) == (0, pytest.approx(0.1, abs=0.015))
    lost, rejected = rates(learner)
    assert lost < 0.2 < 0.5 < rejected


def test_a_calibration_lasts_through_later_tasks(learner):
    field = scenes(range(4), 25, seed=3, spread=25)[0]
    assert unknown(learner, field) > 0.3
    learner.calibrate(scenes(range(4), 25, seed=2, spread=25), rate=0.1)
    calibrated = unknown(learner, field)
    assert calibrated < 0.2
    for name in (50, 51, 52):
        learner.learn(scenes([name], 20))
    assert unknown(learner, field) == pytest.approx(calibrated, abs=0.0501)


def test_histograms_add_up_in_any_order():
    rng = np.random.default_rng(0)
    distances, labels = rng.lognormal(0, 0.3, 200), rng.integers(5, size=200)
    whole = histograms(distances, labels, 5)
    assert_allclose(whole.sum(axis=1), np.bincount(labels), rtol=1e-5)
    parts = np.split(rng.permutation(200), [1, 30, 31, 120])
    added = sum(histograms(distances[part], labels[part], 5) for part in parts)
    assert_allclose(added, whole, atol=1e-4)
    order, counts = rng.permutation(5), np.bincount(labels)
    limits = Spreads(added[order]).limits(0.05, counts[order])
    assert_allclose(limits, Spreads(whole).limits(0.05, counts)[order], rtol=1e-5)


def test_a_class_far_tighter_or_looser_than_the_rest_moves_no_other_limit():
    labels, taught = np.arange(5).repeat(30), np.full(5, 30)
    distances = np.random.default_rng(0).lognormal(np.array([0, 0, 0, -4, 3])[labels], 0.25)
    counts = histograms(distances, labels, 5)
    limits = Spreads(counts).limits(0.05, taught)
    assert_allclose(limits[:3], Spreads(counts[:3]).limits(0.05, taught[:3]), rtol=1e-5)
    assert Spreads(0 * counts).limits(0.05, taught) is None


@pytest.mark.parametrize("count", [FEWEST_TO_CLUMP + 3, 20, 200])
def test_only_photos_in_clumps_widen_their_class(count):
    rng = np.random.default_rng(0)
    apart, sittings = rng.normal(size=(count, 64)), rng.normal(size=(4, 64))[np.arange(count) % 4]
    loose, tight = widening(apart + 0.9 * sittings), widening(apart + 10 * sittings)
    assert widening(apart) == 1 < loose < tight == MOST_WIDENING
    assert widening(5 + 3 * (apart + 0.9 * sittings)[::-1]) == pytest.approx(loose)


def test_too_few_photos_or_equal_ones_widen_nothing():
    pairs = np.eye(2, dtype=np.float32).repeat(FEWEST_TO_CLUMP, axis=0)
    assert widening(pairs) == MOST_WIDENING
    assert widening(pairs[3 : 2 + FEWEST_TO_CLUMP]) == widening(pairs[:FEWEST_TO_CLUMP]) == 1


def test_the_threshold_of_a_model_of_format_1_hands_over(tensors_of, tmp_path):
    def least_cosine():
        return tensors_of(learner)["head.least_cosine"].item()

    learner = Learner.load(
        FORMAT_1 / "auto-too-few.safetensors", backbone=FORMAT_1.parent / "dinov2"
    )
    old = least_cosine()
    assert old > 0
    learner.learn(tinted([20], 8))
    assert least_cosine() == old
    learner.learn(tinted([21, 22], FEWEST_TO_TAKE_OVER))
    assert least_cosine() == NO_COSINE
    assert unknown(learner, tinted([20, 21, 22], 20, seed=1)[0]) <= 0.12
    assert unknown(learner, tinted(range(30, 50), 2)[0]) > 0.5
    learner.undo()
    assert least_cosine() == old
    learner.calibrate(tinted([20], 20, seed=1))
    assert least_cosine() == NO_COSINE


def test_look_alikes_are_found_where_nothing_can_be_held_out(learner, caplog):
    assert learner.learn(scenes([50], 1)).confusions == []
    report = learner.learn(scenes([2], 1, seed=5, spread=0)[0], "twin")
    assert report.held_out_images == 0
    assert [(each.label, each.taken_for, each.images) for each in report.confusions] == [
        ("twin", "2", 0)
    ]
    assert "'twin' is hard to tell from '2'" in caplog.text


def test_new_photos_that_are_unlike_their_class_are_reported(learner, caplog):
    assert learner.learn(scenes([0, 50], 5, seed=4)).unfamiliar == []
    assert learner.learn(scenes([3], 2, seed=5)[0], "2").unfamiliar == []  # too few to say
    assert "look unlike" not in caplog.text
    assert learner.learn(scenes([3], 5, seed=6)[0], "1").unfamiliar == ["1"]
    assert "The new photos of '1' look unlike the earlier ones" in caplog.text
