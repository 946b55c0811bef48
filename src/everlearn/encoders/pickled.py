"""Reading the files of `torch.save` without torch, and without running any code of theirs."""

import math
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

STORAGE_TYPES = {
    "FloatStorage": "float32",
    "DoubleStorage": "float64",
    "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16",
    "LongStorage": "int64",
}


class LazyTensor(NamedTuple):
    """A tensor in a file that has not been read yet."""

    shape: tuple[int, ...]
    read: Callable[[], NDArray[Any]]


class _Storage(NamedTuple):
    key: str
    dtype: np.dtype[Any]


class _Tensor(NamedTuple):
    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def read(self, content: Callable[[str], bytes]) -> NDArray[Any]:
        dtype = self.storage.dtype
        data = content(self.storage.key)
        # NumPy's own check passes an empty storage, and a few numbers repeated without end.
        steps = zip(self.shape, self.strides, strict=True)
        last = self.offset + sum((size - 1) * step for size, step in steps)
        needed = max(last + 1, math.prod(self.shape)) * dtype.itemsize
        if min([self.offset, *self.shape, *self.strides]) < 0 or needed > len(data):
            raise ValueError("a tensor lies outside its storage")
        strides = [step * dtype.itemsize for step in self.strides]
        return np.ndarray(self.shape, dtype, data, self.offset * dtype.itemsize, strides)


class _Unpickler(pickle.Unpickler):
    """An unpickler that knows dictionaries of tensors, and refuses all else."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.storages: dict[str, _Storage] = {}

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in STORAGE_TYPES:
            return STORAGE_TYPES[name]
        known: dict[str, Any] = {
            "collections.OrderedDict": OrderedDict,
            "torch._utils._rebuild_tensor_v2": lambda *given: _Tensor(*given[:4]),
            "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
        }
        if f"{module}.{name}" not in known:
            raise pickle.UnpicklingError(f"it holds {module}.{name}, which is no tensor")
        return known[f"{module}.{name}"]

    def persistent_load(self, identity: Any) -> _Storage:
        _, dtype, key, *_ = identity
        if dtype not in STORAGE_TYPES.values():  # NumPy would take "object", and read pointers
            raise pickle.UnpicklingError(f"it holds a storage of {dtype}")
        return self.storages.setdefault(key, _Storage(key, np.dtype(dtype)))


def pickled_tensors(path: Path) -> dict[str, LazyTensor]:
    """The tensors of a file that `torch.save` wrote, by name."""
    import_module("ml_dtypes")  # which teaches NumPy bfloat16
    tensors, content = _zipped(path) if zipfile.is_zipfile(path) else _before_torch_1_6(path)
    if not isinstance(tensors, dict) or not all(
        isinstance(each, _Tensor) and isinstance(each.storage, _Storage)
        for each in tensors.values()
    ):
        raise ValueError("it is not a plain dictionary of tensors")
    return {
        name: LazyTensor(tuple(tensor.shape), partial(tensor.read, content))
        for name, tensor in tensors.items()
    }


def _zipped(path: Path) -> tuple[dict[str, _Tensor], Callable[[str], bytes]]:
    """The tensors, and a function from a storage's key to its bytes."""
    with zipfile.ZipFile(path) as archive:
        folder = archive.namelist()[0].partition("/")[0]
        tensors = _Unpickler(archive.open(f"{folder}/data.pkl")).load()

    def content(key: str) -> bytes:
        with zipfile.ZipFile(path) as archive:
            return archive.read(f"{folder}/data/{key}")

    return tensors, content


def _before_torch_1_6(path: Path) -> tuple[dict[str, _Tensor], Callable[[str], bytes]]:
    """Three pickles of heading, the tensors, the storages' keys, then each count and storage."""
    with path.open("rb") as file:
        for _ in range(3):
            _Unpickler(file).load()
        reader = _Unpickler(file)
        tensors = reader.load()
        places = {}
        for key in _Unpickler(file).load():
            length = int.from_bytes(file.read(8), "little") * reader.storages[key].dtype.itemsize
            places[key] = file.tell(), min(length, path.stat().st_size)
            file.seek(length, 1)

    def content(key: str) -> bytes:
        start, length = places[key]
        with path.open("rb") as file:
            file.seek(start)
            return file.read(length)

    return tensors, content
