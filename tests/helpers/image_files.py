"""One picture, saved in each format, and how far a decoded image is from it."""

import io

import numpy as np

from helpers.paths import DATA
from helpers.pictures import picture, seen

CLEAN = picture(120, 80)
GREY = CLEAN.convert("L")
HEIC = DATA / "turned.heic"
"""`CLEAN` as a phone stores it: on its side, with a note to turn it."""
EXACT = {"PNG": {}, "BMP": {}, "TIFF": {}, "PPM": {}, "WEBP": {"lossless": True}}
LOSSY = {"JPEG": {"quality": 98, "subsampling": 0}, "AVIF": {"quality": 98}, "GIF": {}}


def saved(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **(EXACT | LOSSY).get(kind, {}) | options)
    return file.getvalue()


def distance(image, clean=CLEAN):
    return np.abs(seen(image) - seen(clean)).mean()
