"""An export's bytes, a piece at a time.

To read its metadata, onnx and ONNX Runtime would both load all its weights. To write it, onnx would
copy them twice.
"""

import io
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from everlearn.errors import EverlearnError
from everlearn.model.export_metadata import Metadata

if TYPE_CHECKING:
    from onnx import ModelProto

# The numbers of fields in onnx.proto: a model's `graph` and that one's `initializer`, and a model's
# `metadata_props` with each one's key and value.
GRAPH, INITIALIZER, PROPERTY, KEY, VALUE = 7, 5, 14, 1, 2
# The two of protobuf's wire types that those messages use.
VARINT, LENGTH_DELIMITED = 0, 2


def write_onnx(model: "ModelProto", path: Path) -> None:
    """This empties the model's graph."""
    weights = model.graph.initializer
    weight_bytes = sum(len(_field(INITIALIZER, each.SerializeToString())) for each in weights)
    pieces = list(weights)
    model.graph.ClearField("initializer")
    graph = model.graph.SerializeToString()
    model.ClearField("graph")
    with path.open("wb") as file:
        file.write(model.SerializeToString())
        file.write(_header(GRAPH, len(graph) + weight_bytes) + graph)
        file.writelines(_field(INITIALIZER, each.SerializeToString()) for each in pieces)


def read_metadata(path: Path) -> Metadata:
    if not path.is_file():
        raise EverlearnError(f"There is no model file at {path}. `everlearn export` makes one.")
    try:
        properties = read_properties(path)
    except ValueError as error:
        raise EverlearnError(
            f"{path} is not a whole ONNX file. Copy it again, or export its model again."
        ) from error
    return Metadata.of(properties, path)


def read_properties(path: Path) -> dict[str, str]:
    """Any ONNX file's `metadata_props`. Raises ValueError if it is cut short, or no ONNX file."""
    with path.open("rb") as file:
        entries = [entry for _, entry in _read_fields(file, {PROPERTY})]
    pairs = (dict(_read_fields(io.BytesIO(entry), {KEY, VALUE})) for entry in entries)
    return {pair.get(KEY, b"").decode(): pair.get(VALUE, b"").decode() for pair in pairs}


def _field(number: int, content: bytes) -> bytes:
    return _header(number, len(content)) + content


def _header(number: int, size: int) -> bytes:
    """What comes before a field's content. The size is written as `_read_varint` reads it."""
    *first, last = (size >> shift & 0x7F for shift in range(0, size.bit_length() or 1, 7))
    return bytes([8 * number + LENGTH_DELIMITED, *(each | 0x80 for each in first), last])


def _read_fields(message: BinaryIO, wanted: Collection[int]) -> Iterator[tuple[int, bytes]]:
    """The number and content of each wanted field. The others are passed over unread."""
    end = message.seek(0, io.SEEK_END)
    message.seek(0)
    while message.tell() < end:
        number, wire_type = divmod(_read_varint(message), 8)
        if number == 0 or wire_type not in (VARINT, LENGTH_DELIMITED):
            raise ValueError("it has a field that no ONNX file has")
        if wire_type == VARINT:
            _read_varint(message)
            continue
        size = _read_varint(message)
        if size > end - message.tell():
            raise ValueError("it is cut short")
        if number in wanted:
            yield number, message.read(size)
        else:
            message.seek(size, io.SEEK_CUR)


def _read_varint(message: BinaryIO) -> int:
    """Read a number with seven bits a byte, lowest first. The eighth is set if more follow."""
    number = 0
    for shift in range(0, 64, 7):
        byte = message.read(1)
        if not byte:
            break
        number |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return number
    raise ValueError("it has a number that does not end")
