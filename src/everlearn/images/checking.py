"""Checking a task's images before they are used: which can be read, and which are duplicates.

An exact duplicate gives the network the very same pixels. A near duplicate is the same photo
resized or saved again, or another frame of the same burst.
"""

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

Hashes = NDArray[np.int64]
"""[N, 2]: each image's exact hash and its perceptual hash."""
TaughtHashes = NDArray[np.int64]
"""[N, 3]: the number of each taught image's class, and then its `Hashes`."""
Mask = NDArray[np.bool_]
"""[N], one for each image."""

# A frame is blank if all its values lie within this range, as when the lens was covered.
BLANK_RANGE = 16

log = logging.getLogger(__name__)


class CheckedImages(NamedTuple):
    readable: LabelledImages
    """The images that can be read, with the others as skipped."""
    hashes: Hashes
    originals: list[int]
    """For each image, the place of the first of its near duplicates, which may be its own."""
    blank_outliers: Mask
    """Whether each is a blank frame among proper photos, and so a mishap."""

    def only(self, wanted: Mask) -> "CheckedImages":
        kept = np.flatnonzero(wanted).tolist()
        # The first that is kept of each group becomes its original.
        new_originals: dict[int, int] = {}
        for new_place, old_place in enumerate(kept):
            new_originals.setdefault(self.originals[old_place], new_place)
        return CheckedImages(
            self.readable.select(kept),
            self.hashes[kept],
            [new_originals[self.originals[place]] for place in kept],
            self.blank_outliers[kept],
        )


def check_images(
    given: LabelledImages, reader: Reader, progress: OnProgress, *, strict: bool, every_class: bool
) -> CheckedImages:
    """Decode each image once, to hash it or to report it as unreadable.

    With `strict`, any skipped image is an error. With `every_class`, so is a class left with none.
    """
    unreadable: dict[int, Skipped] = {}
    groups = _NearDuplicateGroups()
    places: list[int] = []
    hashes, originals, blank = [], [], []
    for view in reader.test_views(given.images, unreadable):
        place = len(places) + len(unreadable)
        originals.append(groups.original_of(view, given.labels[place], place=len(places)))
        hashes.append((_exact_hash(view), _perceptual_hash(view)))
        blank.append(is_blank(view))
        places.append(place)
        progress(CHECKING, place + 1, len(given.images))

    readable = replace(given.select(places), skipped=[*unreadable.values(), *given.skipped])
    if every_class and places:
        _require_every_class(given, readable, unreadable)
    report_skipped(readable.skipped, len(places) + len(readable.skipped), strict=strict)
    blank_outliers = _blank_outliers(blank, readable.labels)
    return CheckedImages(readable, np.array(hashes, np.int64), originals, blank_outliers)


class NothingReadable(EverlearnError):
    """Its message names only the first of the files."""

    skipped: Sequence[Skipped] = ()


def report_skipped(skipped: Sequence[Skipped], images: int, *, strict: bool) -> None:
    """Warn of each skipped image, and fail if that is all the `images` or, if strict, any."""
    if len(skipped) == images:
        error = NothingReadable(
            f"There are no images that can be read among {images} file(s); "
            f"{skipped[0].path or 'the first'}: {skipped[0].reason}. Check the data."
        )
        error.skipped = skipped
        raise error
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


def _require_every_class(
    given: LabelledImages, readable: LabelledImages, unreadable: dict[int, Skipped]
) -> None:
    """No class may be lost, since a successful task says that its photos may be deleted."""
    readable_classes = set(readable.labels)
    for place, skipped in unreadable.items():
        label = given.labels[place]
        if label not in readable_classes:
            raise EverlearnError(
                f"No image of the class {label!r} can be read, so nothing was learned. "
                f"{skipped.path or 'The first'}: {skipped.reason}. Replace them, or remove the "
                "class."
            )


def is_blank(pixels: Pixels) -> bool:
    return bool(np.ptp(pixels) <= BLANK_RANGE)


def _blank_outliers(blank: Sequence[bool], labels: Sequence[str]) -> Mask:
    """Whether each image is blank in a class where most are not."""
    blank_labels = (label for label, is_one in zip(labels, blank, strict=True) if is_one)
    blanks, images = Counter(blank_labels), Counter(labels)
    in_minority = [blanks[label] < images[label] / 2 for label in labels]
    return np.logical_and(blank, in_minority)


# Near duplicates within a task, told by their thumbnails

THUMBNAIL_SIDE = 12
# Thumbnails are near if they differ by less than this share of their contrast, or by mere noise.
NEAR_SHARE = 0.35
NOISE_LEVELS = 2
# An image is compared with only the latest groups of its class, so that time grows linearly.
MOST_GROUPS = 256


class _Group(NamedTuple):
    original: int
    thumbnail: bytes


class _NearDuplicateGroups:
    """Takes a task's images one by one, and groups those of a class that are nearly the same."""

    def __init__(self) -> None:
        self._by_class = defaultdict[str, deque[_Group]](lambda: deque(maxlen=MOST_GROUPS))

    def original_of(self, view: Pixels, label: str, place: int) -> int:
        """The place of the first image in its group. If it is like no other, it starts one."""
        size = (THUMBNAIL_SIDE, THUMBNAIL_SIDE)
        thumbnail = np.asarray(Image.fromarray(view).resize(size, Image.Resampling.HAMMING))
        groups = self._by_class[label]
        if groups:
            others = np.frombuffer(b"".join(group.thumbnail for group in groups), np.uint8)
            excess = _excess(others.reshape(len(groups), *thumbnail.shape), thumbnail)
            if excess.min() <= 1:
                return groups[int(excess.argmin())].original
        groups.append(_Group(place, thumbnail.tobytes()))
        return place


def _excess(others: Pixels, thumbnail: Pixels) -> NDArray[np.float64]:
    """How much each of the others differs from a thumbnail, where up to 1 is near."""
    errors = ((others - thumbnail.astype(np.float32)) ** 2).mean(axis=3).reshape(len(others), -1)
    # Only what has changed counts, or a fixed background would hide another thing before it.
    changed = (errors > NOISE_LEVELS**2).mean(axis=1)
    contrast = thumbnail.var(axis=(0, 1)).mean()
    allowed = np.maximum(NEAR_SHARE**2 * contrast * changed, NOISE_LEVELS**2)
    return np.asarray(errors.mean(axis=1) / allowed)


# Duplicates of images that were taught before, told by the hashes that a model keeps

MOST_DUPLICATES = 4
"""More images alike than this are frames of one scene, and not duplicates of one photo."""

# A perceptual hash is 16 sums of a thumbnail's values under fixed random signs, each kept to 4
# bits. Two hashes differ as much as their thumbnails do, in levels, wherever in the frame that is.
# A hash of the broad pattern would miss a small thing before a fixed camera.
HASH_SIDE = 16
HASH_SUMS = 16
SUM_BITS = 4
SUM_LEVELS = 2**SUM_BITS
SUM_SHIFTS = SUM_BITS * np.arange(HASH_SUMS)
_RANDOM_BYTES = hashlib.shake_128(b"everlearn sketch").digest(HASH_SUMS * 3 * HASH_SIDE**2)
SIGNS = np.where(np.frombuffer(_RANDOM_BYTES, np.uint8).reshape(HASH_SUMS, -1) < 128, -1, 1)
RGB_TO_YCBCR = np.array([[0.3, 0.59, 0.11], [-0.17, -0.33, 0.5], [0.5, -0.42, -0.08]])
# Saving as a JPEG moves a hash by under 1 level, and another thing in 1% of the frame by about 3.
MOST_LEVELS_APART = 1.3


def exact_duplicates(hashes: Hashes, labels: Sequence[int], taught: TaughtHashes) -> Mask:
    """Whether each image is the same as an earlier one of its class, given or taught."""
    exact = hashes[:, 0]
    taught_labels, taught_exact, _ = taught[np.isin(taught[:, 1], exact)].T
    seen = set(zip(taught_labels.tolist(), taught_exact.tolist(), strict=True))
    is_duplicate = []
    for image in zip(labels, exact.tolist(), strict=True):
        is_duplicate.append(image in seen)
        seen.add(image)
    return np.array(is_duplicate, bool)


def near_duplicates(hashes: Hashes, labels: Sequence[int], taught: TaughtHashes) -> Mask:
    """Whether each image seems a resized or recompressed copy of one that its class was taught."""
    taught_labels, _, taught_perceptual = taught.T
    given_labels = np.array(labels)
    is_duplicate = np.zeros(len(labels), bool)
    for label in np.intersect1d(given_labels, taught_labels):
        places = np.flatnonzero(given_labels == label)
        earlier = taught_perceptual[taught_labels == label]
        given = hashes[places, 1]
        for place, perceptual in zip(places, given, strict=True):
            if near_taught := _count_near(earlier, perceptual):
                near_given = _count_near(given, perceptual)
                is_duplicate[place] = near_taught + near_given <= MOST_DUPLICATES
    return is_duplicate


def _exact_hash(view: Pixels) -> int:
    return int.from_bytes(hashlib.sha256(view.data).digest()[:8], "little", signed=True)


def _perceptual_hash(view: Pixels) -> int:
    thumbnail = Image.fromarray(view).resize((HASH_SIDE, HASH_SIDE), Image.Resampling.BILINEAR)
    values = np.ravel(np.asarray(thumbnail) @ RGB_TO_YCBCR.T)
    sums = np.rint(SIGNS @ values / HASH_SIDE).astype(np.int64)
    return int(np.bitwise_or.reduce((sums % SUM_LEVELS) << SUM_SHIFTS))


def _count_near(others: NDArray[np.int64], perceptual: np.int64) -> int:
    """How many of the other perceptual hashes lie near this one."""
    differences = ((others[:, None] >> SUM_SHIFTS) - (perceptual >> SUM_SHIFTS)) % SUM_LEVELS
    apart = np.minimum(differences, SUM_LEVELS - differences)  # the sums wrap round
    return int(((apart**2).mean(axis=1) <= MOST_LEVELS_APART**2).sum())
