"""Walking a folder finds each photo once, and none of what accompanies it."""

from helpers.folders import found, touch

from everlearn.images.find import find_images, find_labelled


def test_links_bring_each_folder_once_and_nothing_from_above(tmp_path):
    touch(
        tmp_path,
        "data/train/1.jpg",
        "data/z/1.jpg",
        "test/train/2.jpg",
        "nas/3.jpg",
        "nas/@eaDir/3.jpg",
    )
    touch(tmp_path, "data/猫 x/.ipynb_checkpoints/4.jpg")
    for name, target in {"a": "nas", "b": "nas", "up": ".", "self": "data/猫 x/self"}.items():
        (tmp_path / "data" / "猫 x" / name).symlink_to(tmp_path / target)
    (tmp_path / "data" / "above").symlink_to(tmp_path)
    assert found(tmp_path / "data", tmp_path / "data") == [
        ("train/1.jpg", "train"),
        ("z/1.jpg", "z"),
        ("猫 x/a/3.jpg", "猫 x"),
        ("猫 x/self", "猫 x"),
    ]


def test_the_files_that_come_with_photos_are_not_counted(tmp_path):
    beside = ["1.AAE", "1.MOV", "1.mp4", "1.JPG.json", "1.xmp", "1.JPG.dop", "IMG_O1.aae", "a.txt"]
    touch(tmp_path / "cat", "1.JPG", "no extension", *beside)
    expected = [tmp_path / "cat" / name for name in ("1.JPG", "no extension")]
    assert find_labelled(tmp_path).images == find_images(tmp_path) == expected
    assert find_labelled(tmp_path).skipped == []
