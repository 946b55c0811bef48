"""Whether a backbone may run in int8 by default. Its results decide, and never a clock."""

import platform

import numpy as np

from everlearn.encoders.cache import read_note, write_note
from everlearn.encoders.probes import drawings, made_up_images
from everlearn.encoders.session import graph_key, vit_session
from everlearn.encoders.weights import Weights
from everlearn.model.model import Floats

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
