"""A recipe's stages and its schedule."""

import math
from dataclasses import replace

import pytest

from everlearn.recipes.catalogue import recipe_of
from everlearn.recipes.recipe import Training


def test_stages():
    def stages(method):
        return [(stage.epochs, stage.tokens.name) for stage in recipe_of(method).stages()]

    assert stages("cps") == [(range(8), "critical"), (range(8, 20), "all")]
    assert stages("coda") == [(range(20), "all")]


def test_the_schedule():
    training = Training(epochs=11)
    rates = [training.rate_in(epoch) for epoch in (0, 5, 10)]
    assert rates == pytest.approx([1e-3, 1e-3 * math.cos(99 * math.pi / 400), 1.5707e-5], rel=1e-4)
    assert replace(training, epochs=1).rate_in(0) == 1e-3
    delayed, half = (replace(training, schedule=each) for each in ("delayed", "half-cosine"))
    assert [delayed.rate_in(epoch) for epoch in (0, 1, 6)] == [1e-3, 1e-3, rates[1]]
    assert replace(half, epochs=6).rate_in(4) == pytest.approx(0.25e-3)
