"""Clips among a task's images. Each gives a few varied frames, in the order of their time."""

import io
import os
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeGuard

import numpy as np
from PIL import Image

from everlearn.errors import EverlearnError
from everlearn.images.filetypes import looks_like_clip, looks_like_image, other_kind
from everlearn.images.folders import fits_live_photo
from everlearn.images.opening import is_still
from everlearn.images.reader import Reader
from everlearn.images.sources import Labelled, Pixels, Source
from everlearn.results import OnProgress, Skipped
from everlearn.video.frames import VideoFault, clip_frames
from everlearn.video.pictures import picture

MOST_FRAMES, FEWEST_FRAMES = 40, 8
SIDE = 32
NOISE = 2
"""Thumbnails that differ by less, in levels, show the same scene."""


def with_frames(
    given: Labelled, reader: Reader, progress: OnProgress, *, every_class: bool
) -> Labelled:
    """With each clip replaced by its frames, or else entered as skipped."""
    if not (clips := set(filter(_may_be_clip, given.images))):
        return given
    paths = (image for image in given.images if isinstance(image, Path))
    photos = {path.with_suffix("") for path in paths if looks_like_image(path.name)}
    found, failed, done = Labelled(skipped=list(given.skipped)), dict[str, Skipped](), 0
    for image, label in zip(given.images, given.labels, strict=True):
        if not (isinstance(image, Path) and image in clips):
            found.add([image], label)
            continue
        try:
            if not (image.with_suffix("") in photos and fits_live_photo(image)):
                found.add(varied_frames(image, reader), label)
        except (VideoFault, EverlearnError) as error:
            if looks_like_clip(image.name) or _has_frames(image):
                failed[label] = Skipped(str(image), str(error).rstrip("."))
                found.skipped.append(failed[label])
            else:  # it is reported with the other files that are no images
                found.add([image], label)
        progress("reading clips", done := min(done + 1, len(clips)), len(clips))
    lost = failed.keys() - set(found.labels)
    for label in sorted(lost) if every_class or not found.labels else ():
        raise EverlearnError(
            f"The class {label!r} has nothing that can be read. {failed[label].path}: "
            f"{failed[label].reason}"
        )
    return found


def _may_be_clip(image: Source) -> TypeGuard[Path]:
    """Unless its name tells of something else, it is for the decoder to say."""
    if not isinstance(image, Path) or looks_like_image(image.name) or not os.path.isfile(image):  # noqa: PTH113
        return False
    return (looks_like_clip(image.name) or not other_kind(image.name)) and not is_still(image)


def _has_frames(path: Path) -> bool:
    with suppress(VideoFault, EverlearnError), closing(clip_frames(path)) as frames:
        return bool(next(frames))
    return False


def varied_frames(path: Path, reader: Reader) -> list[bytes]:
    """As JPEGs. However long the clip, no more are ever held."""
    picked = _Varied()
    for frame in clip_frames(path):
        pixels = picture(frame, reader.size, reader.region)
        picked.offer(pixels, thumbnail(pixels, reader))
    return picked.frames()


def thumbnail(pixels: Pixels, reader: Reader) -> Pixels:
    """Of what the model would see."""
    [small] = replace(reader, size=SIDE).plain_views([pixels])
    return small


def jpeg_of(pixels: Pixels) -> bytes:
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=95, subsampling=0)
    return file.getvalue()


class _Varied:
    """Once it is full, a frame enters only if it is less like the rest than the two most alike."""

    def __init__(self) -> None:
        self._jpegs: list[bytes] = []
        self._thumbnails = np.zeros((0, 3 * SIDE**2), np.float32)
        self._apart = np.zeros((0, 0), np.float32)
        """Between each frame and each earlier one."""

    def offer(self, pixels: Pixels, small: Pixels) -> None:
        row = small.reshape(1, -1).astype(np.float32)
        apart = ((self._thumbnails - row) ** 2).mean(axis=1) ** 0.5
        if len(self._jpegs) == MOST_FRAMES and apart.min() <= self._apart.min():
            return
        self._jpegs.append(jpeg_of(pixels))
        self._thumbnails = np.concatenate([self._thumbnails, row])
        self._apart = np.pad(self._apart, (0, 1), constant_values=np.inf)
        self._apart[-1, :-1] = apart
        if len(self._jpegs) > MOST_FRAMES:
            self._drop_nearest()

    def frames(self) -> list[bytes]:
        while len(self._jpegs) > FEWEST_FRAMES and self._apart.min() < NOISE:
            self._drop_nearest()
        return self._jpegs

    def _drop_nearest(self) -> None:
        later = int(self._apart.min(axis=1).argmin())
        del self._jpegs[later]
        self._thumbnails = np.delete(self._thumbnails, later, axis=0)
        self._apart = np.delete(np.delete(self._apart, later, axis=0), later, axis=1)
