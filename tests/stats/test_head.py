"""The statistics head on made-up features."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.linalg import norm
from numpy.testing import assert_allclose
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from everlearn.methods.trial import PromptedHead
from everlearn.recipes.catalogue import recipe_of
from everlearn.recipes.parts import Statistics
from everlearn.stats import cross_validation
from everlearn.stats.calibration import FACTORS, HeldOutScores
from everlearn.stats.cross_validation import CrossValidation, split_of
from everlearn.stats.head import LINEAR_SCALE, SMALL_MATRIX, StatisticsHead
from everlearn.stats.moments import Moments

WIDTH = 24


def assert_close(found, expected, atol=1e-5, rtol=1.3e-6):
    assert_allclose(found, expected, atol=atol, rtol=rtol, equal_nan=False)


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def noise_of(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def draw(counts, seed=0, views=1, noise=1.0):
    """Features [B, V, F] with correlated noise around fixed class means, and their labels."""
    fixed, rng = np.random.default_rng(99), np.random.default_rng(seed)
    mixing = fixed.normal(size=(WIDTH, WIDTH)) / WIDTH**0.5
    means = 3 + 0.5 * fixed.normal(size=(len(counts), WIDTH))
    labels = rng.permutation(np.repeat(range(len(counts)), counts))
    spread = noise * rng.normal(size=(len(labels), views, WIDTH)) @ mixing
    return (means[labels, None] + spread).astype(np.float32), labels


def empty(classes, settings=None):
    """It takes features as they are, and does not scale them as it would pooled tokens."""
    settings = replace(settings or Statistics(), features="class")
    return StatisticsHead.empty(settings, (), WIDTH).grown(classes)


def fitted(features, labels, settings=None):
    head = empty(int(labels.max()) + 1, settings)
    return replace(head, moments=head.moments.added(features, labels))


@pytest.mark.parametrize("seed", range(5))
def test_moments_do_not_depend_on_how_images_are_split(seed):
    features, labels = draw([1, 7, 30, 2], seed, views=2)
    moments = empty(4).moments
    cuts = sorted(np.random.default_rng(seed).integers(41, size=5).tolist())
    for part in np.split(np.arange(40), cuts):
        moments = moments.added(features[part], labels[part])

    means = np.stack([features[labels == label].mean(axis=(0, 1)) for label in range(4)])
    distances = (features - means[labels, None]).reshape(-1, WIDTH)
    assert (moments.counts.tolist(), moments.images) == ([1, 7, 30, 2], 40)
    assert_close(moments.means, means)
    assert_close(moments.scatter, distances.T @ distances / 2, atol=1e-4, rtol=1e-4)


def test_slda_is_scikit_learns_with_the_pooled_covariance_and_equal_priors():
    features, labels = draw([15] * 4)
    tests, _ = draw([20] * 4, seed=1)

    class Shrunk:  # scikit-learn's own shrinkage standardises the features first
        def fit(self, rows):
            covariance = np.cov(rows.T, bias=True)
            self.covariance_ = 0.9 * covariance + 0.1 * covariance.trace() / WIDTH * np.eye(WIDTH)

    oracle = LinearDiscriminantAnalysis("lsqr", covariance_estimator=Shrunk())
    oracle.fit(features[:, 0].astype(float), labels)
    ours = fitted(features, labels, recipe_of("slda").head).scorer(tests[:, 0]).logits
    theirs = oracle.decision_function(tests[:, 0].astype(float))
    assert_close(log_softmax(ours / LINEAR_SCALE), log_softmax(theirs), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize(
    ("images", "asked", "used"),
    [(8, 0.1, 0.5), (72, 0.1, 0.5), (144, 0.1, 0.25), (720, 0.1, 0.1), (8, 0.9, 0.9)],
)
def test_prompted_features_are_shrunk_less_as_images_add_up(images, asked, used):
    features, labels = draw([images // 2] * 2)
    plain = fitted(features, labels, Statistics(shrinkage=used))
    prompted = PromptedHead.beside(empty(2, Statistics(shrinkage=asked)))
    prompted = replace(prompted, moments=plain.moments)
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


@pytest.mark.parametrize("settings", [Statistics(), recipe_of("slda").head], ids=["auto", "slda"])
def test_scores_and_the_unknown_rate_hold_on_fresh_images(settings):
    features, labels = draw([60] * 12, noise=2.5)
    head, split = empty(12, settings), split_of(labels.tolist(), (), 0, np.random.default_rng(0))
    folded = CrossValidation(head, iter(features), labels=labels.tolist(), split=split)
    head = folded.fitted(folded.scores())

    tests, truth = draw([200] * 12, seed=1, noise=2.5)
    answers, scores, _, unknown, *_ = head.answer(tests)
    scores = scores.max(axis=-1)
    accuracy = float((answers == truth).mean())
    assert 0.3 < accuracy < 0.9
    assert float(scores.mean()) == pytest.approx(accuracy, abs=0.05)
    # The limits allow for real images lying nearer than held-out ones did. These hardly do.
    assert 0.015 < float(unknown.mean()) < 0.1


def test_a_large_task_holds_only_a_sample_and_loses_nothing(monkeypatch):
    monkeypatch.setattr(cross_validation, "LARGEST_SAMPLE", 20)
    monkeypatch.setattr(cross_validation, "CHUNK", 7)
    features, labels = draw([30, 30, 1], views=2)
    split = split_of(labels.tolist(), (), 0, np.random.default_rng(0))
    folded = CrossValidation(empty(3), iter(features), labels=labels.tolist(), split=split)
    assert len(folded.scores().labels) == 20
    for found, expected in zip(folded.moments(), fitted(features, labels).moments, strict=True):
        assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_a_classs_folds_are_runs_of_neighbours():
    places = split_of([0, 1] * 8 + [2], (), 0, np.random.default_rng(0)).folds.tolist()
    assert places[:16:2] == places[1:16:2] == [0, 0, 1, 1, 2, 2, 3, 3]


def test_held_out_losses_fade_as_the_model_grows():
    head, one = empty(1), np.zeros(1, int)
    for best, loss, images in ((10, 100, 20), (60, 1, 200)):
        losses = 100 * loss * np.float32(np.arange(len(FACTORS)) != best)[None]
        scores = HeldOutScores(one, one, np.ones(1), np.ones(1), losses, one == 0)
        head = head.after_task(head.moments.added(*draw([images])), scores)
        assert head.calibration.best_factor() == best


def test_drift_that_is_affine_is_followed():
    (old, labels), (others, _) = draw([20] * 3), draw([200] * 10, seed=1)
    change = np.eye(WIDTH, dtype=np.float32) + 0.1 * noise_of(WIDTH, WIDTH)
    stale, true = (fitted(each, labels).moments for each in (old, old @ change + 1))
    moved = stale.grown(1).drifted(others[:, 0], others[:, 0] @ change + 1)
    assert norm(moved.means[:3] - true.means) < 0.02 * norm(stale.means - true.means)
    assert norm(moved.scatter - true.scatter) < 0.05 * norm(stale.scatter - true.scatter)
    assert not moved.means[3].any()
    assert_close(stale.drifted(others[0], others[0] + 1).means, stale.means + 1)


@pytest.mark.parametrize("width", [SMALL_MATRIX, SMALL_MATRIX + 1, 4 * SMALL_MATRIX + 3])
def test_features_too_wide_to_whiten_at_once_are_whitened_by_halves(width):
    features = noise_of(60, 1, 8) @ noise_of(8, width) + 0.3 * noise_of(60, 1, width)
    moments = Moments.zeros(classes=2, features=width).added(features, np.arange(60) % 2)
    whitening = replace(empty(2, Statistics(shrinkage=0.1)), moments=moments).scorer.whitening
    covariance = moments.scatter.astype(float) / 60
    shrunk = 0.9 * covariance + 0.1 * covariance.trace() / width * np.eye(width)
    unit = 0.1 * covariance.trace() / width  # the variance where no class varies
    assert_close(whitening.T @ shrunk @ whitening / unit, np.eye(width), atol=1e-3)
