"""Teaching with clips: each is replaced by a few varied frames, in the order of their time."""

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
from everlearn.video.decoding import VideoFault, clip_frames, import_pyav, open_clip
from everlearn.video.frames import encode_jpeg, frame_pixels, thumbnail

MOST_FRAMES = 40
FEWEST_FRAMES = 8
THUMBNAIL_SIDE = 32
# Thumbnails that differ by fewer levels than this, as a root mean square, show the same scene.
NOISE_LEVELS = 2


def with_frames(
    given: LabelledImages, reader: Reader, progress: OnProgress, *, every_class: bool
) -> LabelledImages:
    """The images with each clip replaced by its frames. A clip that cannot be read is skipped.

    It is an error if that leaves no image at all, or with `every_class`, none of some class.
    """
    clips = set(filter(_is_clip, given.images))
    if not clips:
        return given
    photos = PhotoNames(image for image in given.images if isinstance(image, Path))
    result = LabelledImages(skipped=list(given.skipped))
    failures: dict[str, Skipped] = {}
    done = 0
    for image, label in zip(given.images, given.labels, strict=True):
        if not (isinstance(image, Path) and image in clips):
            result.add([image], label)
            continue
        if not photos.is_live_photo_clip(image):
            frames = _read_clip(image, reader)
            if isinstance(frames, Skipped):
                failures[label] = frames
                result.skipped.append(frames)
            else:
                result.add(frames, label)
        done = min(done + 1, len(clips))  # a clip may be listed twice
        progress("reading clips", done, len(clips))

    empty_classes = failures.keys() - set(result.labels)
    if empty_classes and (every_class or not result.labels):
        label = min(empty_classes)
        raise EverlearnError(
            f"The class {label!r} has nothing that can be read. {failures[label].path}: "
            f"{failures[label].reason}"
        )
    return result


def _is_clip(image: ImageSource) -> TypeGuard[Path]:
    """Whether it is a file of video. FFmpeg is asked only where the name leaves a doubt."""
    if not isinstance(image, Path) or looks_like_image(image.name):
        return False
    if not os.path.isfile(image):  # noqa: PTH113 (pathlib fails on a long name)
        return False
    if looks_like_clip(image.name):
        # Even if it is damaged, or PyAV is missing. Motion JPEG begins like a still image.
        return not is_still(image) or _opens_as_video(image)
    if other_kind(image.name) or is_still(image):
        return False
    return _opens_as_video(image)


def _opens_as_video(path: Path) -> bool:
    with suppress(VideoFault, EverlearnError), open_clip(path):
        return True
    return False


def _read_clip(path: Path, reader: Reader) -> list[bytes] | Skipped:
    try:
        import_pyav()
    except EverlearnError as error:
        return Skipped(str(path), str(error).rstrip("."))
    try:
        return varied_frames(path, reader)
    except VideoFault as fault:
        return Skipped(str(path), str(fault))
    finally:
        release_freed_memory()


def varied_frames(path: Path, reader: Reader) -> list[bytes]:
    """A clip's most varied frames, as JPEGs. However long the clip, no more are ever held."""
    picker = _FramePicker()
    for decoded in clip_frames(path, reader.require_room):
        pixels = frame_pixels(decoded, reader.size, reader.region)
        picker.offer(pixels, thumbnail(pixels, reader, THUMBNAIL_SIDE))
    return picker.picked()


class _FramePicker:
    """Keeps frames that are far apart. When it has too many, one of the closest pair goes."""

    def __init__(self) -> None:
        self._jpegs: list[bytes] = []
        self._thumbnails = np.zeros((0, 3 * THUMBNAIL_SIDE**2), np.float32)
        self._distances = np.zeros((0, 0), np.float32)
        """A row for each frame, with its distance to each earlier one. The rest is infinite."""

    def offer(self, pixels: Pixels, small: Pixels) -> None:
        row = small.reshape(1, -1).astype(np.float32)
        distances = ((self._thumbnails - row) ** 2).mean(axis=1) ** 0.5
        if len(self._jpegs) == MOST_FRAMES and distances.min() <= self._distances.min():
            return  # it would be the one to go
        self._jpegs.append(encode_jpeg(pixels))
        self._thumbnails = np.concatenate([self._thumbnails, row])
        self._distances = np.pad(self._distances, (0, 1), constant_values=np.inf)
        self._distances[-1, :-1] = distances
        if len(self._jpegs) > MOST_FRAMES:
            self._drop_one_of_closest_pair()

    def picked(self) -> list[bytes]:
        """The frames kept, less those that only repeat a scene."""
        while len(self._jpegs) > FEWEST_FRAMES and self._distances.min() < NOISE_LEVELS:
            self._drop_one_of_closest_pair()
        return self._jpegs

    def _drop_one_of_closest_pair(self) -> None:
        later = int(self._distances.min(axis=1).argmin())
        del self._jpegs[later]
        self._thumbnails = np.delete(self._thumbnails, later, axis=0)
        self._distances = np.delete(np.delete(self._distances, later, axis=0), later, axis=1)
