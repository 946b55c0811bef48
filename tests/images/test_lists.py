"""Lists as people really save them are read rightly, or refused with the cause."""

import csv
import io
import itertools
import random
import zipfile

import pytest
from helpers.pictures import found, touch

from everlearn import EverlearnError, names
from everlearn.images import list_formats
from everlearn.images.find import find_labelled


def read(folder, text, name="list.csv"):
    (folder / name).write_text(text, "utf-8")
    return found(folder, folder / name)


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


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "not a list"),
        (b"1.jpg\n2.jpg\n", "Line 1"),
        (b"path;kind;note\n1.jpg;cat;x\n", "Line 2.*which column"),
        (b",path\n0,1.jpg\n1,2.jpg\n", "which column"),
        (b"path,animal,notes\n1.jpg,,blurry\n", "which column"),
        (b"path,label\n1.jpg,cat, black\n", "Line 2"),
        (b'1.jpg,"cat\n2.jpg,dog\n', "Line 2"),
        (b"1.jpg,cat\n2.jpg,\n", "Line 2"),
        (b"1.jpg,\n2.jpg,cat\n", "Line 1"),
        (b"1.jpg,cat\n2.jpg,cat,dog\n", "Line 2"),
        (b"1.jpg,cat\n2.jpg,cat\ndog,3.jpg\n", "Line 3"),
        (b"filepaths,labels,data set\n1.jpg,a,train\n2.jpg,a,test\n", "'data set'.*splits"),
        (b"name,label,is_valid\n1.jpg,a,False\n2.jpg,a,True\n", "'is_valid'.*splits"),
        (b"path,label,Usage\n1.jpg,a,Training\n2.jpg,a,PublicTest\n", "'Usage'.*splits"),
        (b"path,label,partition\n1.jpg,a,0\n2.jpg,a,2\n", "'partition'.*splits"),
        (b"1.jpg,train\n2.jpg,val\n", "column 2.*splits"),
        (b"1.jpg,cat\n./1.jpg,dog\n", "two labels, 'cat' and 'dog'"),
        (b"image,weight\n1.jpg,120\n2.jpg,95\n", "'weight'.*head it `label`"),
        (b"image,ripeness\n1.jpg,0.31\n2.jpg,0.7\n3.jpg,0.25\n", "'ripeness'"),
        (b"file_name,caption\n1.jpg,a cat\n", "'caption'"),
        (b"".join(b"%d.jpg,there are %d cats on a mat\n" % (n, n) for n in range(3)), "column 2"),
        (b"filename,class,xmin,ymin,xmax,ymax\n1.jpg,cat,5,2,9,4\n", "'xmin'.*box"),
        (b"path,label,x,y,w,h\n1.jpg,cat,5,2,3,4\n", "'x'.*box"),
        (b"path,label,bbox_x\n1.jpg,cat,5\n", "'bbox_x'.*box"),
        (b"filename,cat,dog\n1.jpg,1,0\n2.jpg,1,1\n", "Line 3 .* marks 'cat' and 'dog'"),
        (b"filename,cat,dog\n1.jpg,0,0\n", "Line 2 .* marks no column"),
        (b"id,label\nleaf_1,cat\n", "Nothing like 'leaf_1' is in"),
        (b'{"images": [{"file_name": "1.jpg"}]}', "JSON.*Save it as a CSV"),
        (b"1.jpg 0 1 0\n2.jpg 1 0 0\n", "which column"),
        (b"file,is_train,is_test\n1.jpg,1,0\n2.jpg,0,1\n", "'is_train'.*splits"),
        (b"path,label,set\n1.jpg,a,train\n2.jpg,a,test\n3.jpg,a,unassigned", "'set'.*splits"),
        (b"path,label,xtl,ytl\n1.jpg,cat,5,7\n", "'xtl'.*box"),
        (b"path,label\n1.jpg,4.00638E+12\n", "Line 2 .* spreadsheet"),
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


def test_a_column_of_masks_is_no_column_of_labels(tmp_path):
    touch(tmp_path, "images/1.jpg", "images/2.jpg", "masks/1.png", "masks/2.png", "1.xml", "2.xml")
    for text in (
        "image,mask\nimages/1.jpg,masks/1.png\nimages/2.jpg,masks/2.png",
        "image,label\nimages/1.jpg,gone/1.png\nimages/2.jpg,gone/2.png",
        "image,annotation\nimages/1.jpg,8.xml\nimages/2.jpg,9.xml",
        "images/1.jpg,masks/1\nimages/2.jpg,masks/2",
        "image,annotation\nimages/1.jpg,1.xml\nimages/2.jpg,2.xml",
        "images/1.jpg,gone/1.npy\nimages/2.jpg,gone/2.npy",
    ):
        with pytest.raises(EverlearnError, match="names of files"):
            read(tmp_path, text)


@pytest.mark.parametrize("name", ["\u00e9t\u00e9/\u00e0.jpg", "e\u0301te\u0301/a\u0300.JPG"])
def test_a_list_finds_a_path_as_any_system_spells_it(name, tmp_path):
    touch(tmp_path, stored := "\u00e9t\u00e9/a\u0300.jpg")
    assert read(tmp_path, f"a\xa0.jpg,{name}") == [(stored, "a .jpg")]


@pytest.mark.parametrize(
    ("text", "missing"),
    [
        ("leaf_001,cat\nleaf_002,cat\n3.jpg,dog", ["leaf_001", "leaf_002"]),
        ("Week 3\nfirst leaf,dog\n3.jpg,dog\nlast leaf,cat", ["first leaf", "last leaf"]),
        ("3.jpg,dog\n4.jpg,Unlabeled", ["4.jpg"]),
        ("scans/img1,cat\n3.jpg,dog", ["scans/img1"]),
    ],
)
def test_a_row_whose_file_is_missing_never_passes_for_a_title(text, missing, tmp_path):
    assert read(tmp_path, text) == [("3.jpg", "dog")]
    skipped = find_labelled(tmp_path / "list.csv").skipped
    assert [each.path for each in skipped] == [str(tmp_path / name) for name in missing]


@pytest.mark.parametrize("folder", ["", "train/", "train_images/", "images/", "train/train/"])
@pytest.mark.parametrize("text", ["id,label\n1,2\n2,1", "label,id\n2,1\n1,2", "1.jpg,2\n2.png,1"])
def test_images_are_found_by_their_ids_in_a_folder_named_after_the_list(folder, text, tmp_path):
    touch(tmp_path, f"{folder}1.jpg", f"{folder}2.png", "test_images/1.jpg", "train_masks/1.png")
    assert read(tmp_path, text, "train.csv") == [(f"{folder}1.jpg", "2"), (f"{folder}2.png", "1")]


@pytest.mark.parametrize(
    ("files", "cause"),
    [(["a.jpg", "a.png"], "may mean"), (["train/a.jpg", "images/a.jpg"], "both")],
)
def test_an_id_that_fits_two_files_is_refused(files, cause, tmp_path):
    touch(tmp_path, *files)
    with pytest.raises(EverlearnError, match=cause):
        read(tmp_path, "id,label\na,cat", "train.csv")


@pytest.mark.parametrize(
    ("text", "entries"),
    [
        ("No,id,label\n1,2,a\n2,1,b", [("2.jpg", "a"), ("1.jpg", "b")]),
        ("target,id\n1,2\n2,1", [("2.jpg", "1"), ("1.jpg", "2")]),
        ("image,kind\n1.jpg,a", [("1.jpg", "a")]),
        (
            "image,label\n1,toy train\n2,covid test",
            [("1.jpg", "toy train"), ("2.jpg", "covid test")],
        ),
        ("1.jpg big cat\n2.jpg dog", [("1.jpg", "big cat"), ("2.jpg", "dog")]),
        ("file,box,bottle\n1.jpg,1,0\n2.jpg,0,1", [("1.jpg", "box"), ("2.jpg", "bottle")]),
        ("file,valid\n1.jpg,yes\n2.jpg,no", [("1.jpg", "yes"), ("2.jpg", "no")]),
        ("id,label\n1,a\n9,b", [("1.jpg", "a"), ("9", "b")]),  # so that a task fails without b
    ],
)
def test_headings_and_numbers_are_not_taken_for_what_they_resemble(text, entries, tmp_path):
    touch(tmp_path, "1.jpg", "2.jpg", "image.jpg")
    assert read(tmp_path, text) == entries


def test_two_columns_that_could_both_name_the_images_are_refused(tmp_path):
    touch(tmp_path, "1.jpg", "2.jpg")
    with pytest.raises(EverlearnError, match="could both name"):
        read(tmp_path, "1,2\n2,1")


@pytest.mark.parametrize("heading", ["sku", "product", "label"])
def test_a_catalogue_with_one_image_a_class_is_read(heading, tmp_path):
    entries = [(f"{number}.jpg", f"40{number}") for number in range(9)]
    assert read(tmp_path, "\n".join(map(",".join, [("image", heading), *entries]))) == entries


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
