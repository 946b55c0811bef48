"""Which part of an image the network sees."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta

from everlearn.errors import require
from everlearn.names import without_secrets

# The greatest aspect ratio of a random crop, as in torchvision's RandomResizedCrop.
WIDEST = 4 / 3
CROP_TRIES = 10
# The share of the short side that a centre crop takes: 224 of 256.
CENTRE_SHARE = 7 / 8
VARIATION_LEAST_AREA = 0.5
# Any large square would do, to draw a crop in that is then stretched to the frame's shape.
SQUARE_SIDE = 1024
LEAST_REGION_SIDE = 0.005

Box = tuple[float, float, float, float]
"""Left, top, right and bottom, in pixels of the upright image."""
Region = tuple[float, float, float, float]
"""Left, top, right and bottom, as shares of the upright frame."""
RegionLike = Region | str
"""A region as a caller gives it, which `parse_region` checks."""
WHOLE_FRAME: Region = (0, 0, 1, 1)

Filter = Literal["bicubic", "bilinear"]


@dataclass(frozen=True)
class Crop:
    """What to cut out of an image, and how to resize it."""

    box: Box
    mirrored: bool = False
    filter: Filter = "bicubic"


View = Callable[[int, int], Crop]
"""An upright image's width and height -> the crop to take."""


def parse_region(given: Any) -> Region | None:
    """A region from four numbers, or from text with commas between them."""
    if given is None:
        return None
    try:
        left, top, right, bottom = map(float, given.split(",") if isinstance(given, str) else given)
    except (TypeError, ValueError):
        is_box = False
    else:
        is_box = _is_side_of_region(left, right) and _is_side_of_region(top, bottom)
    require(
        is_box,
        f"The region {without_secrets(str(given))} is no box within the frame. Give its left, top, "
        "right and bottom as shares from 0 to 1, such as 0.25,0,1,0.5.",
    )
    return left, top, right, bottom


def _is_side_of_region(start: float, end: float) -> bool:
    return 0 <= start <= end - LEAST_REGION_SIDE and end <= 1


def region_box(region: Region | None, width: int, height: int) -> tuple[int, int, int, int]:
    """A region's left, top, width and height in pixels. It holds at least one pixel."""
    left, top, right, bottom = region or WHOLE_FRAME
    x = min(round(left * width), width - 1)
    y = min(round(top * height), height - 1)
    return x, y, max(round(right * width) - x, 1), max(round(bottom * height) - y, 1)


def view_of_region(region: Region | None, view: View) -> View:
    """The same view, taken of a region as if that were the whole image."""

    def of_region(width: int, height: int) -> Crop:
        x, y, region_width, region_height = region_box(region, width, height)
        crop = view(region_width, region_height)
        left, top, right, bottom = crop.box
        return replace(crop, box=(x + left, y + top, x + right, y + bottom))

    return of_region


@dataclass(frozen=True)
class Views:
    """A method's settings for images."""

    normalisation: Literal["backbone", "none"] = "backbone"
    least_area: Annotated[float, Meta(gt=0, le=1)] = 0.08
    test: Literal["centre", "whole"] = "centre"
    training_filter: Filter = "bicubic"
    test_filter: Filter = "bicubic"
    range: str = "auto"
    """The range of 16-bit values: auto (found once for the model), per-image, or LOW:HIGH."""

    def __post_init__(self) -> None:
        low, high = self.given_range or (0, 0)
        require(
            self.range in ("auto", "per-image") or low < high < 2**16,
            f"images.range cannot be {self.range!r}. Give auto, per-image, or two values from 0 to "
            "65535 such as 29000:31000.",
        )

    @property
    def given_range(self) -> tuple[int, int] | None:
        """The ends of `range`, if it is LOW:HIGH."""
        ends = re.fullmatch(r"(\d{1,5}):(\d{1,5})", self.range)
        return (int(ends[1]), int(ends[2])) if ends else None

    def for_training(self, rng: np.random.Generator, width: int, height: int) -> Crop:
        """A crop of random area and shape, mirrored half the time."""
        mirrored = bool(rng.random() < 0.5)
        box = _random_box(rng, width, height, self.least_area)
        return Crop(box, mirrored, self.training_filter)

    def for_variation(self, rng: np.random.Generator, width: int, height: int) -> Crop:
        """A mild crop to count beside the test view. Never mirrored: left may differ from right."""
        mild = replace(self, least_area=max(self.least_area, VARIATION_LEAST_AREA))
        if self.test == "centre":
            return Crop(mild.for_training(rng, width, height).box, filter=self.test_filter)
        # The crop takes the frame's own shape, so that it is squeezed as the whole frame is.
        left, top, right, bottom = mild.for_training(rng, SQUARE_SIDE, SQUARE_SIDE).box
        x_scale = width / SQUARE_SIDE
        y_scale = height / SQUARE_SIDE
        box = (left * x_scale, top * y_scale, right * x_scale, bottom * y_scale)
        return Crop(box, filter=self.test_filter)

    def for_testing(self, size: int, width: int, height: int) -> Crop:
        """The whole image, or its centre once the short side is resized to 8/7 of the size."""
        if self.test == "whole":
            return Crop((0, 0, width, height), filter=self.test_filter)
        resized_short_side = round(size / CENTRE_SHARE)

        def middle_of(side: int) -> tuple[float, float]:
            """Rounded as torchvision's Resize and CenterCrop round it."""
            resized = side * resized_short_side // min(width, height)
            start = round((resized - size) / 2)
            return start * side / resized, (start + size) * side / resized

        left, right = middle_of(width)
        top, bottom = middle_of(height)
        return Crop((left, top, right, bottom), filter=self.test_filter)

    def least_side(self, width: int, height: int, *, training: bool) -> float:
        """The shortest side that a crop can have, which bounds how large an image is decoded."""
        test_side = min(width, height) * CENTRE_SHARE
        if not training:
            return test_side
        training_side = math.sqrt(width * height * self.least_area / WIDEST)
        variation_side = min(width, height) * math.sqrt(VARIATION_LEAST_AREA / WIDEST)
        return min(test_side, training_side, variation_side)


def _random_box(rng: np.random.Generator, width: int, height: int, least_area: float) -> Box:
    """A box as torchvision's RandomResizedCrop draws it."""
    for _ in range(CROP_TRIES):
        area = width * height * rng.uniform(least_area, 1)
        aspect = WIDEST ** rng.uniform(-1, 1)
        box_width = round(math.sqrt(area * aspect))
        box_height = round(math.sqrt(area / aspect))
        if 0 < box_width <= width and 0 < box_height <= height:
            left = int(rng.integers(width - box_width + 1))
            top = int(rng.integers(height - box_height + 1))
            break
    else:  # a thin image: its middle, as wide as allowed
        box_width = min(width, round(height * WIDEST))
        box_height = min(height, round(width * WIDEST))
        left = (width - box_width) // 2
        top = (height - box_height) // 2
    return left, top, left + box_width, top + box_height
