"""scikit-learn's handwritten digits (Alpaydin and Kaynak, 1998) as folders of images."""

from pathlib import Path

import numpy as np
from PIL import Image

from everlearn.errors import EverlearnError

NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
CLASSES_A_TASK = 2
TRAIN_IMAGES, TEST_IMAGES = 48, 20


def write_digits(folder: Path) -> list[Path]:
    """Write `task1/`, `task2/`, … and `test/`, and return the tasks' folders."""
    try:
        from sklearn.datasets import load_digits
    except ImportError as error:
        raise EverlearnError(
            "The demo needs scikit-learn. Install it with: pip install scikit-learn"
        ) from error
    digits = load_digits()
    ink = (255 - digits.images * 255 / 16).round().astype(np.uint8)
    tasks = [folder / f"task{number + 1}" for number in range(len(NAMES) // CLASSES_A_TASK)]
    for digit, name in enumerate(NAMES):
        images = ink[digits.target == digit]
        # The set is ordered by writer, so the two ends are in different hands.
        _write(images[:TRAIN_IMAGES], tasks[digit // CLASSES_A_TASK] / name)
        _write(images[-TEST_IMAGES:], folder / "test" / name)
    return tasks


def _write(images: np.ndarray, folder: Path) -> None:
    folder.mkdir(parents=True)
    for number, image in enumerate(images):
        Image.fromarray(image).save(folder / f"{number:02}.png")
