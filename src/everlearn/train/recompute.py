"""Blocks that keep only their input, and run again during the backward pass.

`torch.utils.checkpoint` does the same, but imports torch's compiler, which takes more memory than
recomputing saves.
"""

from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn

from everlearn.train.vit import Merge, ViT


def recomputing(vit: ViT) -> ViT:
    """The same ViT on the same weights, with every full block recomputed."""
    return vit.with_blocks(_RecomputedBlock)


class _RecomputedBlock(nn.Module):
    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block = block

    def forward(self, tokens: Tensor, prefix: Tensor | None, merge: Merge | None) -> Tensor:
        trained = [weight for weight in self.block.parameters() if weight.requires_grad]
        return _Recompute.apply(self.block, merge, tokens, prefix, *trained)


class _Recompute(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        block: nn.Module,
        merge: Merge | None,
        tokens: Tensor,
        prefix: Tensor | None,
        *trained: Tensor,
    ) -> Any:
        ctx.block, ctx.merge, ctx.trained = block, merge, trained
        ctx.save_for_backward(tokens, prefix)
        return block(tokens, prefix, merge)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        needs = ctx.needs_input_grad[2:]
        inputs: list[Any] = [
            None if saved is None else saved.detach().requires_grad_(needed)
            for saved, needed in zip(ctx.saved_tensors, needs, strict=False)
        ]
        with torch.enable_grad():
            # Through a scalar, because `backward(gradient)` imports sympy to compare shapes.
            product = (ctx.block(*inputs, ctx.merge) * gradient).sum()
        found = iter(torch.autograd.grad(product, list(compress([*inputs, *ctx.trained], needs))))
        return None, None, *(next(found) if needed else None for needed in needs)
