"""Other ways to run a ViT's blocks in training: recomputed, or on ONNX Runtime."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn

from everlearn.train.vit import Block, TokenMerger, ViT


def recomputing(vit: ViT) -> ViT:
    """A ViT on the same weights whose blocks keep only their input, and run again for gradients.

    `torch.utils.checkpoint` does the same, but imports torch's compiler, which takes more memory
    than recomputing saves.
    """
    return vit.with_blocks(_RecomputedBlock)


class _RecomputedBlock(nn.Module):
    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block = block

    def forward(self, tokens: Tensor, prefix: Tensor | None, merger: TokenMerger | None) -> Tensor:
        trained = [weight for weight in self.block.parameters() if weight.requires_grad]
        return _Recompute.apply(self.block, merger, tokens, prefix, *trained)


class _Recompute(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        block: nn.Module,
        merger: TokenMerger | None,
        tokens: Tensor,
        prefix: Tensor | None,
        *trained: Tensor,
    ) -> Any:
        ctx.block = block
        ctx.merger = merger
        ctx.trained = trained
        ctx.save_for_backward(tokens, prefix)
        return block(tokens, prefix, merger)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        needs = ctx.needs_input_grad[2:]  # of the tokens, the prefix and each trained weight
        inputs: list[Any] = [
            None if saved is None else saved.detach().requires_grad_(needed)
            for saved, needed in zip(ctx.saved_tensors, needs, strict=False)
        ]
        with torch.enable_grad():
            # Through a scalar, because `backward(gradient)` imports sympy to compare shapes.
            product = (ctx.block(*inputs, ctx.merger) * gradient).sum()
        wanted = list(compress([*inputs, *ctx.trained], needs))
        found = iter(torch.autograd.grad(product, wanted))
        return None, None, *(next(found) if needed else None for needed in needs)


class OnnxBlock(Block):
    """An int8 block that runs on ONNX Runtime wherever no gradient is needed.

    On a Xeon with AVX-512, that makes a `cps` task a fifth to a third faster. With AVX2 it gains
    little.
    """

    session: Any

    def __init__(self, block: Block, session: Any) -> None:
        # It shares the block's layers and hooks, for the passes that it leaves to torch.
        vars(self).update(vars(block), session=session)

    def forward(self, tokens: Tensor, prefix: Tensor | None, merger: TokenMerger | None) -> Tensor:
        empty_prefix = tokens[:, :0]
        halves = (empty_prefix if prefix is None else prefix).unflatten(1, (2, -1))
        needs_gradient = torch.is_grad_enabled() and (tokens.requires_grad or halves.requires_grad)
        if needs_gradient or merger is not None:
            return super().forward(tokens, prefix, merger)
        outputs = torch.empty_like(tokens)
        images = zip(tokens.detach().numpy(), halves.detach().numpy(), outputs.numpy(), strict=True)
        for image_tokens, image_prefix, output in images:
            inputs = {"tokens": image_tokens[None], "prefix": image_prefix}
            [output[:]] = self.session.run(None, inputs)
        return outputs


def on_onnx(vit: ViT, sessions: Sequence[Any]) -> ViT:
    """A ViT on the same weights whose full blocks, from the second on, each use their session."""
    session_of = dict(zip(vit.blocks[1:], sessions, strict=True))
    return vit.with_blocks(
        lambda block: OnnxBlock(block, session_of[block]) if block in session_of else block
    )
