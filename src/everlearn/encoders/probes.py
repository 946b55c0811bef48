"""Made-up images, on which two ways of running a model are compared."""

import numpy as np
from PIL import Image, ImageDraw

from everlearn.images.sources import Pixels
from everlearn.runtime.random import Key


def made_up_images(size: int, count: int) -> list[Pixels]:
    """With shapes of several sizes and some grain, so that no two patches are alike."""
    rng, images = Key(0, 0).rng("export"), []
    for number in range(count):
        coarse = rng.integers(256, size=(number + 2, number + 2, 3), dtype=np.uint8)
        grainy = rng.normal(np.asarray(Image.fromarray(coarse).resize((size, size))), 12)
        images.append(grainy.clip(0, 255).astype(np.uint8))
    return images


def drawings(size: int) -> list[Pixels]:
    """A ring on white and one on black. Blank patches are where 8 bits were seen to fail."""
    images = []
    for paper, ink in (("white", "black"), ("black", "white")):
        ImageDraw.Draw(image := Image.new("RGB", (size, size), paper)).ellipse(
            (size / 4, size / 3, 3 * size / 4, 2 * size / 3), outline=ink, width=1 + size // 50
        )
        images.append(np.asarray(image))
    return images
