"""Tensors and text in a safetensors file, under one checksum."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from everlearn.errors import EverlearnError, cause_of
from everlearn.model.arrays import Arrays
from everlearn.names import without_secrets
from everlearn.runtime.files import write_atomically

CHECKSUM_KEY = "everlearn.sha256"


def write_checked(path: Path, metadata: Mapping[str, str], arrays: Arrays) -> str:
    """Returns the checksum."""
    # safetensors would write an array that is not in C order scrambled, and say nothing.
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    checked = {**metadata, CHECKSUM_KEY: _checksum(metadata, arrays)}

    def write(draft: Path) -> None:
        try:
            save_file(dict(arrays), draft, checked)  # straight from the tensors, with no copy
        except SafetensorError as error:
            raise OSError(str(error).rpartition("I/O error: ")[2]) from error

    write_atomically(path, write)
    return checked[CHECKSUM_KEY]


def read_metadata(path: Path) -> dict[str, str]:
    """Quickly, and so unchecked."""
    with _opened(path) as file:
        return file.metadata() or {}


def read_checked(path: Path) -> tuple[dict[str, str], dict[str, NDArray[Any]]]:
    with _opened(path) as file:
        metadata, names = file.metadata() or {}, file.keys()
        arrays = {name: file.get_tensor(name) for name in names}
    if metadata.get(CHECKSUM_KEY) != _checksum(metadata, arrays):
        raise damaged(path, ValueError("its checksum does not match"))
    return metadata, arrays


def damaged(path: Path, error: Exception) -> EverlearnError:
    return EverlearnError(
        f"{path} is damaged or is not a model file ({cause_of(error)}). "
        "Check the path, or restore it from a copy."
    )


def _checksum(metadata: Mapping[str, str], arrays: Arrays) -> str:
    text = sorted(pair for pair in metadata.items() if pair[0] != CHECKSUM_KEY)
    layout = [(name, arrays[name].dtype.name, arrays[name].shape) for name in sorted(arrays)]
    digest = hashlib.sha256(json.dumps([text, layout]).encode())
    for name in sorted(arrays):
        digest.update(arrays[name].ravel().data)
    return digest.hexdigest()


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    if not path.is_file():
        shown = without_secrets(str(path))
        raise EverlearnError(
            f"There is no model file at {shown}. Check the path; `everlearn learn` makes one."
        )
    try:
        path.open("rb").close()  # safetensors reports every failure to open as "not found"
        # A mapped file would count in memory beside the arrays that are copied from it.
        with safe_open(path, "np", backend="pread") as file:
            yield file
    except OSError as error:
        raise EverlearnError(f"Cannot read {path}: {cause_of(error)}.") from error
    # The last three are for tensors of a type or shape that NumPy lacks.
    except (SafetensorError, TypeError, ValueError, AttributeError) as error:
        raise damaged(path, error) from error
