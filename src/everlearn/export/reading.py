"""Reading an export's metadata. onnx and ONNX Runtime would both load all its weights first."""

import io
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import BinaryIO

from everlearn.errors import EverlearnError
from everlearn.model.export_metadata import Metadata

# The numbers of fields in onnx.proto: a model's `metadata_props`, and each one's key and value.
PROPERTY, KEY, VALUE = 14, 1, 2
# The two of protobuf's wire types that those messages use.
VARINT, LENGTH_DELIMITED = 0, 2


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
