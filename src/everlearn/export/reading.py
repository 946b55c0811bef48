"""Reading an export's metadata. onnx and ONNX Runtime would both load all its weights first."""

import io
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import BinaryIO

from everlearn.errors import EverlearnError
from everlearn.model.export_metadata import Metadata

# The numbers of fields in onnx.proto: a model's `metadata_props`, and the halves of each.
PROPERTY, KEY, VALUE = 14, 1, 2
# The two of protobuf's wire types that those messages use.
VARINT, SIZED = 0, 2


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
    """Of any ONNX file. Raises ValueError if it is cut short, or is something else."""
    with path.open("rb") as file:
        entries = [entry for _, entry in _fields(file, {PROPERTY})]
    pairs = (dict(_fields(io.BytesIO(entry), {KEY, VALUE})) for entry in entries)
    return {pair.get(KEY, b"").decode(): pair.get(VALUE, b"").decode() for pair in pairs}


def _fields(message: BinaryIO, wanted: Collection[int]) -> Iterator[tuple[int, bytes]]:
    """The number and content of each wanted field. The others are passed over unread."""
    end = message.seek(0, io.SEEK_END)
    message.seek(0)
    while message.tell() < end:
        number, wire_type = divmod(_varint(message), 8)
        if number == 0 or wire_type not in (VARINT, SIZED):
            raise ValueError("it has a field that no ONNX file has")
        if wire_type == VARINT:
            _varint(message)
        elif (size := _varint(message)) > end - message.tell():
            raise ValueError("it is cut short")
        elif number in wanted:
            yield number, message.read(size)
        else:
            message.seek(size, io.SEEK_CUR)


def _varint(message: BinaryIO) -> int:
    """Seven bits in each byte, lowest first. The eighth says that another byte follows."""
    number = 0
    for shift in range(0, 64, 7):
        if not (byte := message.read(1)):
            break
        number |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return number
    raise ValueError("it has a number that does not end")
