"""Clips among a task's images. Each gives a few varied frames, in the order of their time."""

import os
from contextlib import suppress
from pathlib import Path
from typing import TypeGuard

import numpy as np

from everlearn.errors import EverlearnError
from everlearn.images.files import PhotoNames
from everlearn.images.formats import is_still, looks_like_clip, looks_like_image, other_kind
from everlearn.images.reader import Reader
from everlearn.images.sources import ImageSource, LabelledImages, Pixels
from everlearn.results import OnProgress, Skipped
from everlearn.runtime.device import release_freed_memory
from everlearn.video.decoding import VideoFault, clip_frames, frugal_bytes
from everlearn.video.frames import SIDE, jpeg_of, picture, thumbnail

MOST_FRAMES, FEWEST_FRAMES = 40, 8
NOISE = 2
"""Thumbnails that differ by less, in levels, show the same scene."""


def with_frames(
    given: LabelledImages, reader: Reader, progress: OnProgress, *, every_class: bool
) -> LabelledImages:
    """With each clip replaced by its frames, or else entered as skipped."""
    if not (clips := set(filter(_is_clip, given.images))):
        return given
    photos = PhotoNames(image for image in given.images if isinstance(image, Path))
    found, failed, done = LabelledImages(skipped=list(given.skipped)), dict[str, Skipped](), 0
    for image, label in zip(given.images, given.labels, strict=True):
        if not (isinstance(image, Path) and image in clips):
            found.add([image], label)
            continue
        if not photos.is_live_photo_clip(image):
            read = _read(image, reader)
            if isinstance(read, Skipped):
                failed[label] = read
                found.skipped.append(read)
            else:
                found.add(read, label)
        progress("reading clips", done := min(done + 1, len(clips)), len(clips))
    lost = failed.keys() - set(found.labels)
    for label in sorted(lost) if every_class or not found.labels else ():
        raise EverlearnError(
            f"The class {label!r} has nothing that can be read. {failed[label].path}: "
            f"{failed[label].reason}"
        )
    return found


def _is_clip(image: ImageSource) -> TypeGuard[Path]:
    """The decoder says. A name counts where it cannot: for a damaged clip, or without PyAV."""
    if not isinstance(image, Path) or looks_like_image(image.name) or not os.path.isfile(image):  # noqa: PTH113
        return False
    if looks_like_clip(image.name):
        return not is_still(image) or _opens(image)
    return not (other_kind(image.name) or is_still(image)) and _opens(image)


def _opens(path: Path) -> bool:
    with suppress(VideoFault, EverlearnError):
        return frugal_bytes(path) > 0
    return False


def _read(path: Path, reader: Reader) -> list[bytes] | Skipped:
    try:
        needed = frugal_bytes(path)
    except (VideoFault, EverlearnError) as error:  # the second if PyAV is not installed
        return Skipped(str(path), str(error).rstrip("."))
    if reader.require_room:
        reader.require_room(needed)
    try:
        return varied_frames(path, reader)
    except VideoFault as fault:
        return Skipped(str(path), str(fault))
    finally:
        release_freed_memory()


def varied_frames(path: Path, reader: Reader) -> list[bytes]:
    """As JPEGs. However long the clip, no more are ever held."""
    picked = _Varied()
    for frame in clip_frames(path, frugal=reader.require_room is not None):
        pixels = picture(frame, reader.size, reader.region)
        picked.offer(pixels, thumbnail(pixels, reader))
    return picked.frames()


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
