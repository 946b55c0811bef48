"""Our optimisers, against torch's."""

import pytest
import torch
from torch.testing import assert_close

from everlearn.recipes.parts import Adam, Sgd
from everlearn.train.optimisers import Optimiser


@pytest.mark.parametrize(
    ("rule", "kind", "options"),
    [
        (Adam(), torch.optim.Adam, {}),
        (Sgd(decay=0.1), torch.optim.SGD, {"momentum": 0.9, "weight_decay": 0.1}),
    ],
)
def test_optimisers_match_torchs_with_clipping_and_a_weight_that_rests(rule, kind, options):
    generator = torch.Generator().manual_seed(0)
    ours = [torch.randn(4, 3, generator=generator) for _ in range(2)]
    theirs = [weight.clone() for weight in ours]
    optimiser, reference = Optimiser(rule, clip=1.0), kind(theirs, **options)
    for step in range(12):
        for index in range(2 if step % 3 else 1):
            ours[index].grad = torch.randn(4, 3, generator=generator) * (0.05 if step % 2 else 5)
            theirs[index].grad = ours[index].grad.clone()
        reference.param_groups[0]["lr"] = rate = 0.1 / (1 + step)
        torch.nn.utils.clip_grad_norm_(theirs, 1.0)
        reference.step()
        reference.zero_grad()
        optimiser.step(ours, rate)
    assert_close(ours, theirs)
