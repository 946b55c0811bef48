"""The engine's int8 products in standard ONNX operators.

ONNX Runtime's own quantiser has one scale for a tensor, where accuracy needs one for each token.
"""

from typing import Any

import torch
from torch import Tensor, nn

from everlearn.engine.int8 import ZERO, ZERO_AFTER_GELU, token_peaks, weight_levels


class OnnxInt8Linear(nn.Module):
    levels: Tensor
    scales: Tensor
    bias: Tensor

    def __init__(self, weight: Tensor, bias: Tensor, after_gelu: bool) -> None:
        super().__init__()
        self.zero = ZERO_AFTER_GELU if after_gelu else ZERO
        levels, scales = weight_levels(weight)
        self.register_buffer("levels", levels.T.contiguous())
        self.register_buffer("scales", scales / (255 - self.zero))
        self.register_buffer("bias", bias)

    def forward(self, rows: Tensor) -> Tensor:
        peaks = token_peaks(rows, self.zero)
        if self.zero == ZERO:  # the only case in which a peak can be 0
            peaks = peaks.clamp(min=1e-30)
        sums = _Product.apply(rows * peaks.reciprocal(), self.levels, self.zero)
        return sums * self.scales * peaks + self.bias


class _Product(torch.autograd.Function):
    """Of rows whose peak is 1."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, levels: Tensor, zero: int) -> Tensor:
        return (rows * (255 - zero)).round() @ levels.float()

    @staticmethod
    def symbolic(graph: Any, rows: Any, levels: Any, zero: int) -> Any:
        step = graph.op("Constant", value_t=torch.tensor(1 / (255 - zero)))
        offset = graph.op("Constant", value_t=torch.tensor(zero, dtype=torch.uint8))
        sums = graph.op(
            "MatMulInteger", graph.op("QuantizeLinear", rows, step, offset), levels, offset
        )
        return graph.op("Cast", sums, to_i=1)  # to float32
