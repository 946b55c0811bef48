"""The names that are known to be no class."""

import pytest

from everlearn.images import conventions


@pytest.mark.parametrize("name", ["trainImages2017", "train_images_2017", "TRAIN images-2017"])
def test_words_are_found_however_they_are_joined(name):
    assert conventions.words(name) == ["train", "images", "2017"]


@pytest.mark.parametrize(
    ("names", "splits"),
    [
        ("seg_train seg_test cat", "seg_test seg_train"),
        ("val test", "test val"),
        ("train car", ""),
        ("dev_board test_board", ""),
    ],
)
def test_splits_are_names_that_differ_only_in_their_split(names, splits):
    assert conventions.splits_among(names.split()) == splits.split()


def test_unlabeled_is_a_class_only_beside_its_opposite():
    assert conventions.unlabelled_among(["cat", "Unlabeled"]) == {"Unlabeled"}
    assert conventions.unlabelled_among(["labeled", "Unlabeled"]) == set()


def test_a_date_may_be_spread_over_nested_folders():
    assert conventions.date_places(["shop", "2026", "03", "01", "apple"]) == {1, 2, 3}
