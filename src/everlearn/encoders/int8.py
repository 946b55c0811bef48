"""How a linear layer is rounded to 8 bits, alike in ONNX graphs and in torch.

The first block stays in float32. Blank patches differ only by their faint positions there, and
rounding those took DINOv2's class token to a cosine of 0.8 on line drawings.
"""

import numpy as np
from numpy.typing import NDArray

from everlearn.model.arrays import Floats

LEAST_GELU = -0.17
# The byte that stands for 0. GELU hardly goes below it, so its outputs get more levels above.
ZERO = 128
ZERO_AFTER_GELU = 16
# With a lower peak, GELU's least output would fall below the byte 0.
LEAST_PEAK_AFTER_GELU = -LEAST_GELU * (255 - ZERO_AFTER_GELU) / ZERO_AFTER_GELU


def weight_levels(weight: Floats) -> tuple[NDArray[np.int8], Floats]:
    """[O, I] -> its bytes, and the scale of each output [O]."""
    # Without VNNI, x86 adds the products of neighbours in 16 bits. Keeping each pair's sum
    # within a byte prevents overflow, and leaves more levels than 7-bit weights would.
    pairs = weight[:, :-1:2] + weight[:, 1::2]
    scales = np.maximum(abs(weight).max(axis=1), abs(pairs).max(axis=1)).clip(min=1e-30) / 127
    with np.errstate(invalid="ignore"):  # weights that are not finite show in the scales
        return np.rint(weight / scales[:, None]).astype(np.int8, order="C"), scales
