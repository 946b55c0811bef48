"""The statistics head on made-up features."""

from dataclasses import replace

import numpy as np
import pytest
from helpers.features import (
    WIDTH,
    assert_close,
    blank_model,
    design_of,
    draw,
    fitted,
    head_of,
    moments_of,
    noise_of,
    teach,
)

from everlearn.recipes.catalogue import recipe_of
from everlearn.recipes.parts import Statistics
from everlearn.stats.head import LINEAR_SCALE, SMALL_MATRIX


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def test_slda_is_scikit_learns_with_the_pooled_covariance_and_equal_priors():
    sklearn = pytest.importorskip("sklearn.discriminant_analysis")
    features, labels = draw([15] * 4)
    tests, _ = draw([20] * 4, seed=1)

    class Shrunk:  # scikit-learn's own shrinkage standardises the features first
        def fit(self, rows):
            covariance = np.cov(rows.T, bias=True)
            self.covariance_ = 0.9 * covariance + 0.1 * covariance.trace() / WIDTH * np.eye(WIDTH)

    model = blank_model(recipe_of("slda").head)
    for some in np.split(np.arange(60), [1, 25]):
        model = teach(model, features[some], labels[some])
    head = head_of(model)
    oracle = sklearn.LinearDiscriminantAnalysis("lsqr", covariance_estimator=Shrunk())
    oracle.fit(features[:, 0].astype(float), labels)
    ours = head.scorer(tests[:, 0]).logits[:, np.argsort(model.card.classes)]
    theirs = oracle.decision_function(tests[:, 0].astype(float))
    assert_close(log_softmax(ours / LINEAR_SCALE), log_softmax(theirs), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize(
    ("images", "asked", "used"),
    [(8, 0.1, 0.5), (72, 0.1, 0.5), (144, 0.1, 0.25), (720, 0.1, 0.1), (8, 0.9, 0.9)],
)
def test_prompted_features_are_shrunk_less_as_images_add_up(images, asked, used):
    features, labels = draw([images // 2] * 2)
    plain = fitted(features, labels, Statistics(shrinkage=used))
    design = replace(design_of(Statistics(shrinkage=asked)), is_prompted=True)
    prompted = design.fitted(moments_of(features, labels))
    assert_close(prompted.scorer(features[:, 0]), plain.scorer(features[:, 0]))


def test_small_classes_get_their_share_of_the_answers():
    head = fitted(*draw([200, 2] * 15, noise=1.2))
    tests, _ = draw([40] * 30, seed=1, noise=1.2)
    answers = head.answer(tests).label
    assert 0.42 < (answers % 2).mean() < 0.58


def test_a_small_class_takes_nothing_from_a_tight_neighbour():
    means = (np.eye(3, WIDTH) * [[5], [5], [0.5]]).astype(np.float32)
    means[2] += means[1]
    labels = np.array([0] * 20 + [1] * 20 + [2])
    features, tests = means[labels, None] + 0.01 * noise_of(2, 41, 1, WIDTH)
    assert np.array_equal(fitted(features, labels).answer(tests).label, labels)


def test_classes_on_one_line_are_told_apart():
    labels = np.arange(6).repeat(30)
    noise = 0.1 * noise_of(2, 180, 1, WIDTH)
    features, tests = (noise + labels[:, None, None] * np.eye(WIDTH)[0]).astype(np.float32)
    assert (fitted(features, labels).answer(tests).label == labels).mean() > 0.95


@pytest.mark.parametrize("width", [SMALL_MATRIX, SMALL_MATRIX + 1, 4 * SMALL_MATRIX + 3])
def test_features_too_wide_to_whiten_at_once_are_whitened_by_halves(width):
    features = noise_of(60, 1, 8) @ noise_of(8, width) + 0.3 * noise_of(60, 1, width)
    labels = np.arange(60) % 2
    whitening = fitted(features, labels, Statistics(shrinkage=0.1)).scorer.whitening
    covariance = moments_of(features, labels).scatter.astype(float) / 60
    shrunk = 0.9 * covariance + 0.1 * covariance.trace() / width * np.eye(width)
    unit = 0.1 * covariance.trace() / width  # the variance where no class varies
    assert_close(whitening.T @ shrunk @ whitening / unit, np.eye(width), atol=1e-3)


def test_ncm_takes_the_nearest_mean_by_angle():
    features = np.zeros((4, 1, 32), np.float32)
    features[:, 0, :2] = [[10, 1], [10, -1], [0.5, 1], [-0.5, 1]]
    head = fitted(features, np.array([0, 0, 1, 1]), recipe_of("ncm").head)
    tests = np.zeros((2, 1, 32), np.float32)
    tests[:, 0, :2] = [[1, 0.9], [9, 10]]  # each is nearer to the other mean by distance
    assert head.answer(tests)[0].tolist() == [0, 1]
