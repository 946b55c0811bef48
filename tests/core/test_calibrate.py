"""Setting the rate of "unknown" from field images."""

import numpy as np
import pytest
from helpers.pictures import scene, scenes, thumbnails, tinted

from everlearn import EverlearnError, Learner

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
    assert before > 0.25 > 0.17 > unknown(range(3), 60, 2, 25) > 0.03
    learner.undo()
    assert unknown(range(3), 60, 2, 25) == before
    with pytest.raises(EverlearnError, match="none of these classes"):
        learner.calibrate(tinted([50], 2))
    with pytest.raises(EverlearnError, match="needs 20 images of known classes, and there are 19"):
        learner.calibrate(tinted([0, 50], 19, seed=4))
