"""Writing an ONNX graph as arithmetic on its values, from opset 14 on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
from onnx import helper, numpy_helper

LEAST_EXTERNAL_BYTES = 2**16
ALIGNMENT = 2**16  # Windows maps a file only from multiples of this
END = 2**62  # where an open slice ends
ORT_DOMAIN = "com.microsoft"
"""The domain of ONNX Runtime's own operators."""

Dimensions = Sequence[int | str]


class Graph:
    """An ONNX graph that is being written.

    Given a file for `weights`, it writes large constants there as they come, and holds none.
    """

    def __init__(self, opset: int, weights: BinaryIO | None = None) -> None:
        self.opset = opset
        self._weights = weights
        self._numbers = count()
        self.model = helper.make_model_gen_version(
            helper.make_graph([], "everlearn", [], []),
            opset_imports=[helper.make_opsetid("", opset)],
        )

    def input(self, name: str, dtype: type, shape: Dimensions) -> "Value":
        self.model.graph.input.append(_described(name, dtype, shape))
        return Value(self, name)

    def output(self, name: str, value: "Value", dtype: type, shape: Dimensions) -> None:
        self.model.graph.node.append(helper.make_node("Identity", [value.name], [name]))
        self.model.graph.output.append(_described(name, dtype, shape))

    def constant(self, given: Any) -> "Value":
        """An array as a value of the graph. A number becomes float32, and a list int64."""
        if isinstance(given, Value):
            return given
        usual = {list: np.int64, float: np.float32, int: np.float32}.get(type(given))
        array = np.asarray(given, usual, order="C")
        name = self._name()
        if self._weights is None or array.nbytes < LEAST_EXTERNAL_BYTES:
            self.model.graph.initializer.append(numpy_helper.from_array(array, name))
        else:
            self._store(name, array, self._weights)
        return Value(self, name)

    def op(self, kind: str, *inputs: Any, **attributes: Any) -> "Value":
        [value] = self.ops(kind, inputs, attributes, outputs=1)
        return value

    def ops(
        self, kind: str, inputs: Sequence[Any], attributes: Mapping[str, Any], *, outputs: int
    ) -> list["Value"]:
        """Add an operator with several outputs."""
        given = [self.constant(each).name for each in inputs]
        names = [self._name() for _ in range(outputs)]
        if attributes.get("domain") and len(self.model.opset_import) == 1:
            self.model.opset_import.append(helper.make_opsetid(ORT_DOMAIN, 1))
        # ONNX Runtime 1.20 would give every fusion of nameless nodes one name, and then refuse.
        node = helper.make_node(kind, given, names, name=names[0], **attributes)
        self.model.graph.node.append(node)
        return [Value(self, name) for name in names]

    def _store(self, name: str, array: np.ndarray, file: BinaryIO) -> None:
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor = self.model.graph.initializer.add(name=name, data_type=kind, dims=array.shape)
        tensor.data_location = onnx.TensorProto.EXTERNAL
        file.write(bytes(-file.tell() % ALIGNMENT))
        place = {"location": Path(file.name).name, "offset": file.tell(), "length": array.nbytes}
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
        file.write(array.data)

    def _name(self) -> str:
        return f"everlearn_{next(self._numbers)}"


@dataclass(frozen=True)
class Value:
    """A tensor in a graph, with as much of an array's arithmetic as the ViT and the head need."""

    graph: Graph
    name: str

    def op(self, kind: str, *others: Any, **attributes: Any) -> "Value":
        return self.graph.op(kind, self, *others, **attributes)

    def __add__(self, other: Any) -> "Value":
        return self.op("Add", other)

    def __sub__(self, other: Any) -> "Value":
        return self.op("Sub", other)

    def __mul__(self, other: Any) -> "Value":
        return self.op("Mul", other)

    def __truediv__(self, other: Any) -> "Value":
        return self.op("Div", other)

    def __abs__(self) -> "Value":
        return self.op("Abs")

    def __matmul__(self, other: Any) -> "Value":
        return self.op("MatMul", other)

    def __pow__(self, power: float) -> "Value":
        return self.op("Sqrt") if power == 0.5 else self.op("Pow", power)

    def __getitem__(self, slices: tuple[slice, ...]) -> "Value":
        starts = [each.start or 0 for each in slices]
        ends = [END if each.stop is None else each.stop for each in slices]
        return self.op("Slice", starts, ends, list(range(len(slices))))

    def reshape(self, *shape: int) -> "Value":
        """A 0 keeps that axis as it is."""
        return self.op("Reshape", list(shape))

    def transpose(self, *axes: int) -> "Value":
        return self.op("Transpose", perm=axes)

    def sum(self, axis: int, *, keepdims: bool) -> "Value":
        return self.op("ReduceSum", [axis], keepdims=int(keepdims))

    def max(self, axis: int, *, keepdims: bool) -> "Value":
        return self._reduced("ReduceMax", axis, keepdims=keepdims)

    def mean(self, axis: int, *, keepdims: bool) -> "Value":
        return self._reduced("ReduceMean", axis, keepdims=keepdims)

    def _reduced(self, kind: str, axis: int, *, keepdims: bool) -> "Value":
        if self.graph.opset < 18:
            return self.op(kind, axes=[axis], keepdims=int(keepdims))
        return self.op(kind, [axis], keepdims=int(keepdims))


def _described(name: str, dtype: type, shape: Dimensions) -> onnx.ValueInfoProto:
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, kind, shape)
