"""Each form in which a program may give one image."""

import io

import numpy as np
import pytest
from helpers.image_files import CLEAN, GREY, distance
from helpers.pictures import picture
from PIL import Image

from everlearn import Learner, SettingError
from everlearn.images.find import find_images


def test_all_forms_in_python_agree(tmp_path):
    CLEAN.save(path := tmp_path / "photo.png")
    array, data = np.array(CLEAN), path.read_bytes()
    forms = [
        path,
        str(path),
        data,
        bytearray(data),
        array,
        array / 255,
        np.array(CLEAN.convert("RGBA")),
    ]
    for form in forms:
        [source] = find_images(form)
        assert distance(source) == 0
    assert distance(np.array(GREY), GREY) == distance(np.array(GREY)[..., None], GREY) == 0


def test_tensors_agree_with_arrays_and_doubtful_ones_are_refused():
    torch = pytest.importorskip("torch")
    last = torch.from_numpy(np.array(CLEAN))
    first = last.permute(2, 0, 1)
    for form in (first, last, (first / 255).requires_grad_(), first.half() / 255):
        [source] = find_images(form)
        assert distance(source) == 0
    assert len(find_images(torch.stack([first] * 5))) == 5
    for shape in ((3, 9, 3), (9, 9, 9)):
        with pytest.raises(SettingError, match="RGB"):
            find_images([torch.zeros(shape)])


@pytest.mark.parametrize(
    "image",
    [
        np.full((9, 9, 3), 200.0),
        np.full((9, 9, 3), -0.5),
        np.full((9, 9, 3), np.nan),
        np.zeros((9, 9, 3), int),
        np.zeros((9, 9, 3), np.uint16),
        np.zeros((3, 9, 9), np.uint8),
        None,
        5,
    ],
)
def test_doubtful_images_are_refused_with_the_form_expected(image):
    with pytest.raises(SettingError, match="RGB"):
        find_images([image])


def test_an_open_file_or_a_row_of_bytes_is_read_as_a_file(tmp_path):
    picture(60, 40).save(path := tmp_path / "photo.jpg")
    picture(60, 40).save(buffer := io.BytesIO(), "JPEG")
    row = np.fromfile(path, np.uint8)
    with path.open("rb") as file:
        for form in (file, buffer, row, row[None], row[:, None]):
            assert find_images(form) == find_images([form]) == [path.read_bytes()]
        assert file.read() == path.read_bytes()
    with path.open() as text, pytest.raises(SettingError, match='"rb"'):
        find_images(text)


def test_an_empty_crop_gets_an_error_in_its_place(model):
    frame = np.asarray(picture(60, 40))
    crops = [frame, frame[5:5], frame[:, 70:], frame[5:5] / 255, frame[5:5, :, 0], frame]
    answers = Learner.load(model).predict([*crops, Image.new("RGB", (0, 9))])
    assert [at.label is None for at in answers] == [False, True, True, True, True, False, True]
    assert all("no pixels" in at.error for at in answers if at.label is None)
