"""Other ways to run a ViT's blocks in training: recomputed, or on ONNX Runtime."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn

from everlearn.train.vit import Block, TokenMerger, ViT


def recomputing(vit: ViT) -> ViT:
    """The same ViT on the same weights, with every full block recomputed."""
    return vit.with_blocks(_RecomputedBlock)


class _RecomputedBlock(nn.Module):
    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block = block

    def forward(self, tokens: Tensor, prefix: Tensor | None, merge: TokenMerger | None) -> Tensor:
        trained = [weight for weight in self.block.parameters() if weight.requires_grad]
        return _Recompute.apply(self.block, merge, tokens, prefix, *trained)


class _Recompute(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        block: nn.Module,
        merge: TokenMerger | None,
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


class OnnxBlock(Block):
    """A block's twin, which shares its layers for the passes that it leaves to torch."""

    session: Any

    def __init__(self, block: Block, session: Any) -> None:
        vars(self).update(vars(block), session=session)

    def forward(self, tokens: Tensor, prefix: Tensor | None, merge: TokenMerger | None) -> Tensor:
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
