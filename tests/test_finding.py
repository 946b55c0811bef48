import numpy as np
import pytest

from everlearn import EverlearnError, SettingError
from everlearn.images.find import find_images, find_labelled


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def found(root, data):
    images, labels = find_labelled(data)
    return list(zip((image.relative_to(root).as_posix() for image in images), labels, strict=True))


def test_class_folders(tmp_path, caplog):
    touch(tmp_path, "b/2.jpg", "b/deep/1.jpg", "cafe\u0301/1.png", "empty/.hidden", "loose.jpg")
    touch(tmp_path, "b/._2.jpg", "b/Thumbs.db", "__MACOSX/b/2.jpg", ".git/config", "order.txt")
    (tmp_path / "b" / "loop").symlink_to(tmp_path)
    assert found(tmp_path, tmp_path) == [
        ("b/2.jpg", "b"),
        ("b/deep/1.jpg", "b"),
        ("cafe\u0301/1.png", "caf\u00e9"),
    ]
    assert "empty class folders: empty" in caplog.text
    assert "1 image(s)" in caplog.text


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ((), "no images"),
        (("a.jpg",), "class folders"),
        (("train/a/1.jpg", "test/a/1.jpg"), "splits"),
    ],
)
def test_folders_without_classes_are_refused(files, cause, tmp_path):
    touch(tmp_path, *files)
    with pytest.raises(EverlearnError, match=cause):
        find_labelled(tmp_path)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("a/1.jpg,007\nb 2.PNG,é\n", "utf-8"),
        ("path,label\r\na/1.jpg,007\r\nb 2.PNG,é", "utf-8-sig"),
        ("label\tpath\n007\ta\\1.jpg\né\tb 2.PNG\n", "utf-16"),
        ('Week 1;;\n\nfile;class;\n"a/1.jpg"; 007;\n;;\nb 2.PNG ;"é";\n', "utf-8"),
    ],
)
def test_lists_as_spreadsheets_save_them(text, encoding, tmp_path):
    (tmp_path / "list.csv").write_bytes(text.encode(encoding))
    assert found(tmp_path, tmp_path / "list.csv") == [("a/1.jpg", "007"), ("b 2.PNG", "é")]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "not a list"),
        (b"1.jpg\n2.jpg\n", "Line 1"),
        (b"path;label;note\n1.jpg;cat;x\n", "Line 2.*just"),
        (b"1.jpg,cat\n2.jpg,\n", "Line 2"),
        (b"1.jpg,\n2.jpg,cat\n", "Line 1"),
        (b"1.jpg,cat\n2.jpg,cat,dog\n", "Line 2"),
        (b"1.jpg,cat\n2.jpg,cat\ndog,3.jpg\n", "Line 3"),
        (b"path,label\nscan.raw,cat\n2.jpg,cat\n", "Line 2"),
        (b"1.jpg,caf\xe9\n", "UTF-8"),
    ],
)
def test_doubtful_lists_are_refused_with_the_cause(data, cause, tmp_path):
    (tmp_path / "list.csv").write_bytes(data)
    with pytest.raises(EverlearnError, match=cause):
        find_labelled(tmp_path / "list.csv")


def test_images_and_labels_apart_or_as_a_pair():
    images, labels = np.zeros((2, 4, 4, 3), np.uint8), np.array([7, 8])
    assert find_labelled(images, labels).labels == find_labelled((images, labels)).labels
    assert find_labelled(images, labels).labels == ["7", "8"]


@pytest.mark.parametrize(
    "data",
    [
        (["a.jpg"], ["a", "b"]),
        ([], []),
        (["a.jpg"], [None]),
        ["a.jpg", "b.jpg"],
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
