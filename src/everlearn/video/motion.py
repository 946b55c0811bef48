"""Telling whether a scene has changed, when its light and its noise change in every frame."""

import numpy as np

from everlearn.images.sources import Pixels
from everlearn.model.arrays import Floats

SIDE = 64
"""Of the thumbnails that are compared."""
# They are compared pixel by pixel, which shows a small lamp, and in squares of this many a side,
# which shows a change that is wide but fainter than the noise.
SQUARE = 4
# A value has changed if it is this many levels off, and this many times its usual flutter.
LEVELS, FLUTTERS = 6, 8
# However busy a place is, this many levels are a change, or steady traffic would pass for flutter.
MOST_LEVELS = 20
# Flutter is averaged over about this many frames.
MEMORY = 50
# A larger change in the whole picture's light may be the very thing that is asked about.
LIGHT_LEVELS, LIGHT_GAIN = 24, 0.15
# Past these levels a camera has cut off black and white, which then follow the light only in part.
BLACK, WHITE = 5, 250


class ChangeDetector:
    """Learns how much each place flutters from frame to frame, as noise and leaves do."""

    def __init__(self) -> None:
        self._previous: Pixels | None = None
        self._flutter: Floats | None = None

    def follow(self, thumbnail: Pixels) -> None:
        """Take in each frame's."""
        previous, self._previous = self._previous, thumbnail
        if previous is None:
            return
        steps = _changes(previous, thumbnail)
        if self._flutter is None:
            # Noise is everywhere, and a median leaves out a thing that is moving.
            self._flutter = np.concatenate([np.full_like(at, np.median(abs(at))) for at in steps])
        # Limited, so that a thing that passes raises it little.
        step = np.minimum(abs(np.concatenate(steps)), self._tolerance / 3)
        flutter = self._flutter + (step - self._flutter) / MEMORY
        self._flutter = np.minimum(flutter, MOST_LEVELS / FLUTTERS)

    def is_alike(self, before: Pixels, after: Pixels) -> bool:
        """Whether two thumbnails differ only by light and flutter."""
        if abs(float(after.mean()) - float(before.mean())) > LIGHT_LEVELS:
            return False
        return bool((abs(np.concatenate(_changes(before, after))) < self._tolerance).all())

    @property
    def _tolerance(self) -> Floats:
        return np.maximum(FLUTTERS * (0 if self._flutter is None else self._flutter), LEVELS)


def is_same(before: Pixels, after: Pixels) -> bool:
    return bool(abs(after.astype(np.int16) - before).max() < LEVELS)


def _changes(before: Pixels, after: Pixels) -> tuple[Floats, Floats]:
    """What the whole picture's light does not explain, for each pixel and for each square."""
    levels = before.astype(np.float32)
    change = after - levels
    levels -= levels.mean()
    # The straight line that fits best. It is one for all colours, so a change of colour counts.
    gain = np.vdot(levels, change) / (np.vdot(levels, levels) + levels.size)
    light = change.mean() + gain.clip(-LIGHT_GAIN, LIGHT_GAIN) * levels
    expected = (before + light).clip(0, 255)
    in_part = after.clip(np.minimum(before, expected), np.maximum(before, expected))
    is_cut_off = (before < BLACK) | (before > WHITE)
    rest = np.subtract(after, np.where(is_cut_off, in_part, expected), dtype=np.float32)
    # One axis at a time, which is several times as fast as both at once.
    strips = rest.reshape(-1, SQUARE, SIDE * 3).mean(axis=1)
    squares = np.einsum("spc->sc", strips.reshape(-1, SQUARE, 3)) / SQUARE
    return rest.ravel(), squares.ravel()
