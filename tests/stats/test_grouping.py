"""Grouping pictures by likeness."""

from dataclasses import replace

import numpy as np
import pytest

from everlearn.recipes.parts import Statistics
from everlearn.stats.grouping import ALIKE, directions_of, groups_of
from everlearn.stats.head import HeadDesign


def test_things_are_told_apart_before_a_background_that_outweighs_them():
    rng = np.random.default_rng(0)
    things = np.array([0, 1, 2, 0, 1, 0, 2, 2])
    features = 20 + rng.normal(size=(3, 64))[things] + rng.normal(0, 0.3, (8, 64))
    assert groups_of(directions_of(features, head=None)) == [[0, 3, 5], [1, 4], [2, 6, 7]]
    assert groups_of(directions_of(features[:1], head=None)) == [[0]]


@pytest.mark.parametrize("seed", range(5))
def test_it_is_average_linkage(seed):
    cluster = pytest.importorskip("sklearn.cluster")
    directions = directions_of(np.random.default_rng(seed).normal(size=(40, 5)), head=None)
    labels = cluster.AgglomerativeClustering(
        None, metric="cosine", linkage="average", distance_threshold=1 - ALIKE
    ).fit_predict(directions)
    assert groups_of(directions) == sorted(
        np.flatnonzero(labels == at).tolist() for at in set(labels)
    )


def test_things_that_are_taken_for_one_class_are_apart_and_one_thing_stays_together():
    rng = np.random.default_rng(0)
    empty, kiwi, lemon = 3 * rng.normal(size=64), *rng.normal(size=(2, 64))
    blank = HeadDesign(Statistics(features="class"), (), 64).blank(classes=2)
    head = replace(blank, discriminant=blank.discriminant._replace(means=np.stack([empty, kiwi])))
    pictures = np.stack([kiwi, lemon] * 3) + rng.normal(0, 0.3, (6, 64))
    assert groups_of(directions_of(pictures, head)) == [[0, 2, 4], [1, 3, 5]]
    assert groups_of(directions_of(pictures[::2], head)) == [[0, 1, 2]]
