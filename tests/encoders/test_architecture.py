"""What follows from a ViT's shape."""

import pytest

from everlearn.encoders.architecture import Architecture
from everlearn.recipes.parts import Merged


def test_tome_follows_the_supplements_table():
    paper, finer = (Architecture(224, patch, 192, 12, 3, 768) for patch in (16, 14))
    pairs = [Merged(drop=n / 10).pairs(paper.patches) for n in range(8)]
    assert pairs == [0, 6, 9, 12, 15, 19, 26, 38]
    assert Merged(drop=0.4).pairs(finer.patches) == round(15 * 256 / 196)
    assert paper.merged_share(Merged(drop=0.1).pairs(paper.patches)) == pytest.approx(6 * 5.5 / 197)
