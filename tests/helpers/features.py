"""Made-up features, and statistics heads fitted to them."""

from dataclasses import replace

import numpy as np
from numpy.testing import assert_allclose

from everlearn.recipes.parts import Statistics
from everlearn.stats.head import StatisticsHead

WIDTH = 24


def assert_close(found, expected, atol=1e-5, rtol=1.3e-6):
    assert_allclose(found, expected, atol=atol, rtol=rtol, equal_nan=False)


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
    """A head with no images. It takes features as they are, where pooled tokens are scaled."""
    settings = replace(settings or Statistics(), features="class")
    return StatisticsHead.empty(settings, (), WIDTH).grown(classes)


def fitted(features, labels, settings=None):
    head = empty(int(labels.max()) + 1, settings)
    return replace(head, moments=head.moments.added(features, labels))
