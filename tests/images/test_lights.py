"""Frames in other lights."""

import numpy as np
import pytest
from helpers.pictures import picture

from everlearn.images.lights import LIGHTS, relit

VIEW = np.asarray(picture(56, 56))


@pytest.mark.parametrize("light", LIGHTS)
@pytest.mark.parametrize("seed", range(5))
def test_a_light_changes_the_levels_and_leaves_the_things_where_they_are(light, seed):
    view = relit(VIEW, light, np.random.default_rng(seed))
    assert (view.shape, view.dtype, view.flags.c_contiguous) == (VIEW.shape, np.uint8, True)
    assert np.array_equal(view, relit(VIEW, light, np.random.default_rng(seed)))
    assert np.abs(view - VIEW.astype(int)).mean() > 5
    assert np.corrcoef(view.mean(axis=2).ravel(), VIEW.mean(axis=2).ravel())[0, 1] > 0.3


def test_only_one_light_takes_the_colour_away():
    views = [relit(VIEW, light, np.random.default_rng(0)) for light in LIGHTS]
    assert [bool(np.ptp(view, axis=2).any()) for view in views] == [True, True, False]
