"""The ViT's own blocks."""

import torch
from torch.testing import assert_close


def test_a_prefix_joins_keys_and_values_alike_in_the_last_block(vit):
    generator = torch.Generator().manual_seed(0)
    tokens, prefix = torch.randn(2, 23, 32, generator=generator).split([17, 6], dim=1)
    whole = type(vit.blocks[0])(vit.shape)
    whole.load_state_dict(vit.last_block.state_dict())
    assert_close(vit.last_block(tokens, prefix, None)[0], whole(tokens, prefix, None)[:, 0])
