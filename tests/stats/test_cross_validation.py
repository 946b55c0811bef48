"""Scoring a head on images that were held out."""

import numpy as np
from helpers.features import WIDTH, assert_close, blank_model, design_of, draw, moments_of

from everlearn.stats import cross_validation
from everlearn.stats.cross_validation import CrossValidation, split_of
from everlearn.stats.evidence import Evidence


def test_a_large_task_holds_only_a_sample_and_loses_nothing(monkeypatch):
    monkeypatch.setattr(cross_validation, "LARGEST_SAMPLE", 20)
    monkeypatch.setattr(cross_validation, "CHUNK", 7)
    features, labels = draw([30, 30, 1], views=2)
    split = split_of(labels.tolist(), (), 0, np.random.default_rng(0))
    head, evidence = design_of().blank(0), Evidence(blank_model(), "head", WIDTH)
    folded = CrossValidation(head, evidence, iter(features), labels=labels.tolist(), split=split)
    assert len(folded.scores().labels) == 20
    for found, expected in zip(folded.moments(), moments_of(features, labels), strict=True):
        assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_a_classs_folds_are_runs_of_neighbours():
    places = split_of([0, 1] * 8 + [2], (), 0, np.random.default_rng(0)).folds.tolist()
    assert places[:16:2] == places[1:16:2] == [0, 0, 1, 1, 2, 2, 3, 3]
