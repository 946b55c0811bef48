"""The default method over a model's life: a statistics head on a frozen encoder."""

import numpy as np
import pytest
from helpers.models import moments_in
from helpers.pictures import scenes, tinted
from numpy.testing import assert_allclose

from everlearn import Learner
from everlearn.encoders.encoder import OnnxEncoder
from everlearn.images.reader import Reader


def test_one_class_at_a_time_ends_as_all_at_once(backbone):
    settings = {"head.views": 1}
    stepwise, at_once = (Learner(backbone, settings=settings) for _ in range(2))
    images, labels = tinted(range(12), 5)
    at_once.learn(images, labels)
    for start in range(0, 60, 5):  # the first image alone, then more under its known name
        assert stepwise.learn(images[start : start + 1], labels[start : start + 1]).new_classes
        assert not stepwise.learn(images[start + 1 : start + 5], [labels[start]] * 4).new_classes
    ours, theirs = moments_in(stepwise), moments_in(at_once)
    assert_allclose(ours.means, theirs.means, atol=1e-5)
    assert_allclose(ours.scatter, theirs.scatter, atol=0.01 * theirs.scatter.max())  # rows are int8
    assert stepwise.evaluate(tinted(range(12), 5, seed=1)).accuracy > 0.8


@pytest.mark.parametrize("method", ["auto", "slda"])
def test_one_image_is_a_model(backbone, method):
    learner, (images, labels) = Learner(backbone, method=method), tinted([1, 2], 1)
    assert learner.learn(images[:1], labels[:1]).held_out_accuracy is None
    assert [(each.label, each.score) for each in learner.predict(images)] == [("1", 1)] * 2
    learner.learn(images[1:], labels[1:])
    assert [(each.label, each.unknown) for each in learner.predict(images)] == [
        ("1", False),
        ("2", False),
    ]


def test_the_file_grows_with_classes_and_by_a_row_and_a_hash_an_image(backbone, tmp_path):
    learner, path, sizes = Learner(backbone), tmp_path / "model", []
    for classes, count in (([0], 4), ([1], 4), ([2], 200), (range(3, 23), 2), ([23], 2)):
        learner.learn(scenes(classes, count))
        learner.save(path)
        sizes.append(path.stat().st_size)
    a_row = 128 + 5
    a_class = 2 * 128 * 4 + 12 * a_row + 250  # with its crops, its name and its key
    a_record, an_image = 500, a_row + 16
    assert sizes[2] - sizes[1] < a_class + a_record + 200 * an_image
    assert sizes[4] - sizes[2] < 21 * a_class + 3 * a_record + 42 * an_image


@pytest.mark.parametrize(
    ("method", "asked", "taught", "images", "views"),
    [
        ("auto", 2, 0, 4, 6),
        ("auto", 2, 0, 64, 4),
        ("auto", 2, 0, 130, 2),
        ("auto", 2, 130, 4, 2),
        ("slda", 1, 0, 4, 1),
        ("auto", 0, 0, 1, 6),
        ("auto", 0, 0, 10, 2),
        ("auto", 0, 130, 10, 2),
        ("auto", 0, 0, 20, 1),
    ],
)
def test_small_tasks_get_more_views(backbone, monkeypatch, method, asked, taught, images, views):
    learner = Learner(backbone, method=method, settings={"head.views": asked})
    counts, read = [], Reader.varied_views
    if taught:
        learner.learn(tinted([0], taught))
    monkeypatch.setattr(
        Reader, "varied_views", lambda *given: counts.append(given[2]) or read(*given)
    )
    learner.learn(tinted([1], images))
    assert counts == [views]


@pytest.mark.parametrize("end", [slice(0, 32), slice(-32, None)], ids=["left", "right"])
def test_a_thing_at_one_end_of_a_wide_frame_is_seen(backbone, end):
    def framed(seed):
        things, labels = tinted(range(4), 8, seed)
        frames = np.random.default_rng(seed).integers(118, 138, (32, 32, 128, 3), np.uint8)
        frames[:, :, end] = things
        return list(frames), labels

    accuracy = []
    for settings in ({}, {"images.test": "centre"}):
        learner = Learner(backbone, settings=settings)
        learner.learn(framed(0))
        accuracy.append(learner.evaluate(framed(1)).accuracy)
    assert accuracy[0] > 0.9 > 0.5 > accuracy[1]


def test_by_default_no_prompts_are_tried_even_where_they_could_help(backbone, tensors_of):
    learner = Learner(backbone)
    report = learner.learn(tinted([1, 2], 24, spread=75))
    assert report.prompts is None
    assert report.held_out_accuracy < 1
    assert all(name.startswith("fitted.head.") for name in tensors_of(learner))
    assert isinstance(learner._loaded.method.classifier.encoder, OnnxEncoder)
