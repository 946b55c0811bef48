"""Tracing an encoder that runs on torch, with its head if that is torch's too."""

import copy
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import onnx
import torch
from torch import Tensor, nn
from torch.onnx import symbolic_helper, utils

from everlearn.encoders.builder import Graph, Value
from everlearn.encoders.int8 import ZERO, ZERO_AFTER_GELU, weight_levels
from everlearn.methods.base import Classifier, Head
from everlearn.model.export_metadata import FEATURES, INPUT
from everlearn.results import Answers
from everlearn.train.encoder import NetworkHead, TorchEncoder
from everlearn.train.linear import NarrowLinear, quantised, token_peaks


@torch.no_grad()
def trace(graph: Graph, classifier: Classifier[Head], *, int8: bool) -> list[Value]:
    """Fill an empty graph. Gives the pooled tokens, and then the answers of a head in torch."""
    encoder = classifier.encoder
    assert isinstance(encoder, TorchEncoder)
    if int8:
        encoder = _in_int8(encoder)
    head = classifier.head if isinstance(classifier.head, NetworkHead) else None
    blank = torch.zeros(2, *encoder.blank_view().shape, dtype=torch.uint8)
    file = io.BytesIO()
    # The tracer, since torch 2.5 has no other whole exporter, and the newer starts at opset 18.
    with warnings.catch_warnings(), _custom_translations(graph.opset):
        warnings.simplefilter("ignore")  # of what tracing may miss, which the check would find
        torch.onnx.export(
            _EncoderAndHead(encoder, head),
            (blank,),
            file,  # type: ignore[arg-type]
            input_names=[INPUT],
            dynamic_axes={INPUT: {0: "batch"}},
            opset_version=graph.opset,
            dynamo=False,
        )
    graph.model = onnx.load_from_string(file.getvalue())
    for node in graph.model.graph.node:
        for names in (node.input, node.output):
            names[:] = [_inner_name(name) for name in names]
    outputs = [Value(graph, _inner_name(each.name)) for each in graph.model.graph.output]
    del graph.model.graph.output[:]
    return outputs


def _in_int8(encoder: TorchEncoder) -> TorchEncoder:
    """A copy whose linear layers are swapped. The other weights are shared, to save memory."""
    shared = {id(weight): weight for weight in encoder.vit.parameters()}
    vit = copy.deepcopy(encoder.vit, memo=shared)
    return replace(encoder, vit=quantised(vit, _TracedInt8Linear))


def _inner_name(name: str) -> str:
    """A value's name, changed if an output needs it. The tracer names values after variables."""
    return f"traced.{name}" if name in (*Answers._fields, FEATURES) else name


class _EncoderAndHead(nn.Module):
    """The module that is traced: from pixels to tokens, and to answers if it has a head."""

    def __init__(self, encoder: TorchEncoder, head: NetworkHead | None) -> None:
        super().__init__()
        self.encoder = encoder
        self.head = head
        self.vit = encoder.vit  # so that its weights are stored once, under their names

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        # Cast first, since TensorRT allows bytes only as a graph's input or output.
        tokens = self.encoder.tokens(self.encoder.normalised(images.float()))
        if self.head is None:
            return (tokens,)
        return (tokens, *self.head.module.answer(tokens[:, 0]))


class _TracedInt8Linear(NarrowLinear):
    """The product that `encoders/graph.py` writes, in a form that can be traced."""

    levels: Tensor
    scales: Tensor
    bias: Tensor

    def __init__(self, weight: Tensor, bias: Tensor, after_gelu: bool) -> None:
        super().__init__()
        self.zero = ZERO_AFTER_GELU if after_gelu else ZERO
        levels, scales = map(torch.from_numpy, weight_levels(weight.numpy()))
        self.register_buffer("levels", levels.T.contiguous())
        self.register_buffer("scales", scales / (255 - self.zero))
        self.register_buffer("bias", bias)

    def product(self, rows: Tensor) -> Tensor:
        peaks = token_peaks(rows, self.zero)
        if self.zero == ZERO:  # the only case in which a peak can be 0
            peaks = peaks.clamp(min=1e-30)
        sums = _Int8Product.apply(rows * peaks.reciprocal(), self.levels, self.zero)
        return sums * self.scales * peaks + self.bias


class _Int8Product(torch.autograd.Function):
    """Quantises rows whose peak is 1, and multiplies them by int8 weights."""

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


@contextmanager
def _custom_translations(opset: int) -> Iterator[None]:
    """Our own translations of the operators that the tracer translates wrongly or not at all."""
    operators: dict[str, Any] = {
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


def _transposed(graph: Any, matrices: Any) -> Any:
    *leading, rows, columns = range(matrices.type().dim())
    return graph.op("Transpose", matrices, perm_i=[*leading, columns, rows])


def _stable_argsort(graph: Any, values: Any, stable: Any, dim: Any, descending: Any) -> Any:
    """ONNX has no sort, but a TopK of the whole axis is one, and it breaks ties by index."""
    axis = _constant_value(dim)
    largest = _constant_value(descending)
    length = _lengths(graph, values, [axis])
    _, indices = graph.op("TopK", values, length, axis_i=axis, largest_i=largest, outputs=2)
    return indices


def _unflatten(graph: Any, tensor: Any, dim: Any, sizes: Any) -> Any:
    """torch's translation fixes the batch at the size that was traced, and this leaves it free."""
    axes = list(range(tensor.type().dim()))
    axis = axes[_constant_value(dim)]
    if symbolic_helper._is_packed_list(sizes):
        sizes = graph.op(
            "Concat",
            *(graph.op("Reshape", each, _constant(graph, [1])) for each in sizes.node().inputs()),
            axis_i=0,
        )
    parts = [_constant(graph, [0] * axis), sizes]  # to Reshape, a 0 means "as it is"
    if later_axes := axes[axis + 1 :]:
        parts.append(_lengths(graph, tensor, later_axes))
    return graph.op("Reshape", tensor, graph.op("Concat", *parts, axis_i=0))


def _lengths(graph: Any, tensor: Any, axes: list[int]) -> Any:
    """The lengths of these axes: a constant if the tracer knows them, or else read at run time."""
    known = [tensor.type().varyingSizes()[axis] for axis in axes]
    if None in known:
        return graph.op("Gather", graph.op("Shape", tensor), _constant(graph, axes))
    return _constant(graph, known)


def _constant(graph: Any, numbers: list[int]) -> Any:
    return graph.op("Constant", value_t=torch.tensor(numbers, dtype=torch.long))


def _constant_value(constant: Any) -> int:
    return symbolic_helper._parse_arg(constant, "i")
