"""Finding out which of a task's images can be read, and which are copies."""

import hashlib
import logging
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from everlearn.errors import EverlearnError
from everlearn.images.reader import Reader
from everlearn.images.sources import LabelledImages, Pixels
from everlearn.results import CHECKING, OnProgress, Skipped

SIDE = 12
# Thumbnails are near if they differ by less than this share of their contrast, or by mere noise.
NEAR, NOISE = 0.35, 2
# A frame is blank if all its values lie within this range, as when the lens was covered.
BLANK = 16
LATEST = 256
MOST_DUPLICATES = 4
"""More pictures alike than this are frames of one scene, and not copies of one photo."""
# A sketch is 16 sums of a thumbnail's values under fixed random signs, each kept to 4 bits. Two
# sketches differ as much as their thumbnails do, in levels, wherever in the frame that is. A hash
# of the broad pattern would miss a small thing before a fixed camera.
SKETCH_SIDE, SUMS, LEVELS = 16, 16, 16
_RANDOM_BYTES = hashlib.shake_128(b"everlearn sketch").digest(SUMS * 3 * SKETCH_SIDE**2)
SIGNS = np.where(np.frombuffer(_RANDOM_BYTES, np.uint8).reshape(SUMS, -1) < 128, -1, 1)
TO_YCBCR = np.array([[0.3, 0.59, 0.11], [-0.17, -0.33, 0.5], [0.5, -0.42, -0.08]])
SHIFTS = 4 * np.arange(SUMS)
# Saving as a JPEG moves a sketch by under 1 level, and another thing in 1% of the frame by about 3.
MOST_LEVELS_APART = 1.3

Hashes = NDArray[np.int64]
"""[N, 2], rows of `Fingerprint`."""


class Fingerprint(NamedTuple):
    exact: int
    """Of the pixels that the network sees."""
    sketch: int
    """Which resizing and compression change little."""


def is_blank(pixels: Pixels) -> bool:
    return bool(np.ptp(pixels) <= BLANK)


class Sorter:
    """Takes a task's pictures one by one, and groups those of a class that are nearly the same."""

    def __init__(self) -> None:
        self.fingerprints: list[Fingerprint] = []
        self.originals: list[int] = []
        """For each picture, the place of the first in its group."""
        self._blank: list[bool] = []
        self._firsts = defaultdict[str, deque[tuple[int, bytes]]](lambda: deque(maxlen=LATEST))

    def add(self, view: Pixels, label: str) -> None:
        small = np.asarray(Image.fromarray(view).resize((SIDE, SIDE), Image.Resampling.HAMMING))
        place, firsts = len(self.originals), self._firsts[label]
        others = np.frombuffer(b"".join(pixels for _, pixels in firsts), np.uint8)
        apart = ((others.reshape(-1, small.size) - small.ravel().astype(np.float32)) ** 2).mean(1)
        if firsts and apart.min() <= max(NEAR**2 * small.var(axis=(0, 1)).mean(), NOISE**2):
            self.originals.append(firsts[int(apart.argmin())][0])
        else:
            self.originals.append(place)
            firsts.append((place, small.tobytes()))
        self._blank.append(is_blank(view))
        exact = int.from_bytes(hashlib.sha256(view.data).digest()[:8], "little", signed=True)
        self.fingerprints.append(Fingerprint(exact, _sketch_of(view)))

    def blank_outliers(self, labels: Sequence[str]) -> NDArray[np.bool_]:
        """Whether each is a blank frame in a class of mostly other pictures, and so a mishap."""
        kinds = list(zip(labels, self._blank, strict=True))
        count = Counter(kinds)
        return np.array([blank and count[at, True] < count[at, False] for at, blank in kinds], bool)


def exact_duplicates(
    hashes: Hashes, labels: Sequence[int], taught: NDArray[np.int64]
) -> NDArray[np.bool_]:
    """Whether each is the very picture of one before it, or of one taught, in the same class.

    `taught` has a row for each picture: its class's number and its `Fingerprint`.
    """
    met = set(map(tuple, taught[np.isin(taught[:, 1], hashes[:, 0]), :2].tolist()))
    found = []
    for picture in zip(labels, hashes[:, 0].tolist(), strict=True):
        found.append(picture in met)
        met.add(picture)
    return np.array(found, bool)


def near_duplicates(
    hashes: Hashes, labels: Sequence[int], taught: NDArray[np.int64]
) -> NDArray[np.bool_]:
    """Whether each seems to be a resized or recompressed copy of one that its class was taught."""
    found, classes = np.zeros(len(labels), bool), np.array(labels)
    for label in np.intersect1d(classes, taught[:, 0]):
        places = np.flatnonzero(classes == label)
        earlier, given = taught[taught[:, 0] == label, 2], hashes[places, 1]
        for place, sketch in zip(places, given, strict=True):
            alike = _count_near(earlier, sketch)
            found[place] = alike and alike + _count_near(given, sketch) <= MOST_DUPLICATES
    return found


def _sketch_of(view: Pixels) -> int:
    small = Image.fromarray(view).resize((SKETCH_SIDE, SKETCH_SIDE), Image.Resampling.BILINEAR)
    values = np.ravel(np.asarray(small) @ TO_YCBCR.T)
    sums = np.rint(SIGNS @ values / SKETCH_SIDE).astype(np.int64)
    return int(np.bitwise_or.reduce(sums % LEVELS << SHIFTS))


def _count_near(sketches: NDArray[np.int64], sketch: np.int64) -> int:
    differences = ((sketches[:, None] >> SHIFTS) - (sketch >> SHIFTS)) % LEVELS
    apart = np.minimum(differences, LEVELS - differences)  # the sums wrap round
    return int(((apart**2).mean(axis=1) <= MOST_LEVELS_APART**2).sum())


log = logging.getLogger(__name__)


class CheckedImages(NamedTuple):
    readable: LabelledImages
    """With the others as skipped."""
    hashes: Hashes
    originals: list[int]
    """For each image, the place of the first of its near copies."""
    blank_outliers: NDArray[np.bool_]
    """Whether each is a blank frame among proper photos."""

    def only(self, wanted: NDArray[np.bool_]) -> "CheckedImages":
        kept, firsts = np.flatnonzero(wanted).tolist(), dict[int, int]()
        images, labels = self.readable.images, self.readable.labels
        return CheckedImages(
            replace(
                self.readable,
                images=[images[at] for at in kept],
                labels=[labels[at] for at in kept],
            ),
            self.hashes[kept],
            [firsts.setdefault(self.originals[at], place) for place, at in enumerate(kept)],
            self.blank_outliers[kept],
        )


def check_images(
    given: LabelledImages, reader: Reader, progress: OnProgress, *, strict: bool, every_class: bool
) -> CheckedImages:
    unreadable, sorter = dict[int, Skipped](), Sorter()
    for done, view in enumerate(reader.test_views(given.images, unreadable), 1):
        place = done + len(unreadable) - 1
        sorter.add(view, given.labels[place])
        progress(CHECKING, place + 1, len(given.images))
    kept = [place for place in range(len(given.images)) if place not in unreadable]
    readable = LabelledImages(
        images=[given.images[at] for at in kept],
        labels=[given.labels[at] for at in kept],
        skipped=[*unreadable.values(), *given.skipped],
    )
    if every_class and kept:
        _require_every_class(given, readable, unreadable)
    report_skipped(readable.skipped, len(kept) + len(readable.skipped), strict=strict)
    hashes = np.array(sorter.fingerprints, np.int64)
    return CheckedImages(readable, hashes, sorter.originals, sorter.blank_outliers(readable.labels))


def _require_every_class(
    given: LabelledImages, readable: LabelledImages, unreadable: dict[int, Skipped]
) -> None:
    """A task that ends well tells its user that the photos may be deleted."""
    left = set(readable.labels)
    for place, each in unreadable.items():
        if (label := given.labels[place]) not in left:
            raise EverlearnError(
                f"No image of the class {label!r} can be read, so nothing was learned. "
                f"{each.path or 'The first'}: {each.reason}. Replace them, or remove the class."
            )


def report_skipped(skipped: Sequence[Skipped], images: int, *, strict: bool) -> None:
    """Warn of each, and fail if that is all of them or, if strict, any."""
    if len(skipped) == images:
        raise EverlearnError(
            f"There are no images that can be read among {images} file(s); "
            f"{skipped[0].path or 'the first'}: {skipped[0].reason}. Check the data."
        )
    for each in skipped:
        log.warning("Skipped %s: %s.", each.path or "an image", each.reason)
    if strict and skipped:
        raise EverlearnError(
            f"{len(skipped)} of {images} images cannot be used, such as "
            f"{skipped[0].path or 'one in memory'}: {skipped[0].reason}. "
            "Replace or remove them, or leave out --strict."
        )
    if skipped:
        log.warning("Skipped %d of %d images.", len(skipped), images)
