"""What other runtimes refuse in an ONNX graph, so that exports can be checked without them."""

from collections import Counter

import onnx

FLOATS = {"FLOAT"}
NUMBERS = {"FLOAT", "INT64"}
ANY = {"FLOAT", "INT64", "BOOL"}

# The operators that float32 exports use, with the types that their data may have in TensorRT 10.
# Before adding one, read its row in onnx-tensorrt's docs/operators.md, and its entries in
# onnxOpCheckers.cpp and onnxOpImporters.cpp.
TYPES = {
    **dict.fromkeys(["Clip", "Einsum", "Erf", "Gemm", "LayerNormalization", "Log"], FLOATS),
    **dict.fromkeys(["MatMul", "Pow", "ReduceL2", "ReduceMax", "ReduceMean", "ReduceSum"], FLOATS),
    **dict.fromkeys(["Gelu", "Relu", "Softmax", "Sqrt"], FLOATS),
    **dict.fromkeys(["Abs", "Add", "ArgMax", "Div", "Equal", "Less", "Mod", "Mul"], NUMBERS),
    **dict.fromkeys(["Pad", "Range", "ScatterND", "Sub", "TopK"], NUMBERS),
    **dict.fromkeys(["Concat", "Constant", "ConstantOfShape", "Expand", "Flatten", "Gather"], ANY),
    **dict.fromkeys(["GatherElements", "Identity", "Reshape", "Shape", "Slice", "Split"], ANY),
    **dict.fromkeys(["Squeeze", "Transpose", "Unsqueeze", "Where"], ANY),
    "Cast": {*ANY, "UINT8"},
}
# The place of each input that names axes, which the parser must be able to read.
AXES = {
    **dict.fromkeys(["ReduceL2", "ReduceMax", "ReduceMean", "ReduceSum"], 1),
    **{"Squeeze": 1, "Unsqueeze": 1, "Pad": 3, "Slice": 3},
}
# The places of the inputs that decide an output's shape, which must not depend on the pixels.
SIZES = {
    **{"ConstantOfShape": [0], "Expand": [1], "Pad": [1], "Range": [0, 1, 2], "Reshape": [1]},
    **{"Slice": [1, 2, 4], "Split": [1], "TopK": [1]},
}
MOST_AXES, MOST_OF_TOP_K = 8, 3839


class _Values:
    """What can be told of each value in a graph without running it."""

    def __init__(self, graph):
        self.types = {each.name: each.data_type for each in graph.initializer}
        self.shapes = {each.name: list(each.dims) for each in graph.initializer}
        for each in (*graph.input, *graph.value_info, *graph.output):
            self.types[each.name] = each.type.tensor_type.elem_type
            self.shapes[each.name] = [axis.dim_value for axis in each.type.tensor_type.shape.dim]
        self.constants = {each.name for each in graph.initializer}
        self.from_pixels = {each.name for each in graph.input}
        for node in graph.node:
            if node.op_type in ("Constant", "Identity") and set(node.input) <= self.constants:
                self.constants.update(node.output)
            if node.op_type != "Shape" and self.from_pixels & set(node.input):
                self.from_pixels.update(node.output)

    def type_of(self, name):
        return onnx.TensorProto.DataType.Name(self.types.get(name, 0))


def tensorrt_refusals(path):
    """Each rule of TensorRT 10's parser that the graph breaks."""
    graph = onnx.shape_inference.infer_shapes(onnx.load(path), data_prop=True).graph
    values = _Values(graph)
    return {
        f"{node.op_type} {fault}"
        for node in graph.node
        for fault in (*_of_values(node, values), *_of_attributes(node))
    }


def _of_values(node, values):
    kind = node.op_type
    inputs = {place: name for place, name in enumerate(node.input) if name}
    if node.domain or kind not in TYPES:
        yield "is not a checked operator"
        return
    if inputs and (taken := values.type_of(inputs[0])) not in TYPES[kind]:
        yield f"takes {taken}"
    for name in node.output:
        if (given := values.type_of(name)) not in ANY:
            yield f"gives {given}"
        if len(values.shapes.get(name, [])) > MOST_AXES:
            yield "gives too many axes"
    if AXES.get(kind) in inputs and inputs[AXES[kind]] not in values.constants:
        yield "has axes that are not constant"
    if any(inputs.get(place) in values.from_pixels for place in SIZES.get(kind, [])):
        yield "has a size that depends on the pixels"
    if kind == "Squeeze" and len(inputs) == 1:
        yield "names no axes"
    if kind == "LayerNormalization" and len(node.output) > 1:
        yield "gives its statistics"
    if kind == "TopK":
        axis = _attributes(node).get("axis", -1)
        if (shape := values.shapes.get(node.output[0])) and shape[axis] > MOST_OF_TOP_K:
            yield "keeps too many"


def _of_attributes(node):
    kind, attributes = node.op_type, _attributes(node)
    if kind == "Constant" and set(attributes) != {"value"}:
        yield "is not a dense tensor"
    if kind == "Einsum" and attributes["equation"] != attributes["equation"].lower():
        yield "has capital letters"
    if kind == "ScatterND" and "reduction" in attributes:
        yield "has a reduction"
    if kind == "TopK" and not attributes.get("sorted", 1):
        yield "is not sorted"


def _attributes(node):
    return {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}


def opencv_4_refusals(path):
    """The two things that kept OpenCV 4.14 from reading the graph of a frozen backbone."""
    graph = onnx.load(path).graph
    constants = {each.name for each in graph.initializer}
    uses = Counter(
        (node.op_type, node.input[0]) for node in graph.node if node.input[0] in constants
    )
    return {
        f"{kind} of a constant"
        for (kind, _), count in uses.items()
        if kind == "ReduceSum" or (kind == "MatMul" and count > 1)
    }
