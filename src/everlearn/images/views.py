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

WIDEST = 4 / 3
CENTRE_SHARE = 7 / 8
VARIATION_AREA = 0.5
SQUARE = 1024
LEAST_REGION = 0.005

Region = tuple[float, float, float, float]
"""Left, top, right and bottom, as shares of the upright frame."""
WHOLE_FRAME: Region = (0, 0, 1, 1)

Filter = Literal["bicubic", "bilinear"]


@dataclass(frozen=True)
class Crop:
    box: tuple[float, float, float, float]
    """Left, top, right and bottom in the upright image."""
    mirrored: bool = False
    filter: Filter = "bicubic"


View = Callable[[int, int], Crop]
"""An upright image's width and height -> the crop to take."""


def parse_region(given: Any) -> Region | None:
    """From four numbers, or text with commas between them."""
    if given is None:
        return None
    try:
        left, top, right, bottom = map(float, given.split(",") if isinstance(given, str) else given)
    except (TypeError, ValueError):
        left = top = right = bottom = math.nan
    require(
        all(
            0 <= low <= high - LEAST_REGION and high <= 1
            for low, high in ((left, right), (top, bottom))
        ),
        f"The region {without_secrets(str(given))} is no box within the frame. Give its left, top, "
        "right and bottom as shares from 0 to 1, such as 0.25,0,1,0.5.",
    )
    return left, top, right, bottom


def region_box(region: Region | None, width: int, height: int) -> tuple[int, int, int, int]:
    """Its left, top, width and height in pixels. It has at least one."""
    left, top, right, bottom = region or WHOLE_FRAME
    x, y = min(round(left * width), width - 1), min(round(top * height), height - 1)
    return x, y, max(round(right * width) - x, 1), max(round(bottom * height) - y, 1)


def view_of_region(region: Region | None, view: View) -> View:
    """The same view, of that part of an image."""

    def of_region(width: int, height: int) -> Crop:
        x, y, across, down = region_box(region, width, height)
        left, top, right, bottom = (crop := view(across, down)).box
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
    """Of the values of 16-bit images: found once for the model, for each image, or LOW:HIGH."""

    def __post_init__(self) -> None:
        low, high = self.given_range or (0, 0)
        require(
            self.range in ("auto", "per-image") or low < high < 2**16,
            f"images.range cannot be {self.range!r}. Give auto, per-image, or two values from 0 to "
            "65535 such as 29000:31000.",
        )

    @property
    def given_range(self) -> tuple[int, int] | None:
        ends = re.fullmatch(r"(\d{1,5}):(\d{1,5})", self.range)
        return (int(ends[1]), int(ends[2])) if ends else None

    def for_training(self, rng: np.random.Generator, width: int, height: int) -> Crop:
        """A crop of random area and shape, mirrored half the time."""
        mirrored = bool(rng.random() < 0.5)
        for _ in range(10):
            area = width * height * rng.uniform(self.least_area, 1)
            aspect = WIDEST ** rng.uniform(-1, 1)
            across, down = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
            if 0 < across <= width and 0 < down <= height:
                left = int(rng.integers(width - across + 1))
                top = int(rng.integers(height - down + 1))
                break
        else:  # a thin image: its middle, as wide as allowed
            across, down = min(width, round(height * WIDEST)), min(height, round(width * WIDEST))
            left, top = (width - across) // 2, (height - down) // 2
        return Crop((left, top, left + across, top + down), mirrored, self.training_filter)

    def for_variation(self, rng: np.random.Generator, width: int, height: int) -> Crop:
        """A mild crop to count beside the test view. Never mirrored: left may differ from right."""
        mild = replace(self, least_area=max(self.least_area, VARIATION_AREA))
        if self.test == "centre":
            return Crop(mild.for_training(rng, width, height).box, filter=self.test_filter)
        # Of the frame's own shape, so that it is squeezed as the whole frame is.
        left, top, right, bottom = mild.for_training(rng, SQUARE, SQUARE).box
        across, down = width / SQUARE, height / SQUARE
        box = left * across, top * down, right * across, bottom * down
        return Crop(box, filter=self.test_filter)

    def for_testing(self, size: int, width: int, height: int) -> Crop:
        """The whole image, or its centre once the short side is resized to 8/7 of the size."""
        if self.test == "whole":
            return Crop((0, 0, width, height), filter=self.test_filter)
        short = round(size / CENTRE_SHARE)

        def span(side: int) -> tuple[float, float]:
            resized = side * short // min(width, height)
            start = round((resized - size) / 2)
            return start * side / resized, (start + size) * side / resized

        (left, right), (top, bottom) = span(width), span(height)
        return Crop((left, top, right, bottom), filter=self.test_filter)

    def least_side(self, width: int, height: int, *, training: bool) -> float:
        """The shortest side that a crop can have, which bounds how large an image is decoded."""
        centre = min(width, height) * CENTRE_SHARE
        smallest = math.sqrt(width * height * self.least_area / WIDEST)
        smallest = min(smallest, min(width, height) * math.sqrt(VARIATION_AREA / WIDEST))
        return min(centre, smallest) if training else centre
