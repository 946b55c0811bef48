"""How the pools of prompts start and grow."""

import numpy as np
import pytest
import torch
from helpers.models import task_of
from helpers.training import encoder_of
from torch.testing import assert_close

from everlearn.recipes.parts import Coda
from everlearn.train.pools import CodaPool

LABELS = [4, 5, 5, 4]
TASKS = [task_of(1, [0, 1]), task_of(2, [2, 3], known=2), task_of(3, LABELS, known=4)]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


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


def test_c_prompt_starts_a_task_from_the_last_ones_tokens(vit):
    first = encoder_of("c-prompt", vit)[1].grown(TASKS[0])
    prompts = first.grown(TASKS[1]).network.prompts
    assert prompts.tokens.shape == (2, 2, 4, 32)
    assert prompts.tokens.abs().max().item() == pytest.approx(32**-0.5, rel=0.01)
    assert torch.equal(*prompts.tokens)
    assert_close(prompts.routes.keys @ prompts.routes.keys.T, torch.eye(4))
