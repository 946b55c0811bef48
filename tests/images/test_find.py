"""The forms in which a program may give images and labels."""

import io
from enum import Enum
from pathlib import Path

import numpy as np
import pytest
from helpers.folders import found, touch
from helpers.pictures import picture, seen
from PIL import Image, ImageSequence

from everlearn import EverlearnError, Learner, SettingError
from everlearn.images.find import find_images, find_labelled


def as_tensor(array):
    return pytest.importorskip("torch").from_numpy(array)


def test_images_and_labels_apart_or_as_a_pair():
    images, labels = np.zeros((2, 4, 4, 3), np.uint8), np.array([7, 8])
    assert find_labelled(images, labels).labels == find_labelled((images, labels)).labels
    assert find_labelled(images, labels).labels == ["7", "8"]
    assert find_labelled(images, "ab").labels == ["ab", "ab"]


def test_images_and_labels_as_tensors():
    torch = pytest.importorskip("torch")
    assert find_labelled(torch.zeros(2, 3, 8, 8), torch.tensor([7, 8])).labels == ["7", "8"]
    assert find_labelled(np.zeros((4, 4, 3), np.uint8), torch.tensor(3)).labels == ["3"]
    row = np.arange(100, dtype=np.uint8)
    assert find_images(torch.from_numpy(row)) == [row.tobytes()]


@pytest.mark.parametrize(
    "data",
    [
        (["a.jpg"], ["a", "b"]),
        ([], []),
        (["a.jpg"], [None]),
        ["a.jpg", "b.jpg"],
        [["a.jpg"] * 3, ["b.jpg"] * 3],
        (["a.jpg"], [" "]),
    ],
)
def test_wrong_pairs_are_refused(data):
    with pytest.raises(SettingError):
        find_labelled(data)


def test_one_image_many_images_and_folders(tmp_path):
    touch(tmp_path, "b/1.jpg", "a.jpg")
    array = np.zeros((4, 4, 3), np.uint8)
    assert find_images(tmp_path) == [tmp_path / "a.jpg", tmp_path / "b/1.jpg"]
    assert find_images(str(tmp_path / "a.jpg")) == [tmp_path / "a.jpg"]
    assert [len(find_images(images)) for images in (array, np.stack([array] * 5), [])] == [1, 5, 0]


@pytest.mark.parametrize(
    "given",
    [
        lambda a, b: [[(a, "banana"), (b, "avocado")]],
        lambda a, b: [((a, "banana"), (b, "avocado"))],
        lambda a, b: [[[Path(a), "banana"], [Path(b), "avocado"]]],
        lambda a, b: [zip([a, b], ["banana", "avocado"], strict=True)],
        lambda a, b: [((a, b), ("banana", "avocado"))],
        lambda a, b: [{a: "banana", b: "avocado"}],
        lambda a, b: [[a, b], {Path(b).absolute(): "avocado", a: "banana"}],
        lambda a, b: [["banana", "avocado"], ["banana", "avocado"]],
        lambda a, b: [(["banana", "avocado"], ["banana", "avocado"])],
        lambda a, b: [[("banana", "banana"), ("avocado", "avocado")]],
    ],
)
def test_pairs_mappings_and_folders_are_images_with_their_labels(given, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    touch(tmp_path, a := "banana/1.jpg", b := "avocado/2.jpg")
    assert found(tmp_path, *given(a, b)) == [(a, "banana"), (b, "avocado")]


def test_labels_that_cannot_be_matched_with_images_are_refused():
    with pytest.raises(SettingError, match=r"no key for b\.jpg"):
        find_labelled(["a.jpg", "b.jpg"], {"a.jpg": "x"})
    with pytest.raises(SettingError, match="no order"):
        find_labelled(["a.jpg", "b.jpg"], {"x", "y"})
    with pytest.raises(EverlearnError, match="two labels"):
        find_labelled(["a.jpg", "a.jpg"], ["x", "y"])


@pytest.mark.parametrize("form", [np.asarray, as_tensor, Image.fromarray])
def test_a_frame_that_is_filled_again_is_taken_as_it_was_yielded(form):
    def camera():
        frame = form(buffer := np.zeros((9, 9), np.uint8))  # which each of these forms shares
        for level in range(3):
            buffer[:] = level
            yield frame

    pairs = ((frame, "a") for frame in camera())
    for images in (
        find_images(camera()),
        find_labelled(camera(), "abc").images,
        find_labelled(pairs).images,
    ):
        assert [seen(image).max() for image in images] == [0, 1, 2]


def test_the_frames_of_an_animation_are_each_taken():
    first, *others = (Image.new("L", (9, 9), level) for level in (10, 20, 30))
    first.save(file := io.BytesIO(), "TIFF", save_all=True, append_images=others)
    frames = find_images(ImageSequence.Iterator(Image.open(file)))
    assert [seen(frame).max() for frame in frames] == [10, 20, 30]


@pytest.mark.parametrize(("kind", "value"), [(str, "ok"), (int, 7), (object, "ok")])
def test_an_enum_stands_for_its_value(kind, value, backbone):
    label = Enum("State", {"FINE": value}, type=None if kind is object else kind).FINE
    (learner := Learner(backbone)).learn([picture(9, 9)], label)
    learner.learn([(picture(8, 9), label), (picture(7, 9), label)])
    assert learner.classes == [learner.predict(picture(9, 9), among=label)[0].label] == [str(value)]
