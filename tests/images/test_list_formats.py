"""The kinds of list file, and their encodings."""

import csv
import io
import itertools
import random
import zipfile

import pytest
from helpers.folders import found, touch

from everlearn import EverlearnError, names
from everlearn.images import list_formats
from everlearn.images.find import find_labelled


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
        ("Column1,Column2\na/1.jpg,007\nb 2.PNG,é", "utf-8"),
        ("path,label\na/1.jpg,007\npath,label\nb 2.PNG,é", "utf-8"),
        ("a/1.jpg 007\nb 2.PNG  é\n", "utf-8"),
        (
            '{"file_name": "a/1.jpg", "label": "007"}\n{"file_name": "b 2.PNG", "label": "é"}',
            "utf-8",
        ),
        ("filename, 007, é\na/1.jpg, 1, 0\nb 2.PNG, 0, 1", "utf-8"),
        (",file,007,é\n0,a/1.jpg,1.0,0.0\n1,b 2.PNG,0.0,1.0", "utf-8"),
        ("path,label,split,width\na/1.jpg,007,train,9\nb 2.PNG,é,train,9", "utf-8"),
        ("path,label,Box No,passed_test\na/1.jpg,007,4,1\nb 2.PNG,é,5,0", "utf-8"),
        ("a/1.jpg,007\nb 2.PNG,é", "utf-32"),
        (",path,Label,note\n0,a/1.jpg,007,x\n1,b 2.PNG,é,\n", "utf-8"),
    ],
)
def test_lists_as_spreadsheets_save_them(text, encoding, tmp_path):
    (tmp_path / "list.csv").write_bytes(text.encode(encoding))
    assert found(tmp_path, tmp_path / "list.csv") == [("a/1.jpg", "007"), ("b 2.PNG", "é")]
    assert find_labelled(tmp_path / "list.csv").skipped == []


def test_a_fault_in_json_lines_is_named_by_its_line_in_the_file(tmp_path):
    lines = ['{"file_name": "1.jpg", "label": 7}', "", "", '{"file_name": "2.jpg", "label": null}']
    (tmp_path / "metadata.jsonl").write_text("\n".join(lines))
    with pytest.raises(EverlearnError, match="Line 4 of"):
        find_labelled(tmp_path / "metadata.jsonl")


def test_a_code_page_is_named_or_else_assumed_aloud(tmp_path, caplog):
    (path := tmp_path / "list.csv").write_bytes("1.jpg,kočka\n".encode("cp1250"))
    assert (found(tmp_path, path, encoding="cp1250"), caplog.text) == ([("1.jpg", "kočka")], "")
    assert found(tmp_path, path) == [("1.jpg", "koèka")]
    assert "as Windows-1252" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_short_lists_are_never_taken_for_another_encoding(encoding, tmp_path):
    words = ["é", "café", "piña", "Açaí", "½kg", "œuf", "20°C", "+AGE-", "~{x~}", "hääyö", "þýða"]
    words += ["кот", "猫", "사과", "γάτα", "Ã©", "🍎", "żółw"] * (encoding == "utf-8")
    for first, second in itertools.product(words, repeat=2):
        for text in (f"BM.jpg,{first}", f"1.jpg;{first}\r\n2.jpg;{second}\r\n"):
            (tmp_path / "list").write_bytes(text.encode(encoding))
            assert list_formats.read_text(tmp_path / "list", None) == text


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_only_accent_may_come_at_the_end_of_a_long_list(encoding, tmp_path):
    (tmp_path / "list").write_bytes((text := "1.jpg,cat\n" * 50_000 + "2.jpg,é\n").encode(encoding))
    assert list_formats.read_text(tmp_path / "list", None) == text


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("photos.zip", "an archive, so unpack"),
        ("clip.MP4", "a video"),
        ("shop.safetensors", "a model file"),
        ("list.xlsx", "a spreadsheet, so save it as CSV"),
        ("download", "a zip archive"),
        ("project.tm", "a zip archive, so unpack"),
    ],
)
def test_another_kind_of_file_is_named_for_what_it_is(name, cause, tmp_path):
    with zipfile.ZipFile(tmp_path / name, "w") as archive:
        archive.writestr("cat/1.jpg", "x")
    with pytest.raises(EverlearnError, match=cause):
        find_labelled(tmp_path / name)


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
    entries = [(file, rng.choice(words)) for file in rng.sample(files, rng.randint(1, 4))]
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
    monkeypatch.setattr(list_formats, "MOST_BYTES", 5)
    (tmp_path / "list.csv").write_text("1.jpg,cat")
    with pytest.raises(EverlearnError, match="larger than"):
        find_labelled(tmp_path / "list.csv")
