"""Whether a backbone may run in int8 by default. Its results decide, and never a clock."""

import platform

import numpy as np
from PIL import Image, ImageDraw

from everlearn.encoders.cache import read_note, write_note
from everlearn.encoders.session import graph_key, vit_session
from everlearn.encoders.weights import Weights
from everlearn.images.sources import Pixels
from everlearn.model.model import Floats
from everlearn.runtime.random import Key

# In a narrower one, rounding the rows takes as long as the products save.
LEAST_WIDTH = 128
# Of each pooled token to its float32 twin. The default backbone measured 0.997.
LEAST_COSINE = 0.975
VERDICTS = {True: b"suits int8", False: b"needs float32"}


def suits_int8(weights: Weights) -> bool:
    """It takes a few seconds, so the verdict is cached."""
    if weights.shape.width < LEAST_WIDTH:
        return False
    key = graph_key(weights, "verdict", platform.machine())
    if (note := read_note(key)) not in VERDICTS.values():
        write_note(key, note := VERDICTS[least_cosine(weights) >= LEAST_COSINE])
    return note == VERDICTS[True]


def least_cosine(weights: Weights) -> float:
    images = made_up_images(weights.shape.size, 2) + drawings(weights.shape.size)

    def directions(int8: bool) -> Floats:
        session = vit_session(weights, int8=int8)  # one at a time in memory
        tokens = np.array([session.run(["tokens"], {"images": at[None]}) for at in images])
        return tokens / np.linalg.norm(tokens, axis=-1, keepdims=True).clip(min=1e-30)

    with np.errstate(all="ignore"):  # tokens that overflow fail the check
        return float((directions(int8=False) * directions(int8=True)).sum(axis=-1).min())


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
