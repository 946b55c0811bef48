"""Clips among a task's images. Each gives a few varied frames, in the order of their time."""

import io
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from everlearn.errors import EverlearnError
from everlearn.images.filetypes import is_clip, looks_like_image
from everlearn.images.reader import Reader
from everlearn.images.sources import Labelled, Pixels
from everlearn.results import OnProgress, Skipped
from everlearn.video.frames import VideoFault, clip_frames, picture, spaced

MOST_FRAMES, FEWEST_FRAMES = 40, 8
SIDE = 32
NOISE = 2
"""Thumbnails that differ by less, in levels, show the same scene."""


def with_frames(
    given: Labelled, reader: Reader, progress: OnProgress, *, every_class: bool
) -> Labelled:
    """With each clip replaced by its frames, or else entered as skipped."""
    paths = [image for image in given.images if isinstance(image, Path)]
    if not (clips := sum(is_clip(path.name) for path in paths)):
        return given
    photos = {path.with_suffix("") for path in paths if looks_like_image(path.name)}
    found, failed, done = Labelled(skipped=list(given.skipped)), dict[str, Skipped](), 0
    for image, label in zip(given.images, given.labels, strict=True):
        if not (isinstance(image, Path) and is_clip(image.name)):
            found.add([image], label)
            continue
        try:
            if image.with_suffix("") not in photos:  # as a live photo's is
                found.add(varied_frames(image, reader), label)
        except (VideoFault, EverlearnError) as error:
            failed[label] = Skipped(str(image), str(error).rstrip("."))
            found.skipped.append(failed[label])
        progress("reading clips", done := done + 1, clips)
    lost = failed.keys() - set(found.labels)
    for label in sorted(lost) if every_class or not found.labels else ():
        raise EverlearnError(
            f"The class {label!r} has nothing that can be read. {failed[label].path}: "
            f"{failed[label].reason}"
        )
    return found


def varied_frames(path: Path, reader: Reader) -> list[bytes]:
    """As JPEGs. However long the clip, no more are ever held."""
    picked = _Varied()
    for _, frame in spaced(clip_frames(path)):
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
