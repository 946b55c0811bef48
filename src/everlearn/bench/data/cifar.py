"""CIFAR-100's two published layouts, written out as image files like any other set's."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np

from everlearn.bench.digits import write_images

SIDE = 32
# All that the published pickles name. Anything else in one could run a program.
HARMLESS = {
    ("numpy", "ndarray"): np.ndarray,
    ("numpy", "dtype"): np.dtype,
    ("numpy.core.multiarray", "_reconstruct"): np.empty(0).__reduce__()[0],
}


class _Restricted(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in HARMLESS:
            raise ValueError(f"it holds a {module}.{name}")
        return HARMLESS[module, name]


def write_cifar(source: Path, folder: Path) -> None:
    read = _binary if (source / "train.bin").exists() else _pickled
    for split in ("train", "test"):
        names, labels, pixels = read(source, split)
        if not all(map(str.isidentifier, names)) or labels.max() >= len(names):
            raise ValueError("its class names are not CIFAR-100's")
        images = pixels.reshape(-1, 3, SIDE, SIDE).transpose(0, 2, 3, 1)
        for number, name in enumerate(names):
            write_images(images[labels == number], folder / split / name)
    (folder / "order.txt").write_text("\n".join(names))


def _binary(source: Path, split: str) -> tuple[list[str], np.ndarray, np.ndarray]:
    records = np.fromfile(source / f"{split}.bin", np.uint8).reshape(-1, 2 + 3 * SIDE**2)
    return (source / "fine_label_names.txt").read_text().split(), records[:, 1], records[:, 2:]


def _pickled(source: Path, split: str) -> tuple[list[str], np.ndarray, np.ndarray]:
    def load(name: str) -> Any:
        with (source / name).open("rb") as file:
            return _Restricted(file, encoding="latin1").load()

    batch = load(split)
    return load("meta")["fine_label_names"], np.array(batch["fine_labels"]), batch["data"]
