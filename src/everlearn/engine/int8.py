"""Frozen linear layers in 8-bit integers on oneDNN, forward and backward.

Each token has a scale of its own. One scale for a whole tensor costs accuracy, and makes an image's
features depend on the rest of its batch.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

LEAST_GELU = -0.17
# The byte that stands for 0. GELU hardly goes below it, so its outputs get more levels above.
ZERO, ZERO_AFTER_GELU = 128, 16


class Int8Linear:
    def __init__(self, weight: Tensor, bias: Tensor, after_gelu: bool = False) -> None:
        self.bias, self.product = bias, _Product(weight, ZERO_AFTER_GELU if after_gelu else ZERO)
        self.transposed = _Product(weight.T, ZERO)

    def __call__(self, rows: Tensor) -> Tensor:
        if rows.requires_grad:
            return _StraightThrough.apply(rows, self)
        return self.product(rows, self.bias)


class _Product:
    """Rows [..., I] times a weight [O, I], transposed."""

    def __init__(self, weight: Tensor, zero: int) -> None:
        levels, self.scales = weight_levels(weight)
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


def token_peaks(rows: Tensor, zero: int) -> Tensor:
    """[..., I] -> the value of each row that the highest byte stands for [..., 1]."""
    if zero == ZERO:
        return _peaks(rows)
    return rows.amax(dim=-1, keepdim=True).clamp_(min=-LEAST_GELU * (255 - zero) / zero)


def weight_levels(weight: Tensor) -> tuple[Tensor, Tensor]:
    """[O, I] -> its bytes, and the scale of each output [O]."""
    # Without VNNI, x86 adds the products of neighbours in 16 bits. Keeping each pair's sum
    # within a byte prevents overflow, and leaves more levels than 7-bit weights would.
    pairs = weight[:, :-1:2] + weight[:, 1::2]
    scales = torch.maximum(_peaks(weight), _peaks(pairs))[:, 0].clamp(min=1e-30) / 127
    return (weight / scales[:, None]).round_().to(torch.int8).contiguous(), scales


def _peaks(rows: Tensor) -> Tensor:
    return rows.abs().amax(dim=-1, keepdim=True)


class _StraightThrough(torch.autograd.Function):
    """The gradient ignores the rounding."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, layer: Int8Linear) -> Tensor:
        ctx.layer = layer
        return layer.product(rows.detach(), layer.bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return ctx.layer.transposed(gradient.contiguous()), None
