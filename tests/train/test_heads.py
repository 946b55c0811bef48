"""The linear head, against its definition."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers.models import task_of
from torch.testing import assert_close

from everlearn.recipes.parts import MaskedLinear
from everlearn.train.heads import build_head


@pytest.fixture
def rng():
    return np.random.default_rng(0)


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
