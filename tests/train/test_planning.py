"""Measuring the memory that tensors take."""

from copy import deepcopy

import pytest
import torch
from helpers.training import normal

from everlearn.runtime.units import MIB
from everlearn.train.linear import NARROW, quantised
from everlearn.train.planning import live_peak_bytes, saved_bytes


def test_tensor_meters_on_a_known_computation():
    weight, rows = torch.ones(256, 256), torch.ones(1024, 256, requires_grad=True)
    assert saved_bytes(lambda: (rows @ weight).exp().sin().sum(), [weight]) == MIB
    assert live_peak_bytes(lambda: rows.detach().exp().sin().cos(), "cpu") == 2 * MIB


@pytest.mark.parametrize("name", NARROW)
def test_narrow_weights_are_not_planned_for_as_activations(vit, name):
    def saved(vit):
        tokens = normal(1, 2, 32).requires_grad_()
        return saved_bytes(lambda: vit(tokens), vit.parameters())

    assert saved(quantised(deepcopy(vit), NARROW[name])) <= saved(vit)
