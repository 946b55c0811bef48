"""Frozen blocks whose products run in fewer bits. Norms and the residual sums stay in float32."""

import time
from collections.abc import Callable
from functools import cache, partial
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from everlearn.backbone.vit import Block, Merge, ViT, attend
from everlearn.engine.int8 import Int8Linear
from everlearn.errors import cause_of
from everlearn.meters.memory import release_freed_memory

# Kernels that only emulate a precision are several times slower. Noise must not look like one.
MOST_SLOWDOWN = 1.5


class Bfloat16Linear(nn.Module):
    """Its output stays narrow, for flash attention. Unlike float16, no gradient underflows."""

    def __init__(self, weight: Tensor, bias: Tensor, after_gelu: bool = False) -> None:
        super().__init__()
        self.weight, self.bias = (nn.Parameter(each.bfloat16(), False) for each in (weight, bias))

    def forward(self, rows: Tensor) -> Tensor:
        return F.linear(rows.bfloat16(), self.weight, self.bias)


FULL = "float32"
Narrowing = Callable[[Tensor, Tensor, bool], Callable[[Tensor], Tensor]]
"""A weight, its bias and whether it follows a GELU -> the layer."""
NARROW: dict[str, Narrowing] = {
    "int8": Int8Linear,
    "bfloat16": Bfloat16Linear,
}


def narrowed(vit: ViT, narrow: Narrowing) -> ViT:
    """Changed in place, a block at a time, so that both forms are never in memory whole."""
    for index in range(len(vit.blocks)):
        vit.blocks[index] = NarrowBlock(narrow, cast(Block, vit.blocks[index]))
        release_freed_memory()
    return vit


@cache
def obstacle(precision: str, device: torch.device) -> str | None:
    """Why not to use a narrow precision here, if there is a reason."""
    if device.type == "cuda":
        if precision == "int8":
            return "it is for CPUs, and bfloat16 for GPUs"
        return "this GPU lacks it" if torch.cuda.get_device_capability(device) < (8, 0) else None
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(384, 384, dtype=torch.float32, generator=generator) / 384**0.5
    # Rows at their peak throughout are those that would overflow a sum.
    rows, bias = weight[:192].sign(), weight[0]
    plain = partial(F.linear, rows, weight, bias)
    try:
        narrow = partial(NARROW[precision](weight, bias, False), rows)
        right = torch.allclose(narrow().float(), plain(), rtol=0.01, atol=0.1)
    except (AttributeError, RuntimeError) as error:  # the int8 operator is private to torch
        return f"this build of torch cannot run it ({cause_of(error)})"
    if not right:
        return "its products come out wrong on this processor"
    return "it is slower on this processor" if _slowdown(narrow, plain) > MOST_SLOWDOWN else None


def _slowdown(ours: Callable[[], object], plain: Callable[[], object]) -> float:
    """By the best of a few runs on one thread, which a busy machine hardly changes."""

    def seconds(work: Callable[[], object]) -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        best = np.min([(seconds(ours), seconds(plain)) for _ in range(10)], axis=0)
    finally:
        torch.set_num_threads(threads)
    return best[0] / best[1]


class NarrowBlock(nn.Module):
    def __init__(self, narrow: Narrowing, block: Block) -> None:
        super().__init__()

        def linear(*layers: nn.Linear, after_gelu: bool = False) -> Callable[[Tensor], Tensor]:
            weight = torch.cat([layer.weight for layer in layers])
            bias = torch.cat([layer.bias for layer in layers])
            return narrow(weight, bias, after_gelu)

        self.heads = block.heads
        self.attention_norm, self.mlp_norm = block.attention_norm, block.mlp_norm
        self.project = linear(block.query, block.key, block.value)
        self.output, self.expand = linear(block.output), linear(block.expand)
        self.contract = linear(block.contract, after_gelu=True)

    def forward(self, tokens: Tensor, prefix: Tensor | None, merge: Merge | None) -> Tensor:
        queries, keys, values = self.project(self.attention_norm(tokens)).chunk(3, dim=-1)
        if prefix is not None:  # or it would keep keys and values alive beside their longer copies
            queries = queries.contiguous()
        tokens = tokens + self.output(attend((queries, keys, values), self.heads, prefix, merge))
        del queries, keys, values
        if merge is not None:
            tokens = merge(tokens)
        return tokens + self.contract(F.gelu(self.expand(self.mlp_norm(tokens))))
