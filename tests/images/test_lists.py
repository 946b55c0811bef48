"""Lists as people really save them are read rightly, or refused with the cause."""

import pytest
from helpers.folders import found, touch

from everlearn import EverlearnError
from everlearn.images.find import find_labelled


def read(folder, text, name="list.csv"):
    (folder / name).write_text(text, "utf-8")
    return found(folder, folder / name)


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
