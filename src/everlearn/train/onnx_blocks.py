"""Training's passes that need no gradient, on ONNX Runtime's faster int8 kernels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from everlearn.train.vit import Block, Merge, ViT


class OnnxBlock(Block):
    """A block's twin, which shares its layers for the passes that it leaves to torch."""

    session: Any

    def __init__(self, block: Block, session: Any) -> None:
        vars(self).update(vars(block), session=session)

    def forward(self, tokens: Tensor, prefix: Tensor | None, merge: Merge | None) -> Tensor:
        halves = (tokens[:, :0] if prefix is None else prefix).unflatten(1, (2, -1))
        if merge is not None or (
            torch.is_grad_enabled() and (tokens.requires_grad or halves.requires_grad)
        ):
            return super().forward(tokens, prefix, merge)
        outputs = torch.empty_like(tokens)
        images = zip(tokens.detach().numpy(), halves.detach().numpy(), outputs.numpy(), strict=True)
        for own, own_halves, output in images:
            [output[:]] = self.session.run(None, {"tokens": own[None], "prefix": own_halves})
        return outputs


def on_onnx(vit: ViT, sessions: Sequence[Any]) -> ViT:
    """There is a session for each block from the second on."""
    twins = dict(zip(vit.blocks[1:], sessions, strict=True))
    return vit.with_blocks(
        lambda block: OnnxBlock(block, twins[block]) if block in twins else block
    )
