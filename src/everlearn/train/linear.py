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
# The last arguments of oneDNN's int8 product: no bias, an unscaled float32 output, no activation.
PLAIN_FLOAT_OUTPUT: tuple[Any, ...] = (None, 1.0, 0, torch.float32, "none", [], "")


class NarrowLinear(nn.Module):
    """A frozen linear layer whose product is worked out in fewer bits than float32."""

    @abstractmethod
    def product(self, rows: Tensor) -> Tensor: ...

    def forward(
        self, rows: Tensor, *, gelu: bool = False, residual: Tensor | None = None
    ) -> Tensor:
        return with_epilogue(self.product(rows), gelu=gelu, residual=residual)


Narrowing = Callable[[Tensor, Tensor, bool], NarrowLinear]
"""Makes a narrow layer from a weight, its bias, and whether the layer follows a GELU."""


class Bfloat16Linear(NarrowLinear):
    """Leaves its output in bfloat16, for flash attention. In float16, gradients would underflow."""

    def __init__(self, weight: Tensor, bias: Tensor, after_gelu: bool = False) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight.bfloat16(), requires_grad=False)
        self.bias = nn.Parameter(bias.bfloat16(), requires_grad=False)

    def product(self, rows: Tensor) -> Tensor:
        return F.linear(rows.bfloat16(), self.weight, self.bias)


class Int8Linear(NarrowLinear):
    """Multiplies in int8 on oneDNN, in the forward and the backward pass."""

    def __init__(self, weight: Tensor, bias: Tensor, after_gelu: bool = False) -> None:
        super().__init__()
        self.bias = bias
        self.backward_product = _Int8Product(weight.T, ZERO)
        self.forward_product = _Int8Product(weight, ZERO_AFTER_GELU if after_gelu else ZERO)

    def product(self, rows: Tensor) -> Tensor:
        if rows.requires_grad:
            return _StraightThrough.apply(rows, self)
        return self.forward_product(rows, self.bias)


NARROW: dict[str, Narrowing] = {"int8": Int8Linear, "bfloat16": Bfloat16Linear}


def quantised(vit: ViT, narrow: Narrowing) -> ViT:
    """The same ViT, with narrow linear layers in every block but the first and the last.

    It is changed in place, a block at a time, so that both forms are never in memory whole.
    """

    def joined(*layers: Any, after_gelu: bool = False) -> Any:
        weight = torch.cat([layer.weight for layer in layers])
        return narrow(weight, torch.cat([layer.bias for layer in layers]), after_gelu)

    for block in cast(list[Block], vit.blocks)[1:]:
        block.qkv = joined(block.query, block.key, block.value)  # so that its input is rounded once
        del block.query, block.key, block.value
        block.output = joined(block.output)
        block.expand = joined(block.expand)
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
    rows = weight[:192].sign()
    bias = weight[0]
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
    """The ratio of best times over a few runs on one thread, which a busy machine hardly moves."""

    def seconds(work: Callable[[], object]) -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        turns = [(seconds(ours), seconds(plain)) for _ in range(10)]
    finally:
        torch.set_num_threads(threads)
    our_best, plain_best = np.min(turns, axis=0)
    return our_best / plain_best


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
        self.zero = zero
        self.weight_zeros = torch.zeros(len(weight), dtype=torch.long)
        # The cast rounds down. A whole row of these is added faster than one number is.
        self.offsets = torch.full(weight.shape[1:], zero + 0.5, dtype=torch.float32)

    def __call__(self, rows: Tensor, bias: Tensor | None = None) -> Tensor:
        levels = 255 - self.zero
        peaks = token_peaks(rows, self.zero)
        shifted = torch.addcdiv(self.offsets, rows, peaks, value=levels).numpy()
        with np.errstate(invalid="ignore"):  # a row of zeros or infinities is set by its peak
            rows = torch.from_numpy(shifted.astype(np.uint8))  # five times as fast as torch's cast
        del shifted
        # Each operand comes with its scale and zero point.
        left = (rows, 1 / levels, self.zero)
        right = (self.packed, self.scales, self.weight_zeros)
        sums = torch.ops.onednn.qlinear_pointwise.default(*left, *right, *PLAIN_FLOAT_OUTPUT)
        return sums.mul_(peaks) if bias is None else torch.addcmul(bias, sums, peaks, out=sums)


class _StraightThrough(torch.autograd.Function):
    """The straight-through estimator: an int8 product whose gradient ignores the rounding."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, layer: Int8Linear) -> Tensor:
        ctx.layer = layer
        return layer.forward_product(rows.detach(), layer.bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return ctx.layer.backward_product(gradient.contiguous()), None


class SteadyLinear(nn.Module):
    """A linear layer whose product with one row is the same on any number of threads.

    An image must get the same answer alone, on all cores, as among others, on one lane's cores.
    The last digits of torch's product differ between the two, and where they are those of a query,
    the int8 pass that follows rounds them into other features.
    """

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
    """The same ViT, changed in place so that the threads do not alter its last block's result."""
    _swap_linears(vit.last_block, SteadyLinear)
    # The threads then change only digits that float32 drops.
    vit.last_block.product = lambda left, right: (left.double() @ right.double()).float()
    return vit


class OneDnnLinear(nn.Module):
    """A float32 linear layer on oneDNN, with its epilogue fused, where no gradient is needed.

    torch's own product runs on MKL. Where MKL leaves AVX-512 unused, as it is reported to on AMD's
    processors, this makes a task a quarter to a third faster. Elsewhere it gains little.
    """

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
        if gelu:
            return product(rows, weight, bias, "gelu", [], "none")  # "none": no approximation
        return product(rows, weight, bias, "none", [], "")


def on_onednn(vit: ViT) -> ViT:
    """The same ViT, changed in place to run its full blocks on oneDNN."""
    for block in vit.blocks:
        _swap_linears(block, OneDnnLinear)
    return vit


def _swap_linears(block: nn.Module, kind: Callable[[nn.Linear], nn.Module]) -> None:
    for name, layer in list(block.named_children()):
        if isinstance(layer, nn.Linear):
            setattr(block, name, kind(layer))


@cache
def onednn_is_faster() -> bool:
    """Whether to use `OneDnnLinear`. Its operator is private to torch, so it is tried first."""
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False  # with AVX2 the plain layers measured faster, and Arm is unmeasured
    with torch.random.fork_rng(devices=[]):
        plain = nn.Linear(8, 8, dtype=torch.float32).requires_grad_(False)
    fused = OneDnnLinear(plain)
    rows = torch.linspace(-1, 1, 48, dtype=torch.float32).view(2, 3, 8)
    try:
        ours = fused(fused(fused(rows, gelu=True)), residual=rows)
    except (AttributeError, RuntimeError):
        return False
    return torch.allclose(ours, rows + plain(plain(F.gelu(plain(rows)))), atol=1e-5)
