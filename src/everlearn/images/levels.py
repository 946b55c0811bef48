"""Images of 16 bits a sample, and the range of their values that is spread over 8 bits.

Files do not say how much of their range a sensor fills: a thermal camera uses a sixtieth. A model
keeps one range for all its images, so that one value always gives one brightness.
"""

import re
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from everlearn.images.opening import is_negative, opened
from everlearn.images.sources import Source, as_bytes

Range = tuple[int, int]
"""The values that become black and white."""

TOP = 2**16 - 1
SENSOR_BITS = (8, 12, 16)
STRAY_PIXELS = 0.001
# Values that fill this much of a sensor's range keep it, and so look like their 8-bit copies.
LEAST_FILL = 1 / 4
# Room at each end of a narrower range, for later scenes that are a little hotter or colder.
MARGIN = 1 / 8
MOST_CLIPPED = 0.99
SAMPLED_SIDE = 512
DEEP_COLOUR = re.compile(r"(RGB[AX]?;16)([BLN])")


def in_8_bits(source: Source, image: Image.Image, levels: Range | None) -> Image.Image:
    """With no range, grey is judged by its own brightest pixels, and colour keeps its top bits."""
    if image.mode == "F":
        grey = as_bytes(np.asarray(image))
        return Image.fromarray(255 - grey if is_negative(image) else grey)
    if not image.mode.startswith("I") and (levels in (None, (0, TOP)) or not is_deep(image)):
        return image
    sample = _sample(values := _values(source, image))
    low, high = levels or (0, _sensor_top(np.quantile(sample, 1 - STRAY_PIXELS, method="lower")))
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


def span_of(source: Source) -> Range | None:
    """The values that a deep image uses, stray pixels aside. None for any other image."""
    with opened(source) as image:
        if not (is_deep(image) and (image is not source or image.mode.startswith("I"))):
            return None
        sample = _sample(_values(source, image))
    # The ends of the range mark borders, dropped frames and saturation, and not the scene.
    if not (scene := sample[(sample > 0) & (sample < TOP)]).size:
        return None
    low, high = np.quantile(scene, [STRAY_PIXELS, 1 - STRAY_PIXELS])
    return int(low), int(high)


def range_for(spans: Iterable[Range]) -> Range | None:
    """One for all the images that have these spans, or None if they show none."""
    ends = [end for span in spans for end in span]
    if (low := min(ends, default=0)) == (high := max(ends, default=0)):
        return None
    if high - low >= LEAST_FILL * (top := _sensor_top(high)):
        return 0, top
    margin = round(MARGIN * (high - low))
    return max(low - margin, 0), min(high + margin, TOP)


def _sensor_top(brightest: float) -> int:
    return next(2**bits - 1 for bits in SENSOR_BITS if brightest < 2**bits)


def _sample(values: NDArray[Any]) -> NDArray[Any]:
    rows, columns = (max(1, side // SAMPLED_SIDE) for side in values.shape[:2])
    return values[::rows, ::columns]


def _values(source: Source, image: Image.Image) -> NDArray[Any]:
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


def _low_bytes(source: Source) -> NDArray[np.uint8]:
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
