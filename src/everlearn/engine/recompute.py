"""Blocks that keep only their input, and run again during the backward pass.

`torch.utils.checkpoint` does the same, but imports torch's compiler, which takes more memory than
recomputing saves.
"""

from typing import Any

import torch
from torch import Tensor, nn

from everlearn.backbone.vit import ViT


def recomputing(vit: ViT) -> ViT:
    """The same ViT on the same weights, with every full block recomputed."""
    return vit.with_blocks(_RecomputedBlock)


class _RecomputedBlock(nn.Module):
    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block = block

    def forward(self, tokens: Tensor, prefix: Tensor | None) -> Tensor:
        return _Recompute.apply(self.block, tokens, prefix)


class _Recompute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, block: nn.Module, tokens: Tensor, prefix: Tensor | None) -> Any:
        ctx.block = block
        ctx.save_for_backward(tokens, prefix)
        return block(tokens, prefix)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        inputs = [
            None if saved is None else saved.detach().requires_grad_(needed)
            for saved, needed in zip(ctx.saved_tensors, ctx.needs_input_grad[1:], strict=True)
        ]
        with torch.enable_grad():
            # Through a scalar, because `backward(gradient)` imports sympy to compare shapes.
            (ctx.block(*inputs) * gradient).sum().backward()
        return None, *(None if given is None else given.grad for given in inputs)
