"""Which patches each sampler keeps."""

from itertools import permutations
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from everlearn.recipes.parts import Critical, TopK, Uniform, floor_share
from everlearn.train.network import keep_patches


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def kept_by(sampler, scores, rng, special=1):
    """Run a sampler on tokens that hold their own patch number."""
    images, patches = scores.shape
    tokens = torch.arange(-special, patches).expand(images, -1)[..., None]
    noise = torch.tensor(rng.gumbel(size=scores.shape))
    chosen = sampler.kept(SimpleNamespace(patch_scores=scores), noise)
    kept = keep_patches(tokens, special, chosen)[..., 0]
    assert (kept[:, :special] == torch.arange(-special, 0)).all()
    return kept[:, special:]


@pytest.mark.parametrize("kind", [Critical, Uniform, TopK])
def test_token_counts_follow_the_supplements_table(kind, rng):
    for tenths, dropped in enumerate([19, 39, 58, 78, 98, 117, 137], 1):
        kept = kept_by(kind(drop=tenths / 10), torch.ones(1, 196), rng, special=5)
        assert len(kept[0].unique()) == kept.shape[1] == 196 - dropped


def test_a_share_is_not_lost_to_rounding():
    assert [floor_share(0.29, 100), floor_share(0.4, 20), floor_share(0.4, 2)] == [29, 8, 0]


@pytest.mark.parametrize(
    ("sampler", "sharpness"), [(Critical(drop=0.5, temperature=0.1), 10), (Uniform(drop=0.5), 0)]
)
def test_patches_are_drawn_without_replacement_from_the_softmax(sampler, sharpness, rng):
    scores = torch.tensor([0.0, 0.05, 0.1, 0.2])
    kept = kept_by(sampler, scores.expand(40000, -1), rng)
    chance = (scores * sharpness).softmax(0)
    for first, second in permutations(range(4), 2):
        seen = (kept == torch.tensor([first, second])).all(1).float().mean()
        assert abs(seen - chance[first] * chance[second] / (1 - chance[first])) < 0.007


@pytest.mark.parametrize("sampler", [TopK(drop=0.5), Critical(drop=0.5, temperature=1e-40)])
def test_top_k_and_a_tiny_temperature_keep_the_best_patches(sampler, rng):
    assert kept_by(sampler, torch.tensor([[1.0, 90.0, 2.0, 50.0]]), rng).tolist() == [[1, 3]]
