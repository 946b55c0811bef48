"""Faster linear layers for a frozen ViT's blocks: in fewer bits, or fused on oneDNN.

Norms and the residual sums stay in float32.
"""

import time
from abc import abstractmethod
from collections.abc import Callable
from functools import cache, partial
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from everlearn.encoders.int8 import LEAST_PEAK_AFTER_GELU, ZERO, ZERO_AFTER_GELU, weight_levels
from everlearn.errors import cause_of
from everlearn.runtime.device import release_freed_memory
from everlearn.train.vit import Block, ViT, with_epilogue

# Kernels that only emulate a precision are several times slower. Noise must not look like one.
MOST_SLOWDOWN = 1.5


class NarrowLinear(nn.Module):
    """It is made from a weight, its bias and whether it follows a GELU."""

    @abstractmethod
    def product(self, rows: Tensor) -> Tensor: ...

    def forward(
        self, rows: Tensor, *, gelu: bool = False, residual: Tensor | None = None
    ) -> Tensor:
        return with_epilogue(self.product(rows), gelu=gelu, residual=residual)


Narrowing = Callable[[Tensor, Tensor, bool], NarrowLinear]


class Bfloat16Linear(NarrowLinear):
    """Its output stays narrow, for flash attention. Unlike float16, no gradient underflows."""

    def __init__(self, weight: Tensor, bias: Tensor, after_gelu: bool = False) -> None:
        super().__init__()
        self.weight, self.bias = (nn.Parameter(each.bfloat16(), False) for each in (weight, bias))

    def product(self, rows: Tensor) -> Tensor:
        return F.linear(rows.bfloat16(), self.weight, self.bias)


class Int8Linear(NarrowLinear):
    """On oneDNN, forward and backward."""

    def __init__(self, weight: Tensor, bias: Tensor, after_gelu: bool = False) -> None:
        super().__init__()
        self.bias, self.transposed = bias, _Int8Product(weight.T, ZERO)
        self.straight = _Int8Product(weight, ZERO_AFTER_GELU if after_gelu else ZERO)

    def product(self, rows: Tensor) -> Tensor:
        if rows.requires_grad:
            return _StraightThrough.apply(rows, self)
        return self.straight(rows, self.bias)


NARROW: dict[str, Narrowing] = {"int8": Int8Linear, "bfloat16": Bfloat16Linear}


def quantised(vit: ViT, narrow: Narrowing) -> ViT:
    """Changed in place, a block at a time, so that both forms are never in memory whole."""

    def joined(*layers: Any, after_gelu: bool = False) -> Any:
        weight = torch.cat([layer.weight for layer in layers])
        return narrow(weight, torch.cat([layer.bias for layer in layers]), after_gelu)

    for block in cast(list[Block], vit.blocks)[1:]:
        block.qkv = joined(block.query, block.key, block.value)  # so that its input is rounded once
        del block.query, block.key, block.value
        block.output, block.expand = joined(block.output), joined(block.expand)
        block.contract = joined(block.contract, after_gelu=True)
        release_freed_memory()
    return vit


@cache
def unsupported_reason(precision: str, device: torch.device) -> str | None:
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
    if precision == "int8" and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512"):
        return None  # known to be faster, and a busy machine must not change a run's precision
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


def token_peaks(rows: Tensor, zero: int) -> Tensor:
    """[..., I] -> the value of each row that the highest byte stands for [..., 1]."""
    if zero == ZERO:
        return rows.abs().amax(dim=-1, keepdim=True)
    return rows.amax(dim=-1, keepdim=True).clamp_(min=LEAST_PEAK_AFTER_GELU)


class _Int8Product:
    """Rows [..., I] times a weight [O, I], transposed."""

    def __init__(self, weight: Tensor, zero: int) -> None:
        levels, self.scales = map(torch.from_numpy, weight_levels(weight.numpy()))
        self.packed = torch.ops.onednn.qlinear_prepack(levels, None)
        self.zero, self.weight_zeros = zero, torch.zeros(len(weight), dtype=torch.long)
        # The cast rounds down. A whole row of these is added faster than one number is.
        self.offsets = torch.full(weight.shape[1:], zero + 0.5, dtype=torch.float32)

    def __call__(self, rows: Tensor, bias: Tensor | None = None) -> Tensor:
        levels, peaks = 255 - self.zero, token_peaks(rows, self.zero)
        shifted = torch.addcdiv(self.offsets, rows, peaks, value=levels).numpy()
        with np.errstate(invalid="ignore"):  # a row of zeros or infinities is set by its peak
            rows = torch.from_numpy(shifted.astype(np.uint8))  # five times as fast as torch's cast
        del shifted
        sums = torch.ops.onednn.qlinear_pointwise.default(
            *(rows, 1 / levels, self.zero, self.packed, self.scales, self.weight_zeros),
            *(None, 1.0, 0, torch.float32, "none", [], ""),
        )
        return sums.mul_(peaks) if bias is None else torch.addcmul(bias, sums, peaks, out=sums)


class _StraightThrough(torch.autograd.Function):
    """The gradient ignores the rounding."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, layer: Int8Linear) -> Tensor:
        ctx.layer = layer
        return layer.straight(rows.detach(), layer.bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return ctx.layer.transposed(gradient.contiguous()), None


class SteadyLinear(nn.Module):
    """One row's product is the same on any number of threads, which torch's is not."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias

    def forward(
        self, rows: Tensor, *, gelu: bool = False, residual: Tensor | None = None
    ) -> Tensor:
        if rows.requires_grad or rows.shape[:-1] != (1,):
            return with_epilogue(
                F.linear(rows, self.weight, self.bias), gelu=gelu, residual=residual
            )
        products = np.einsum("bi,oi->bo", rows.numpy(), self.weight.numpy())
        return with_epilogue(torch.from_numpy(products) + self.bias, gelu=gelu, residual=residual)


def steadied(vit: ViT) -> ViT:
    """Changed in place. In int8, a query's last digits would be rounded into other answers."""
    _swap_linears(vit.last_block, SteadyLinear)
    # The threads then change only digits that float32 drops.
    vit.last_block.product = lambda left, right: (left.double() @ right.double()).float()
    return vit


class OneDnnLinear(nn.Module):
    """It applies GELU or the residual sum inside its product, where no gradient is needed."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias

    def forward(
        self, rows: Tensor, *, gelu: bool = False, residual: Tensor | None = None
    ) -> Tensor:
        weight, bias = self.weight, self.bias
        needs_gradient = rows.requires_grad or (residual is not None and residual.requires_grad)
        if needs_gradient or torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
            return with_epilogue(F.linear(rows, weight, bias), gelu=gelu, residual=residual)
        product = torch.ops.mkldnn._linear_pointwise
        if residual is not None:
            return product.binary(rows, residual, weight, bias, "add")
        return product(rows, weight, bias, *(("gelu", [], "none") if gelu else ("none", [], "")))


def on_onednn(vit: ViT) -> ViT:
    """Changed in place, on the same weights."""
    for block in vit.blocks:
        _swap_linears(block, OneDnnLinear)
    return vit


def _swap_linears(block: nn.Module, kind: Callable[[nn.Linear], nn.Module]) -> None:
    for name, layer in list(block.named_children()):
        if isinstance(layer, nn.Linear):
            setattr(block, name, kind(layer))


@cache
def onednn_is_faster() -> bool:
    """The operator is private to torch, so it is checked before it is trusted."""
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False  # with AVX2 the plain layers measured faster, and Arm is unmeasured
    with torch.random.fork_rng(devices=[]):
        plain = nn.Linear(8, 8, dtype=torch.float32).requires_grad_(False)
    rows, fused = torch.linspace(-1, 1, 48, dtype=torch.float32).view(2, 3, 8), OneDnnLinear(plain)
    try:
        ours = fused(fused(fused(rows, gelu=True)), residual=rows)
    except (AttributeError, RuntimeError):
        return False
    return torch.allclose(ours, rows + plain(plain(F.gelu(plain(rows)))), atol=1e-5)
