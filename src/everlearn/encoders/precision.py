"""Whether a backbone may run in int8 by default. Its results decide, and never a clock."""

import platform

import numpy as np
from PIL import Image, ImageDraw

from everlearn.encoders.cache import read_note, write_note
from everlearn.encoders.session import graph_key, vit_session
from everlearn.encoders.weights import Weights
from everlearn.images.sources import Pixels
from everlearn.model.arrays import Floats
from everlearn.runtime.random import Key

# In a narrower backbone, rounding the rows takes as long as the products save.
LEAST_WIDTH = 128
# Between each pooled token in int8 and in float32. The default backbone measured 0.997.
LEAST_COSINE = 0.975
VERDICTS = {True: b"suits int8", False: b"needs float32"}


def suits_int8(weights: Weights) -> bool:
    """Whether int8 keeps this backbone's features. The check takes seconds, so it is cached."""
    if weights.shape.width < LEAST_WIDTH:
        return False
    key = graph_key(weights, "verdict", platform.machine())
    note = read_note(key)
    if note not in VERDICTS.values():
        note = VERDICTS[least_cosine(weights) >= LEAST_COSINE]
        write_note(key, note)
    return note == VERDICTS[True]


def least_cosine(weights: Weights) -> float:
    """The worst agreement of a pooled token in int8 with the same in float32."""
    images = made_up_images(weights.shape.size, 2) + drawings(weights.shape.size)

    def directions(int8: bool) -> Floats:
        session = vit_session(weights, int8=int8)  # one at a time in memory
        tokens = np.array([session.run(["tokens"], {"images": each[None]}) for each in images])
        return tokens / np.linalg.norm(tokens, axis=-1, keepdims=True).clip(min=1e-30)

    with np.errstate(all="ignore"):  # tokens that overflow fail the check
        return float((directions(int8=False) * directions(int8=True)).sum(axis=-1).min())


def made_up_images(size: int, count: int) -> list[Pixels]:
    """Images to compare two ways of running a model on. No two of their patches are alike."""
    rng = Key(0, 0).rng("export")
    images = []
    for number in range(count):
        coarse = rng.integers(256, size=(number + 2, number + 2, 3), dtype=np.uint8)
        grainy = rng.normal(np.asarray(Image.fromarray(coarse).resize((size, size))), 12)
        images.append(grainy.clip(0, 255).astype(np.uint8))
    return images


def drawings(size: int) -> list[Pixels]:
    """A ring on white and one on black. Blank patches are where 8 bits were seen to fail."""
    images = []
    for paper, ink in (("white", "black"), ("black", "white")):
        image = Image.new("RGB", (size, size), paper)
        box = (size / 4, size / 3, 3 * size / 4, 2 * size / 3)
        ImageDraw.Draw(image).ellipse(box, outline=ink, width=1 + size // 50)
        images.append(np.asarray(image))
    return images
