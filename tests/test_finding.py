import csv
import io
import random

import numpy as np
import pytest
import torch

from everlearn import EverlearnError, SettingError, names
from everlearn.images import text as list_text
from everlearn.images.find import find_images, find_labelled


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def found(root, data, **options):
    images, labels = find_labelled(data, **options)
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


def test_links_bring_each_folder_once_and_nothing_from_above(tmp_path):
    touch(tmp_path, "data/train/1.jpg", "test/train/2.jpg", "nas/3.jpg", "nas/@eaDir/3.jpg")
    touch(tmp_path, "data/猫 x/.ipynb_checkpoints/4.jpg")
    for name, target in {"a": "nas", "b": "nas", "up": ".", "self": "data/猫 x/self"}.items():
        (tmp_path / "data" / "猫 x" / name).symlink_to(tmp_path / target)
    (tmp_path / "data" / "above").symlink_to(tmp_path)
    assert found(tmp_path / "data", tmp_path / "data") == [
        ("train/1.jpg", "train"),
        ("猫 x/a/3.jpg", "猫 x"),
        ("猫 x/self", "猫 x"),
    ]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ((), "no images"),
        (("a.jpg",), "class folders"),
        (("train/a/1.jpg", "test/a/1.jpg"), "splits"),
        (("Training/1.jpg", "val/1.jpg", "annotations/a.xml"), "splits"),
        ([f"seg_{split}/{name}/1.jpg" for split in ("train", "test") for name in "ab"], "splits"),
        (("test/a/1.jpg",), "splits"),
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
        ("sep=;\r\na\\1.jpg;007\r\nb 2.PNG;é\r\n", "cp1252"),
        ("Survey 12/03/2024,Site A\nPhoto/File,Kind\na/1.jpg,007\nb 2.PNG,é", "utf-8"),
        ("Week 1,,,by Ann\n\nfile.name,label\na/1.jpg,007\nb 2.PNG,é", "utf-8"),
        ("a/1.jpg,007\rb 2.PNG,é", "utf-16-be"),
        (",path,Label,note\n0,a/1.jpg,007,x\n1,b 2.PNG,é,\n", "utf-8"),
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
        (b"path;kind;note\n1.jpg;cat;x\n", "Line 2.*which column"),
        (b",path\n0,1.jpg\n1,2.jpg\n", "which column"),
        (b"path,animal,notes\n1.jpg,,blurry\n", "which column"),
        (b"path,label,site\nx.cr2,cat,a\n2.jpg,cat,a\n", "Line 2 .* must hold"),
        (b"scans/img1,cat\n2.jpg,cat\n", "Line 1 .* must hold"),
        (b"path,label\n1.jpg,cat, black\n", "Line 2"),
        (b'1.jpg,"cat\n2.jpg,dog\n', "Line 2"),
        (b"1.jpg,cat\n2.jpg,\n", "Line 2"),
        (b"1.jpg,\n2.jpg,cat\n", "Line 1"),
        (b"1.jpg,cat\n2.jpg,cat,dog\n", "Line 2"),
        (b"1.jpg,cat\n2.jpg,cat\ndog,3.jpg\n", "Line 3"),
        (b"path,label\nscan.raw,cat\n2.jpg,cat\n", "Line 2"),
        *(
            (f"1.jpg,a\n2.jpg,{name}\n".encode(page), "Line 2.*--encoding")
            for name, page in [("кот", "cp1251"), ("jabłko", "cp1250"), ("りんご", "cp932")]
        ),
    ],
)
def test_doubtful_lists_are_refused_with_the_cause(data, cause, tmp_path):
    (tmp_path / "list.csv").write_bytes(data)
    with pytest.raises(EverlearnError, match=cause):
        find_labelled(tmp_path / "list.csv")


def test_a_code_page_is_named_or_else_assumed_aloud(tmp_path, caplog):
    (path := tmp_path / "list.csv").write_bytes("1.jpg,kočka\n".encode("cp1250"))
    assert (found(tmp_path, path, encoding="cp1250"), caplog.text) == ([("1.jpg", "kočka")], "")
    assert found(tmp_path, path) == [("1.jpg", "koèka")]
    assert "spells a word 'koèka'" in caplog.text


def test_a_list_finds_either_spelling_of_an_accent_and_warns_of_two_labels(tmp_path, caplog):
    touch(tmp_path, "e\u0301.jpg")
    (tmp_path / "list.csv").write_text("a\xa0.jpg,\u00e9.jpg\nb.jpg,\u00e9.jpg\n", "utf-8")
    images, labels = find_labelled(tmp_path / "list.csv")
    assert (images[0].exists(), labels) == (True, ["a .jpg", "b.jpg"])
    assert "a second label" in caplog.text


@pytest.mark.parametrize("seed", range(150))
def test_any_list_that_a_spreadsheet_writes_is_read_back(seed, tmp_path):
    rng = random.Random(seed)
    words = [
        "007",
        "NA",
        "1,5",
        "a;b",
        "x|y",
        'the "best"',
        "crème",
        "=1+1",
        "label",
        "v1.2",
        "a/b",
    ]
    files = ["a.jpg", "my photos/b, c.PNG", "été/d;e.jpeg", "2024/07/f.heic"]
    touch(tmp_path, *files)
    entries = [(rng.choice(files), rng.choice(words)) for _ in range(rng.randint(1, 6))]
    slash, step = rng.choice("/\\"), rng.choice([1, -1])
    rows = [["path", "label"][::step]] * rng.randint(0, 1)
    rows = [["Week 3, aisle 2", ""], []] * rng.randint(0, 1) + rows
    for file, label in entries:
        rows += [[file.replace("/", slash), label][::step]] + [["", ""]] * (rng.random() < 0.2)
    csv.writer(
        text := io.StringIO(),
        delimiter=rng.choice(",;\t"),
        lineterminator=rng.choice(["\n", "\r\n", "\r"]),
        quoting=rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    ).writerows(rows)
    encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"])
    (tmp_path / "list.csv").write_bytes(text.getvalue().encode(encoding))
    assert found(tmp_path, tmp_path / "list.csv") == entries


def test_limits_are_refused_with_their_figure(tmp_path, monkeypatch):
    with pytest.raises(EverlearnError, match="100,000"):
        names.new_among(map(str, range(100_000)), ["known"])
    with pytest.raises(EverlearnError, match="1000 characters"):
        find_labelled(["a.jpg"], ["a" * 1001])
    monkeypatch.setattr(list_text, "MOST_BYTES", 5)
    (tmp_path / "list.csv").write_text("1.jpg,cat")
    with pytest.raises(EverlearnError, match="larger than"):
        find_labelled(tmp_path / "list.csv")


def test_images_and_labels_apart_or_as_a_pair():
    images, labels = np.zeros((2, 4, 4, 3), np.uint8), np.array([7, 8])
    assert find_labelled(images, labels).labels == find_labelled((images, labels)).labels
    assert find_labelled(images, labels).labels == ["7", "8"]
    assert find_labelled(torch.zeros(2, 3, 8, 8), torch.tensor([7, 8])).labels == ["7", "8"]
    assert find_labelled(images, "ab").labels == ["ab", "ab"]
    assert find_labelled(images[0], torch.tensor(3)).labels == ["3"]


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
