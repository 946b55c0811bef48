"""Drawing new prompts."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from everlearn.train.prompts import new_rows


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_new_rows_are_orthonormal_and_orthogonal_to_trained_rows(rng):
    known = torch.tensor(rng.normal(size=(2, 7, 32)), dtype=torch.float32)
    rows = new_rows(known, 10, rng)
    assert_close(rows @ rows.mT, torch.eye(10).expand(2, -1, -1))
    assert_close(rows @ known.mT, torch.zeros(2, 10, 7))
