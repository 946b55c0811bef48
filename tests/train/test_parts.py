"""The pool, the samplers and the head, each against its definition."""

from itertools import permutations
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers.models import task_of
from torch.testing import assert_close

from everlearn.recipes.parts import Coda, Critical, MaskedLinear, TopK, Uniform, floor_share
from everlearn.train.heads import build_head
from everlearn.train.network import keep_patches
from everlearn.train.pools import CodaPool
from everlearn.train.prompts import new_rows


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_new_rows_are_orthonormal_and_orthogonal_to_trained_rows(rng):
    known = torch.tensor(rng.normal(size=(2, 7, 32)), dtype=torch.float32)
    rows = new_rows(known, 10, rng)
    assert_close(rows @ rows.mT, torch.eye(10).expand(2, -1, -1))
    assert_close(rows @ known.mT, torch.zeros(2, 10, 7))


def test_the_pool_grows_past_its_width_with_unit_rows(vit, rng):
    pool = CodaPool(Coda(), vit.shape)
    for _ in range(5):
        pool.begin_task(task_of(_))
    keys = torch.cat([pool.earlier.keys, pool.current.keys], dim=1)
    assert keys.shape == (5, 50, 32)
    assert_close(keys.norm(dim=-1), torch.ones(5, 50))
    assert_close(keys[:, :32] @ keys[:, :32].mT, torch.eye(32).expand(5, -1, -1))


def test_the_orthogonality_penalty(vit, rng):
    pool = CodaPool(Coda(components=2, orthogonality=0.1), vit.shape)
    pool.begin_task(task_of(1))
    pool.begin_task(task_of(2))
    assert pool.penalty() < 1e-10
    pool.current.keys[0, 0] = pool.earlier.keys[0, 1]
    # Two of the 16 entries of one block's matrix are off by 1, and there are five blocks.
    assert pool.penalty().item() == pytest.approx(0.1 * 2 / 16 / 5)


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


def test_the_head_starts_uniform_and_keeps_its_rows(vit, rng):
    head = build_head(MaskedLinear(), vit.shape.width)
    head.begin_task(task_of(1, range(100)))
    first = head.weight.clone()
    head.begin_task(task_of(2, range(99, 103), known=100))
    assert head.weight.shape == (103, 32)
    assert torch.equal(head.weight[:100], first)
    assert first.abs().max().item() == pytest.approx(32**-0.5, rel=0.01)
    assert first.std().item() == pytest.approx((3 * 32) ** -0.5, rel=0.05)


def test_the_loss_sees_only_the_tasks_classes(vit, rng):
    head = build_head(MaskedLinear(), vit.shape.width)
    head.begin_task(task_of(1, range(5)))
    features = torch.tensor(rng.normal(size=(2, 32)), dtype=torch.float32)
    loss = head.loss(features, torch.tensor([4, 1]), torch.tensor([1, 4]))
    assert_close(loss, F.cross_entropy(head(features)[:, [1, 4]], torch.tensor([1, 0])))
