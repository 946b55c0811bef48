"""Operators that the parts use, and that torch's tracer translates wrongly or not at all."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.onnx import symbolic_helper, utils


@contextmanager
def translating(opset: int) -> Iterator[None]:
    operators: dict[str, Any] = {
        "aten::hypot": _hypot,
        "aten::mT": _transposed,
        "aten::argsort": _stable_argsort,
        "aten::unflatten": _unflatten,
    }
    for name, translate in operators.items():
        utils.register_custom_op_symbolic(name, translate, opset)
    try:
        yield
    finally:
        for name in operators:
            utils.unregister_custom_op_symbolic(name, opset)


def _hypot(graph: Any, first: Any, second: Any) -> Any:
    squares = (graph.op("Mul", each, each) for each in (first, second))
    return graph.op("Sqrt", graph.op("Add", *squares))


def _transposed(graph: Any, matrices: Any) -> Any:
    *leading, rows, columns = range(matrices.type().dim())
    return graph.op("Transpose", matrices, perm_i=[*leading, columns, rows])


def _stable_argsort(graph: Any, values: Any, stable: Any, dim: Any, descending: Any) -> Any:
    """ONNX's TopK breaks ties by place."""
    axis, largest = _number(dim), _number(descending)
    length = _lengths(graph, values, [axis])
    return graph.op("TopK", values, length, axis_i=axis, largest_i=largest, outputs=2)[1]


def _unflatten(graph: Any, tensor: Any, dim: Any, sizes: Any) -> Any:
    """After torch's own, the batch keeps the size that was traced. A 0 here keeps an axis free."""
    axes = list(range(tensor.type().dim()))
    axis = axes[_number(dim)]
    if symbolic_helper._is_packed_list(sizes):
        sizes = graph.op(
            "Concat",
            *(graph.op("Reshape", each, _constant(graph, [1])) for each in sizes.node().inputs()),
            axis_i=0,
        )
    parts = [_constant(graph, [0] * axis), sizes]
    parts += [_lengths(graph, tensor, axes[axis + 1 :])] if axes[axis + 1 :] else []
    return graph.op("Reshape", tensor, graph.op("Concat", *parts, axis_i=0))


def _lengths(graph: Any, tensor: Any, axes: list[int]) -> Any:
    known = [tensor.type().varyingSizes()[axis] for axis in axes]
    if None in known:
        return graph.op("Gather", graph.op("Shape", tensor), _constant(graph, axes))
    return _constant(graph, known)


def _constant(graph: Any, numbers: list[int]) -> Any:
    return graph.op("Constant", value_t=torch.tensor(numbers, dtype=torch.long))


def _number(constant: Any) -> int:
    return symbolic_helper._parse_arg(constant, "i")
