"""Which of a task's images can be read, and which are duplicates."""

import numpy as np
from helpers.pictures import scenes, thumbnails

from everlearn.images.checking import check_images, exact_duplicates, near_duplicates
from everlearn.images.reader import Reader
from everlearn.images.sources import LabelledImages
from everlearn.images.views import Views
from everlearn.results import no_progress

PHOTOS, _ = scenes([0], 3)
BLANK = np.zeros((9, 9, 3), np.uint8)


def checked(images, labels):
    given, reader = LabelledImages(images, list(labels)), Reader(Views(), 56, threads=1)
    return check_images(given, reader, no_progress, strict=False, every_class=True)


def test_near_duplicates_of_one_class_point_at_the_first_that_is_kept():
    first, second, _ = PHOTOS
    result = checked([b"junk", first, second, *thumbnails([first]), first, first], "aaaaab")
    assert len(result.readable.skipped) == 1
    assert result.originals == [0, 1, 0, 0, 4]
    assert result.only(np.arange(5) > 0).originals == [0, 1, 1, 3]


def test_a_blank_frame_is_an_outlier_only_among_proper_photos():
    result = checked([*PHOTOS[:2], BLANK, PHOTOS[2], BLANK], "aaabb")
    assert result.blank_outliers.tolist() == [False, False, True, False, False]


def test_duplicates_of_a_taught_image_count_only_in_its_class():
    first, second, _ = PHOTOS
    taught = np.column_stack([[0], checked([first], "a").hashes])
    hashes = checked([first, *thumbnails([first]), second, second, first], "aaaab").hashes
    labels = [0, 0, 0, 0, 1]
    assert exact_duplicates(hashes, labels, taught).tolist() == [True, False, False, True, False]
    assert near_duplicates(hashes, labels, taught).tolist() == [True, True, False, False, False]


def test_another_thing_before_a_fixed_background_is_no_duplicate():
    frames = np.full((3, 192, 192, 3), 255, np.uint8)
    frames[:, 64:128, :64] = PHOTOS[0], PHOTOS[1], PHOTOS[0] + 1
    assert checked(list(frames), "aaa").originals == [0, 1, 0]
