"""What follows from a ViT's shape."""

import pytest

from everlearn.encoders.architecture import Architecture, usual_pools
from everlearn.recipes.parts import Merged


def test_tome_follows_the_supplements_table():
    paper, finer = (Architecture(224, patch, 192, 12, 3, 768) for patch in (16, 14))
    pairs = [Merged(drop=n / 10).pairs(paper.patches) for n in range(8)]
    assert pairs == [0, 6, 9, 12, 15, 19, 26, 38]
    assert Merged(drop=0.4).pairs(finer.patches) == round(15 * 256 / 196)
    assert paper.merged_share(Merged(drop=0.1).pairs(paper.patches)) == pytest.approx(6 * 5.5 / 197)


@pytest.mark.parametrize(("size", "side"), [(56, 4), (112, 8), (224, 8), (448, 16)])
def test_each_place_is_a_mean_of_the_patches_around_it(size, side):
    shape = Architecture(size, 14, 384, 12, 6, 1536, pools=usual_pools(12))
    weights = shape.place_weights()
    assert (shape.places, weights.shape) == (side**2, (side**2, shape.patches))
    assert weights.sum(axis=1) == pytest.approx(1)
    assert (weights.max(axis=0) > 0.05).all()  # no patch is left out
    assert (weights[0] > 0).sum() <= 9
