"""Folders as people really keep them are read rightly, or refused with the cause."""

import json
import re
import shlex

import pytest
from helpers.folders import found, touch
from helpers.pictures import write_colours

from everlearn import EverlearnError, Learner
from everlearn.images.find import find_labelled


def skipped(root, *given):
    return [each.path.removeprefix(f"{root}/") for each in find_labelled(root, *given).skipped]


def test_class_folders(tmp_path, caplog):
    touch(tmp_path, "b/2.jpg", "b/deep/1.jpg", "cafe\u0301/1.png", "empty/.hidden", "order.txt")
    touch(tmp_path, "b/._2.jpg", "b/Thumbs.db", "__MACOSX/b/2.jpg", ".git/config")
    touch(tmp_path, "b/.ipynb_checkpoints/2-checkpoint.jpg", "b/.trashed-17-3.jpg")
    (tmp_path / "b" / "loop").symlink_to(tmp_path)
    assert found(tmp_path, tmp_path) == [
        ("b/2.jpg", "b"),
        ("b/deep/1.jpg", "b"),
        ("cafe\u0301/1.png", "caf\u00e9"),
    ]
    assert skipped(tmp_path) == []
    assert "empty class folders: empty" in caplog.text


def photos_in(folders):
    return [f"{folder}/1.jpg" for folder in folders.split()]


@pytest.mark.parametrize(
    ("folders", "cause"),
    [
        ("", "no images"),
        (".", "class folders.*--label"),
        ("train/a test/a", "splits"),
        ("Training val annotations", "splits"),
        ("seg_train/a seg_train/b seg_test/a seg_test/b", "splits"),
        ("test/a", "splits"),
        ("train_images test_images", r"splits \(test_images, train_images\)"),
        ("train2017 val2017", "splits"),
        ("TrainingSet TestData", "splits"),
        ("train test1", "splits"),
        ("train_v2 public_test", "splits"),
        ("cat/train cat/test dog/train dog/test", "'test' and 'train'"),
    ],
)
def test_folders_that_are_not_classes_are_refused(folders, cause, tmp_path):
    touch(tmp_path, *photos_in(folders))
    with pytest.raises(EverlearnError, match=cause):
        find_labelled(tmp_path)


@pytest.mark.parametrize(
    ("folders", "inner"),
    [
        ("week1/day week1/night", "day night"),
        ("monday/apple monday/pear tuesday/apple tuesday/pear", "apple pear"),
        ("apple/monday apple/tuesday pear/monday pear/tuesday", "monday tuesday"),
        ("Montag/Apfel Montag/Birne Dienstag/Apfel", "Apfel Birne"),
        ("dataset/open dataset/shut train", "open shut"),
        ("week1/apple", "apple"),
        ("week1/apple week2/pear", "apple pear"),
        ("week1/apple week1/pear week2/kiwi kiwis", "apple kiwi pear"),
        ("week1/apple week1/fig apple kiwi lime", "apple fig"),
        ("2026-03-01/apple 2026-03-08/apple", "apple"),
        ("2026-03-01/apple 2026-03-01/fig kiwi lime", "apple fig"),
        ("task1/0 task1/1 task2/2 task2/3", "0 1 2 3"),
        ("week1 week1/apple week1/pear week1/fig", "apple fig pear"),
        ("Garbage/Garbage/glass Garbage/Garbage/metal", "glass metal"),
        ("a/images/apple a/images/fig b/images/apple", "apple fig"),
        ("shop/2026-03-01/apple shop/2026-03-08/fig", "apple fig"),
        ("covid/images covid/masks normal/images normal/masks", "images masks"),
    ],
)
def test_a_folder_that_could_mean_two_things_gets_the_data_for_each(folders, inner, tmp_path):
    touch(tmp_path, *photos_in(folders))
    with pytest.raises(EverlearnError, match="two things") as raised:
        find_labelled(tmp_path)
    readings = re.findall(r"give '(.*?)' as the data", str(raised.value))
    outer = {folder.split("/")[0] for folder in folders.split()}
    assert [set(find_labelled(at).labels) for at in readings] == [set(inner.split()), outer]


@pytest.mark.parametrize("label", [[], ["--label", "fruit"]])
def test_the_commands_in_the_refusal_run(label, model, run, tmp_path):
    for seed, day in enumerate(["monday", "tuesday"]):
        write_colours(tmp_path / "my photos" / day, ["blue", "yellow"], count=2, seed=seed)
    status, _, noted = run("learn", model, tmp_path / "my photos", "--json", *label)
    assert (status, noted.count("\n")) == (1, 1)
    commands = [shlex.split(line)[1:] for line in re.findall(r"`(everlearn .*?)`", noted)]
    learned = [json.loads(run(*words)[1])["new_classes"] for words in commands]
    assert learned == ([["fruit"]] if label else [["blue", "yellow"], ["monday", "tuesday"]])


def test_a_pattern_reports_what_it_leaves_out(tmp_path, caplog):
    touch(tmp_path, "mon/fig/1.jpg", "mon/2.jpg", "3.jpg", "Unlabeled/batch/4.jpg")
    task = find_labelled(tmp_path / "{any}" / "{class}")
    assert (task.labels, sorted(at.path[-5:] for at in task.skipped)) == (
        ["fig"],
        ["2.jpg", "3.jpg"],
    )
    assert "Unlabeled" in caplog.text


@pytest.mark.parametrize(("folders", "label"), [("a/0 a/1", "x"), ("category/a category/b", "cat")])
def test_a_label_does_not_join_classes_by_a_chance_likeness(folders, label, tmp_path):
    touch(tmp_path, *photos_in(folders))
    with pytest.raises(EverlearnError, match="would all become"):
        find_labelled(tmp_path / folders.split("/")[0], label)


def test_a_pattern_and_a_label_must_agree(tmp_path):
    touch(tmp_path, "a/1.jpg")
    for name, label in (("{class}", "a"), ("{any}", None)):
        with pytest.raises(EverlearnError, match="End the pattern"):
            find_labelled(tmp_path / name, label)
    with pytest.raises(EverlearnError, match="no folder or file"):
        find_labelled(tmp_path / "gone" / "{any}" / "{class}")


@pytest.mark.parametrize(
    "folders",
    [
        "train car",
        "train_station test_tube",
        "valid invalid",
        "photo frame",
        "images",
        "masks gloves",
        "trash recycle unknown other",
        "#8_screw $5_bill",
        "day night",
        "apple/2026-03-01 apple/2026-03-08",
        "apple/2026/03/01 apple/2026/03/08 pear/2026/03",
        "apple/red apple/green pear kiwi",
        "cat/images dog/images",
        "cat/Bilder dog/Bilder",
        "cat/cat dog/dog",
        "dev_board test_board cable",
        "labeled unlabeled no_label",
        "camera/canon laptop phone",
        "apple/12_March_2024 apple/3_April_2024 pear/May_2024 pear/1.6.2024 pear/2024-07",
    ],
)
def test_ordinary_classes_are_never_refused(folders, tmp_path):
    touch(tmp_path, *photos_in(folders))
    assert found(tmp_path, tmp_path) == sorted((at, at.split("/")[0]) for at in photos_in(folders))


@pytest.mark.parametrize("folder", ["images", "part_1", "."])
@pytest.mark.parametrize("label", [None, "all"])
def test_a_list_that_knows_better_than_the_folders_is_named(folder, label, tmp_path):
    touch(tmp_path, f"{folder}/1.jpg", f"{folder}/2.jpg")
    (tmp_path / "metadata.csv").write_text(f"file_name,label\n{folder}/1.jpg,a\n{folder}/2.jpg,b")
    with pytest.raises(EverlearnError, match=r"metadata\.csv"):
        find_labelled(tmp_path, label)


@pytest.mark.parametrize(
    ("folders", "name"),
    [
        ("leaves", "labels.csv"),
        ("shots", "labels.xlsx"),
        ("train", "train/_classes.csv"),
        ("Bilder", "Zuordnung.tsv"),
    ],
)
def test_one_folder_that_comes_with_a_file_of_labels_is_no_class(folders, name, tmp_path):
    touch(tmp_path, name, *photos_in(folders))
    with pytest.raises(EverlearnError, match=name):
        find_labelled(tmp_path)


def test_a_list_that_agrees_with_the_folders_changes_nothing(tmp_path):
    touch(tmp_path, "cat/1.jpg", "cat/3.jpg", "dog/2.jpg")
    (tmp_path / "metadata.csv").write_text("file,photographer\ncat/1.jpg,Ann\ncat/3.jpg,Bo")
    (tmp_path / "list.csv").write_text("cat/1.jpg,0\ndog/2.jpg,1")
    (tmp_path / "prices.csv").write_text("name,price\ncat,3")
    assert find_labelled(tmp_path).labels == ["cat", "cat", "dog"]


def test_images_beside_their_annotations_are_no_class(tmp_path):
    touch(tmp_path, "images/1.jpg", "labels/1.txt")
    with pytest.raises(EverlearnError, match="labels may hold the labels"):
        find_labelled(tmp_path)
    assert find_labelled(tmp_path / "{class}").labels == ["images"]


def test_one_label_is_refused_for_a_folder_of_classes(tmp_path):
    touch(tmp_path, *photos_in("fruit/apple fruit/pear kiwi/day1 kiwi/day2"))
    with pytest.raises(EverlearnError, match="'apple', 'pear'"):
        find_labelled(tmp_path / "fruit", "apple")
    assert find_labelled(tmp_path / "fruit", "Fruit").labels == ["Fruit"] * 2
    assert find_labelled(tmp_path / "kiwi", "x").labels == ["x"] * 2


@pytest.mark.parametrize(
    "name", ["#recycle", "@Recycle", "#snapshot", "Unlabeled", "_unsorted", "To sort", "New folder"]
)
def test_bins_and_unsorted_photos_are_left_out_aloud(name, tmp_path, caplog):
    touch(tmp_path, "cat/1.jpg", f"{name}/2.jpg")
    assert (found(tmp_path, tmp_path), skipped(tmp_path)) == ([("cat/1.jpg", "cat")], [])
    assert name in caplog.text


def test_photos_that_are_not_taught_are_listed_and_fail_strict(backbone, tmp_path):
    write_colours(tmp_path, ["red", "green"], count=2)
    lost = [".22 LR/1.jpg", "loose.jpg", "red/.x.jpg.icloud", "red/.y.jpg", "red/z.DNG"]
    touch(tmp_path, *lost)
    (tmp_path / "unmounted").symlink_to(tmp_path / "nowhere")
    learner = Learner(backbone, method="slda")
    with pytest.raises(EverlearnError, match="6 of 10"):
        learner.learn(tmp_path, strict=True)
    for report in (learner.learn(tmp_path), learner.evaluate(tmp_path)):
        reasons = {each.path.removeprefix(f"{tmp_path}/"): each.reason for each in report.skipped}
        assert (report.images, sorted(reasons)) == (4, [*lost, "unmounted"])
        assert "iCloud" in reasons["red/.x.jpg.icloud"]


@pytest.mark.parametrize("name", ["1.heic", ".1.jpg.icloud", "clip.mp4", ".1.jpg"])
def test_a_class_with_no_readable_image_fails_the_task(name, model, run, tmp_path):
    data = write_colours(tmp_path / "data", ["blue", "yellow"], count=2)
    touch(data, f"kiwi/{name}")
    before = model.read_bytes()
    status, _, noted = run("learn", model, data)
    assert (status, "kiwi" in noted, model.read_bytes()) == (1, True, before)
