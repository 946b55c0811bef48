"""Gradient-free blocks on oneDNN, which applies GELU and the residual sums inside its products."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from everlearn.backbone.vit import Block, Merge, ViT, attend


@cache
def usable() -> bool:
    """The operator is private to torch, so it is checked before it is trusted."""
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False  # with AVX2 the plain blocks measured faster, and Arm is unmeasured
    with torch.random.fork_rng(devices=[]):
        layer = nn.Linear(8, 8, dtype=torch.float32).requires_grad_(False)
    rows = torch.linspace(-1, 1, 48, dtype=torch.float32).view(2, 3, 8)
    try:
        ours = _added(rows, layer, _linear(layer, _linear(layer, rows, "gelu")))
    except (AttributeError, RuntimeError):
        return False
    return torch.allclose(ours, rows + layer(layer(F.gelu(layer(rows)))), atol=1e-5)


def fused(vit: ViT) -> ViT:
    """The same ViT on the same weights. Passes that need a gradient still run plainly."""
    return vit.with_blocks(_FusedBlock)


def unfused(vit: ViT) -> ViT:
    return vit.with_blocks(lambda each: each.block if isinstance(each, _FusedBlock) else each)


class _FusedBlock(nn.Module):
    def __init__(self, block: Block) -> None:
        super().__init__()
        self.block = block

    def forward(self, tokens: Tensor, prefix: Tensor | None, merge: Merge | None) -> Tensor:
        block = self.block
        inputs = (tokens, prefix, block.query.weight)
        needs_gradient = any(x is not None and x.requires_grad for x in inputs)
        if merge is not None or (torch.is_grad_enabled() and needs_gradient):
            return block(tokens, prefix, merge)
        normed = block.attention_norm(tokens)
        projected = (_linear(layer, normed) for layer in (block.query, block.key, block.value))
        tokens = _added(tokens, block.output, attend(projected, block.heads, prefix))
        return _added(tokens, block.contract, _linear(block.expand, block.mlp_norm(tokens), "gelu"))


def _linear(layer: nn.Linear, rows: Tensor, activation: str = "none") -> Tensor:
    exact = "none" if activation == "gelu" else ""
    return torch.ops.mkldnn._linear_pointwise(rows, layer.weight, layer.bias, activation, [], exact)


def _added(residual: Tensor, layer: nn.Linear, rows: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.binary(
        rows, residual, layer.weight, layer.bias, "add"
    )
