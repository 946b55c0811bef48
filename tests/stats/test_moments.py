"""Class means and the pooled scatter."""

import numpy as np
import pytest
from helpers.features import WIDTH, assert_close, draw, moments_of, noise_of
from numpy.linalg import norm

from everlearn.stats.moments import Moments, drift_between


@pytest.mark.parametrize("seed", range(5))
def test_moments_do_not_depend_on_how_images_are_split(seed):
    features, labels = draw([1, 7, 30, 2], seed, views=2)
    moments = Moments.zeros(classes=4, features=WIDTH)
    cuts = sorted(np.random.default_rng(seed).integers(41, size=5).tolist())
    for part in np.split(np.arange(40), cuts):
        moments = moments.added(features[part], labels[part])

    means = np.stack([features[labels == label].mean(axis=(0, 1)) for label in range(4)])
    distances = (features - means[labels, None]).reshape(-1, WIDTH)
    assert (moments.counts.tolist(), moments.images) == ([1, 7, 30, 2], 40)
    assert_close(moments.means, means)
    assert_close(moments.scatter, distances.T @ distances / 2, atol=1e-4, rtol=1e-4)


def test_drift_that_is_affine_is_followed():
    (old, labels), (others, _) = draw([20] * 3), draw([200] * 10, seed=1)
    change = np.eye(WIDTH, dtype=np.float32) + 0.1 * noise_of(WIDTH, WIDTH)
    stale, true = (moments_of(each, labels) for each in (old, old @ change + 1))
    moved = stale.mapped(*drift_between(others[:, 0], others[:, 0] @ change + 1))
    assert norm(moved.means - true.means) < 0.02 * norm(stale.means - true.means)
    assert norm(moved.scatter - true.scatter) < 0.05 * norm(stale.scatter - true.scatter)
    assert_close(stale.mapped(*drift_between(others[0], others[0] + 1)).means, stale.means + 1)
