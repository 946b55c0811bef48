"""scikit-learn's handwritten digits (Alpaydin and Kaynak, 1998) as folders of images."""

from pathlib import Path

import numpy as np
from PIL import Image

from everlearn.errors import needing

NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")


def digit_images() -> dict[str, np.ndarray]:
    """By name. They are ordered by writer, so the two ends are in different hands."""
    with needing("bench", "The set of digits"):
        from sklearn.datasets import load_digits
    digits = load_digits()
    ink = (255 - digits.images * 255 / 16).round().astype(np.uint8)
    return {name: ink[digits.target == digit] for digit, name in enumerate(NAMES)}


def write_images(images: np.ndarray, folder: Path) -> None:
    """Numbered so that they sort in this order."""
    folder.mkdir(parents=True)
    for number, image in enumerate(images):
        Image.fromarray(image).save(folder / f"{number:03}.png")
