"""Scoring a head on images that were held out."""

import numpy as np
import pytest
from helpers.features import assert_close, draw, empty, fitted

from everlearn.recipes.catalogue import recipe_of
from everlearn.recipes.parts import Statistics
from everlearn.stats import cross_validation
from everlearn.stats.calibration import FACTORS, HeldOutScores
from everlearn.stats.cross_validation import CrossValidation, split_of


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
