"""Setting the rate of "unknown" from field images."""

import numpy as np
import pytest
from helpers.pictures import scene, scenes, thumbnails, tinted

from everlearn import EverlearnError, Learner, Predictor

IMAGES, LABELS = scenes(range(3), 10)


def test_calibrating_leaves_out_taught_photos_and_their_thumbnails(backbone):
    learner = Learner(backbone)
    learner.learn(IMAGES, LABELS)
    field, labels = scenes(range(3), 10, seed=1)
    for taught in (IMAGES, thumbnails(IMAGES)):
        with pytest.raises(EverlearnError, match="there are 0, apart from 30 that were taught"):
            learner.calibrate(taught, LABELS)
    mixed = learner.calibrate(IMAGES + thumbnails(IMAGES) + field, LABELS * 2 + labels)
    answers = learner.predict(field)
    learner.undo()
    assert vars(learner.calibrate(field, labels)) == vars(mixed) | {"taught": 0}
    assert (mixed.images, mixed.taught, learner.predict(field)) == (30, 60, answers)


def test_a_fixed_camera_gets_an_estimate_an_unknown_and_a_calibration(backbone):
    def frames(classes, count, seed):
        images = [each for at in classes for each in scene(at, count, seed)]
        return images, [str(at) for at in classes for _ in range(count)]

    def unknown(classes):
        return np.mean([each.unknown for each in learner.predict(frames(classes, 20, 1)[0])])

    learner = Learner(backbone)
    report = learner.learn(frames(range(3), 12, 0))
    assert (report.held_out_accuracy, report.held_out_images) == (1, 36)
    assert (unknown(range(3)) <= 0.1, unknown([7, 8])) == (True, 1)
    report = learner.calibrate(frames(range(3), 10, 2))
    assert (report.images, report.taught) == (30, 0)
    assert (unknown(range(3)) <= 0.1, unknown([7, 8])) == (True, 1)


def test_untaught_things_are_unknown_and_calibrating_sets_the_rate(backbone):
    learner = Learner(backbone)
    learner.learn(tinted(range(3), 12))

    def unknown(*task):
        predictions = learner.predict(tinted(*task)[0])
        return sum(each.unknown for each in predictions) / len(predictions)

    assert unknown(range(3), 30, 1) < 0.1 < 0.6 < unknown(range(3, 12), 5)
    before = unknown(range(3), 60, 2, 25)
    report = learner.calibrate(tinted([0, 1, 2, 9], 60, 3, 25), rate=0.1)
    assert (report.images, report.unknown_after) == (180, pytest.approx(0.1, abs=0.015))
    assert report.untaught_unknown > 0.5
    assert before > 0.17 > unknown(range(3), 60, 2, 25) > 0.03
    learner.undo()
    assert unknown(range(3), 60, 2, 25) == before
    with pytest.raises(EverlearnError, match="none of these classes"):
        learner.calibrate(tinted([50], 2))
    with pytest.raises(EverlearnError, match="needs 20 images of known classes, and there are 19"):
        learner.calibrate(tinted([0, 50], 19, seed=4))


def test_a_rate_of_0_needs_no_images_and_lasts(backbone, run, tmp_path):
    def answers():
        found = Learner.load(path).predict(scenes(range(10, 20), 2)[0])
        return [(each.label, each.score) for each in found], any(each.unknown for each in found)

    Learner(backbone).learn(IMAGES, LABELS, save_to=(path := tmp_path / "model"))
    before, some_unknown = answers()
    status, said, _ = run("calibrate", path, "--rate", 0)
    assert (status, "Nothing is called unknown" in said, some_unknown) == (0, True, True)
    assert (answers(), Learner.load(path).info().calibrated) == ((before, False), 0)
    assert run("export", path, tmp_path / "model.onnx")[0] == 0
    exported = Predictor(tmp_path / "model.onnx").predict(scenes(range(10, 20), 2)[0])
    assert not any(each.unknown for each in exported)
    Learner.load(path).learn(scenes([5], 6), save_to=path)
    assert not answers()[1]
    assert [run("undo", path)[0] for _ in range(2)] == [0, 0]
    assert answers() == (before, True)


def test_a_rate_of_0_sets_the_scores_only_if_it_has_images(backbone):
    def scores():
        return [each.score for each in learner.predict(field[0])]

    learner, field = Learner(backbone), scenes(range(3), 10, seed=1, spread=40)
    learner.learn(IMAGES, LABELS)
    before = scores()
    report = learner.calibrate(field, rate=0)
    assert (report.images, report.unknown_before > 0, report.unknown_after) == (30, True, 0)
    calibrated = scores()
    report = learner.calibrate(rate=0)
    assert (report.images, report.unknown_before, scores()) == (0, None, calibrated)
    assert calibrated != before


@pytest.mark.parametrize(
    ("rate", "message"),
    [(0.05, "Give some, or a rate of 0"), (-0.1, "from 0 to under 1"), (False, "not False")],
)
def test_any_other_rate_needs_images(backbone, rate, message):
    with pytest.raises(EverlearnError, match="no classes yet"):
        (learner := Learner(backbone)).calibrate(rate=0)
    learner.learn(IMAGES, LABELS)
    with pytest.raises(EverlearnError, match=message):
        learner.calibrate(rate=rate)
