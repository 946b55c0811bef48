"""Images of 16 bits a sample, and the range of their values that is spread over 8 bits.

Files do not say how much of their range a sensor fills: a thermal camera uses a sixtieth. A model
keeps one range for all its images, so that one value always gives one brightness.
"""

import re
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from everlearn.errors import EverlearnError
from everlearn.images.opening import is_negative, opened
from everlearn.images.sources import DirectSource, as_bytes

ValueRange = tuple[int, int]
"""The values that become black and white."""

TOP = 2**16 - 1
SENSOR_TOPS = (2**8 - 1, 2**12 - 1, TOP)
# Shares of an image: stray pixels, and a hot spot or a row of a camera's own data.
STRAY_PIXELS, SPOT = 0.001, 0.02
# Values that fill this much of a sensor's range keep it, and so look like their 8-bit copies.
LEAST_FILL = 1 / 4
# Room at each end of a narrower range, for later scenes that are a little hotter or colder.
MARGIN = 1 / 8
MOST_CLIPPED, FEWEST_LEVELS = 0.99, 8
SAMPLED_SIDE = 512
DEEP_COLOUR = re.compile(r"(RGB[AX]?;16)([BLN])")


class Span(NamedTuple):
    """The values that an image uses: without its stray pixels, and its body without spots too."""

    low: int
    body_low: int
    body_high: int
    high: int


def in_8_bits(source: DirectSource, image: Image.Image, levels: ValueRange | None) -> Image.Image:
    """With no range, grey is judged by its own brightest pixels, and colour keeps its top bits."""
    if image.mode == "F":
        grey = as_bytes(np.asarray(image))
        return Image.fromarray(255 - grey if is_negative(image) else grey)
    if not image.mode.startswith("I") and (levels in (None, (0, TOP)) or not is_deep(image)):
        return image
    sample = _sample(values := _values(source, image))
    holding = (top for top in SENSOR_TOPS if (values > top).mean() <= STRAY_PIXELS)
    low, high = levels or (0, next(holding))
    if ((sample < low) | (sample > high)).mean() > MOST_CLIPPED:
        raise ValueError(
            f"its values, {sample.min()} to {sample.max()}, lie outside this model's range of "
            f"{low} to {high}, which a new model takes as --set images.range=LOW:HIGH"
        )
    table = ((np.arange(TOP + 1) - low) * 256 // (high - low + 1)).clip(0, 255).astype(np.uint8)
    scaled = Image.fromarray(table[values])
    if image.mode == "RGBA":
        scaled.putalpha(image.getchannel("A"))
    return scaled


def is_deep(image: Image.Image) -> bool:
    """From its header alone. Pillow shows that colour is deep only until it has loaded it."""
    tiles = getattr(image, "tile", None) if image.format in ("PNG", "TIFF") else None
    return image.mode.startswith("I") or bool(tiles and DEEP_COLOUR.search(str(tiles[0].args)))


def span_of(source: DirectSource) -> Span | None:
    """None unless it is deep."""
    with opened(source) as image:
        if not (is_deep(image) and (image is not source or image.mode.startswith("I"))):
            return None
        sample = _sample(_values(source, image))
    # The ends of the range mark borders, dropped frames and saturation, and not the scene.
    if not (scene := sample[(sample > 0) & (sample < TOP)]).size:
        return None
    return Span(*map(int, np.quantile(scene, [STRAY_PIXELS, SPOT, 1 - SPOT, 1 - STRAY_PIXELS])))


def range_for(spans: Iterable[Span]) -> ValueRange | None:
    """One for all the images that have these spans, or None if they show none."""
    lows, body_lows, body_highs, highs = np.reshape(list(spans), (-1, 4)).T
    if not len(lows) or lows.min() == highs.max():
        return None
    # A spot may go beyond the bodies by as much again. Past that it is just white, or black.
    reach = (body_highs.max() - body_lows.min()) or TOP
    low = int(max(lows.min(), body_lows.min() - reach))
    high = int(min(highs.max(), body_highs.max() + reach))
    if high - low >= LEAST_FILL * (top := next(top for top in SENSOR_TOPS if high <= top)):
        return 0, top
    margin = round(MARGIN * (high - low))
    return max(low - margin, 0), min(high + margin, TOP)


def require_contrast(levels: ValueRange, own: ValueRange | None) -> None:
    """Refuse a task that a sensor's full range would flatten. `own` is the range that suits it."""
    if own and levels[0] == 0 and 256 * (own[1] - own[0]) < FEWEST_LEVELS * levels[1]:
        raise EverlearnError(
            f"These 16-bit images lie between {own[0]} and {own[1]}, and would lose their contrast "
            f"in this model's range of 0 to {levels[1]}. Teach them to a model of their own."
        )


def _sample(values: NDArray[Any]) -> NDArray[Any]:
    rows, columns = (max(1, side // SAMPLED_SIDE) for side in values.shape[:2])
    return values[::rows, ::columns]


def _values(source: DirectSource, image: Image.Image) -> NDArray[Any]:
    """[height, width] or [height, width, 3]"""
    if not image.mode.startswith("I"):
        values = np.asarray(image)[..., :3].astype(np.uint16)
        values <<= 8
        return np.add(values, _low_bytes(source)[..., :3], out=values)
    values = np.asarray(image)
    least, most = int(values.min()), int(values.max())
    if least < 0 or most > TOP:
        raise ValueError(f"its values run from {least} to {most}")
    return TOP - values if is_negative(image) else values


def _low_bytes(source: DirectSource) -> NDArray[np.uint8]:
    """Pillow keeps each colour sample's high byte. Told the other byte order, it keeps these."""
    other = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}

    def swapped(raw_mode: str) -> str:
        return DEEP_COLOUR.sub(lambda found: found[1] + other[found[2]], raw_mode)

    image: Any
    with opened(source) as image:
        image.tile = [
            tile._replace(
                args=swapped(tile.args)
                if isinstance(tile.args, str)
                else (swapped(tile.args[0]), *tile.args[1:])
            )
            for tile in image.tile
        ]
        return np.asarray(image)
