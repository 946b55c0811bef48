"""Named arrays, as models hold them."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Arrays = Mapping[str, NDArray[Any]]

HEAD = "head"
"""The name of a model's statistics head, in its parts and its arrays."""
FITTED = "fitted."
"""How the arrays begin that are only a cache, as they can be worked out from the parts."""


class Int8Rows(NamedTuple):
    """Rows [..., D] in a quarter of the space, with a scale [...] for each."""

    levels: NDArray[np.int8]
    scales: Floats

    @classmethod
    def of(cls, rows: Floats) -> "Int8Rows":
        scales = np.abs(rows).max(axis=-1) / 127
        levels = np.rint(rows / np.maximum(scales, 1e-30)[..., None])
        return cls(np.nan_to_num(levels).astype(np.int8), scales)  # a fault shows in the scales

    @property
    def values(self) -> Floats:
        return self.levels * self.scales[..., None]


def is_finite(array: NDArray[Any]) -> bool:
    """It goes by the extremes, since `isfinite` makes a copy as large as the array."""
    return not array.size or bool(np.isfinite([array.min(), array.max()]).all())


def digest_of(arrays: Arrays) -> str:
    digest = hashlib.sha256()
    for name in sorted(arrays):
        digest.update(arrays[name].ravel().data)
    return digest.hexdigest()


def without(arrays: Arrays, *beginnings: str) -> dict[str, NDArray[Any]]:
    return {name: array for name, array in arrays.items() if not name.startswith(beginnings)}


def require_array(
    arrays: Arrays, name: str, shape: tuple[int, ...], types: Iterable[str] = ("float32",)
) -> NDArray[Any]:
    array = arrays.get(name)
    if array is None or array.shape != shape or array.dtype.name not in types:
        raise ValueError(f"tensor {name} is not {' or '.join(types)} of shape {shape}")
    return array


def upper_triangle(matrix: NDArray[Any]) -> Floats:
    """Row after row. It is all that a file needs of a triangular or symmetric matrix."""
    return np.concatenate([row[at:] for at, row in enumerate(matrix)], dtype=np.float32)


def from_upper_triangle(values: Floats, *, symmetric: bool) -> Floats:
    side = int((2 * values.size) ** 0.5)
    if values.shape != (side * (side + 1) // 2,):
        raise ValueError("a triangular matrix has an impossible size")
    matrix = np.zeros((side, side), np.float32)
    start = 0
    for at in range(side):
        matrix[at, at:] = row = values[start : start + side - at]
        if symmetric:
            matrix[at:, at] = row
        start += side - at
    return matrix
