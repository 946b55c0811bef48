"""A frame as it might look in another light, so that a model can learn what light does."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from everlearn.images.sources import Pixels

MOST_NOISE = 2.5

Floats = NDArray[np.float32]

Light = Callable[[Floats, np.random.Generator], Floats]
"""From values between 0 and 1, [size, size, 3], to the same or to [size, size, 1]."""


def _darker(values: Floats, rng: np.random.Generator) -> Floats:
    gains = rng.uniform(0.25, 0.6) * rng.uniform(0.8, 1.2, 3).astype(np.float32)
    return values ** rng.uniform(0.8, 1.4) * gains


def _shadowed(values: Floats, rng: np.random.Generator) -> Floats:
    blotches = _smooth_noise(len(values), int(rng.integers(5, 20)), rng)
    shade = (blotches * rng.uniform(2, 6) - 0.5).clip(0, 1)
    return values * (1 - rng.uniform(0.35, 0.65) * shade)


def _grey(values: Floats, rng: np.random.Generator) -> Floats:
    """As in infrared, where any colour may be the bright one and the lamp is uneven."""
    grey = (values * rng.dirichlet([2, 2, 1]).astype(np.float32)).sum(axis=2, keepdims=True)
    return grey ** rng.uniform(0.6, 1.3) * np.exp(0.25 * _smooth_noise(len(values), 3, rng))


LIGHTS: tuple[Light, ...] = (_darker, _shadowed, _grey)


def relit(view: Pixels, light: Light, rng: np.random.Generator) -> Pixels:
    values = light(np.divide(view, 255, dtype=np.float32), rng) * 255
    noise = rng.standard_normal((*view.shape[:2], 1), np.float32) * rng.uniform(0, MOST_NOISE)
    return np.broadcast_to((values + noise).clip(0, 255), view.shape).astype(np.uint8, order="C")


def _smooth_noise(side: int, cells: int, rng: np.random.Generator) -> Floats:
    """[side, side, 1], with so many bumps along each side."""
    coarse = Image.fromarray(rng.standard_normal((cells, cells), np.float32))
    return np.asarray(coarse.resize((side, side), Image.Resampling.BICUBIC))[..., None]
