"""The limits of "unknown", which stay as they are when little has changed."""

import copy

import numpy as np
import pytest
from helpers.features import blank_model, draw, head_of, merged, noise_of, teach
from helpers.pictures import scene, scenes, thumbnails, tinted
from helpers.stored import FORMAT_1
from helpers.yard import made_up_frames, places_of

from everlearn import Learner
from everlearn.recipes.catalogue import recipe_of
from everlearn.recipes.parts import Statistics
from everlearn.stats.tuning import FEWEST_TO_TAKE_OVER, clumping_of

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
    lost, rejected = rates(taught)
    assert lost <= 0.12 < 0.5 < rejected
    return [pytest.approx(lost, abs=0.0501), pytest.approx(rejected, abs=0.1001)]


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
    assert lost <= 0.1 < 0.5 < rejected


@pytest.mark.parametrize("classes", [["1"], ["0", "1", "2", "3"]], ids=["one", "all"])
def test_rates_hardly_move_after_forgetting_and_teaching_again(learner, steady, classes):
    learner.forget(classes)
    assert learner.learn(IMAGES, LABELS).images == 12 * len(classes)
    assert rates(learner) == steady


def test_blank_frames_hardly_count_among_photos_and_make_a_class_alone(backbone, tensors_of):
    learner = Learner(backbone)
    report = learner.learn(IMAGES[:12] + BLACK, ["0"] * 13 + ["dark"])
    assert report.held_out_images == 12
    assert tensors_of(learner)["fitted.head.counts"].tolist() == pytest.approx([12.1, 1])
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
    assert unknown(learner, field) > 0.25
    learner.calibrate(scenes(range(4), 25, seed=2, spread=25), rate=0.1)
    calibrated = unknown(learner, field)
    assert calibrated < 0.2
    for name in (50, 51, 52):
        learner.learn(scenes([name], 20))
    assert unknown(learner, field) == pytest.approx(calibrated, abs=0.0751)


@pytest.mark.parametrize("settings", [Statistics(), recipe_of("slda").head], ids=["auto", "slda"])
def test_scores_and_limits_hold_on_fresh_images(settings):
    features, labels = draw([60] * 12, noise=2.5)
    order = labels.argsort(kind="stable")
    head = head_of(teach(blank_model(settings), features[order], labels[order]))
    tests, truth = draw([200] * 12, seed=1, noise=2.5)
    answers, scores, _, unknown, *_ = head.answer(tests)
    accuracy = float((answers == truth).mean())
    assert 0.3 < accuracy < 0.9
    # Both allow for a next sitting that lies further off, which these made-up images do not.
    assert accuracy - 0.2 < float(scores.max(axis=-1).mean()) < accuracy + 0.03
    assert float(unknown.mean()) < 0.05
    assert head.answer(tests + 8 * noise_of(*tests.shape)).unknown.mean() > 0.9


@pytest.mark.parametrize("tasks", [5, 20])
def test_limits_are_the_same_in_one_task_in_many_and_merged(tasks):
    features, labels = draw([20] * 8)
    order = labels.argsort(kind="stable")
    features, labels, blank = features[order], labels[order], blank_model()
    many, devices = blank, []
    for start in range(tasks):
        many = teach(many, features[start::tasks], labels[start::tasks])
        devices.append(teach(blank, features[start::tasks], labels[start::tasks]))
    limits = head_of(many).limits
    assert np.array_equal(head_of(merged(*devices[::-1])).limits, limits)
    assert head_of(teach(blank, features, labels)).limits == pytest.approx(limits, rel=0.1)


def test_a_class_far_tighter_than_the_rest_loses_none_of_their_photos():
    def lost(model):
        return head_of(model).answer(draw([200] * 6, seed=1)[0]).unknown.mean()

    features, labels = draw([30] * 6)
    model = teach(blank_model(), features, labels)
    still = teach(model, 5 + 0.01 * noise_of(30, 1, 24), "still")
    assert lost(still) == pytest.approx(lost(model), abs=0.02)


@pytest.mark.parametrize("ways", [4, 16, 64])
@pytest.mark.parametrize("probes", [8, 32])
def test_clumping_tells_in_how_many_ways_a_class_varies(ways, probes):
    found = [clumping_of(shifts) for shifts in noise_of(200, probes, ways)]
    assert np.mean(found) == pytest.approx(2 / ways, rel=0.1)


def test_the_threshold_of_a_model_of_format_1_hands_over():
    def threshold():
        return learner._loaded.method.classifier.head.threshold

    learner = Learner.load(
        FORMAT_1 / "auto-too-few.safetensors", backbone=FORMAT_1.parent / "dinov2"
    )
    old = threshold()
    assert 0 < old < 0.5
    learner.learn(tinted([20], 8))
    assert threshold() == old
    learner.learn(tinted([21, 22], FEWEST_TO_TAKE_OVER))
    assert threshold() == 0.5
    assert unknown(learner, tinted([20, 21, 22], 20, seed=1)[0]) <= 0.12
    assert unknown(learner, tinted(range(30, 50), 2)[0]) > 0.5
    learner.undo()
    assert threshold() == old
    learner.calibrate(tinted([20], 20, seed=1))
    assert threshold() == 0.5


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


@pytest.mark.parametrize(("ways", "is_wider"), [(25, True), (200, False)])
def test_a_fixed_camera_gets_room_for_another_sitting_at_less_clumping(ways, is_wider):
    features = 3 + np.repeat(noise_of(2, 1, 200), 40, axis=0)
    features[..., :ways] += noise_of(80, 1, ways)
    names, places = ["a"] * 40 + ["b"] * 40, places_of(made_up_frames(2, width=200))
    by_hand = head_of(teach(blank_model(), features, names))
    fixed = head_of(teach(blank_model(), features, names, {"a": places, "b": places}))
    assert (fixed.limits > by_hand.limits).tolist() == [is_wider] * 2


def test_limits_do_not_depend_on_the_order_of_many_classes():
    def limits(order):
        head = head_of(model := teach(blank_model(), features[order], labels[order]))
        return head.limits[np.argsort(model.card.classes)]

    features, labels = draw([6] * 41)
    rising, falling = (np.argsort(sign * labels, kind="stable") for sign in (1, -1))
    rolled = np.roll(rising, 6)
    assert limits(rising) == pytest.approx(limits(falling), rel=1e-3)
    assert limits(rising) == pytest.approx(limits(rolled), rel=1e-3)
