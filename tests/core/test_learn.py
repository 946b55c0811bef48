"""Learning a task: each photo counts once, look-alikes are reported, and broken results refused."""

import json
from dataclasses import replace

import numpy as np
import pytest
from helpers.faults import files_left
from helpers.marks import needs_torch
from helpers.models import contents, write_backbone
from helpers.pictures import picture, scenes, thumbnails, tinted
from PIL import Image
from safetensors.numpy import load_file

from everlearn import EverlearnError, Learner
from everlearn.methods import frozen

TASK = tinted([1, 2], 8)


IMAGES, LABELS = scenes(range(3), 10)


@pytest.fixture
def learner(backbone):
    learner = Learner(backbone)
    learner.learn(IMAGES, LABELS)
    return learner


def test_copies_in_one_task_are_left_out(backbone, learner):
    twice = Learner(backbone)
    report = twice.learn(IMAGES * 2, LABELS * 2)
    assert (report.images, report.repeats) == (30, 30)
    assert twice.predict(IMAGES) == learner.predict(IMAGES)


def test_thumbnails_are_held_out_with_their_photos(backbone, tensors_of):
    learner, labels = Learner(backbone), ["a", "b"] * 15  # which nothing but a copy gives away
    report = learner.learn(IMAGES + thumbnails(IMAGES), labels * 2)
    assert report.held_out_images == 30
    assert report.held_out_accuracy < 0.75
    assert tensors_of(learner)["fitted.head.counts"].tolist() == [15, 15]


def test_later_thumbnails_hardly_count_and_are_not_held_out(learner, tensors_of):
    assert learner.learn(thumbnails(IMAGES), LABELS).held_out_images == 0
    assert tensors_of(learner)["fitted.head.counts"].tolist() == pytest.approx([11] * 3)


def test_a_small_change_before_a_fixed_camera_makes_a_new_photo(backbone, tensors_of):
    background, things = picture(224, 224), scenes([0, 1, 2, 4, 5, 6, 7, 8, 9, 10], 1)[0]
    learner = Learner(backbone)
    for thing in things:
        background.paste(Image.fromarray(thing).resize((24, 24)), (150, 60))
        learner.learn(background, "shelf")
    assert tensors_of(learner)["fitted.head.counts"].tolist() == [len(things)]


def test_a_folder_that_has_grown_teaches_only_what_is_new(learner):
    more, labels = scenes([1], 3, seed=1)
    report = learner.learn(IMAGES + more, LABELS + labels)
    assert (report.task, report.images, report.repeats) == (2, 3, 30)


def test_a_photo_under_another_label_is_no_repeat(learner):
    assert learner.learn(IMAGES[:2], "other").images == 2


@needs_torch
def test_a_method_without_statistics_learns_a_repeat(backbone):
    learner = Learner(backbone, method="cps")
    for _ in range(2):
        assert learner.learn(tinted([1, 2], 2), epochs=1).images == 4
    assert learner._loaded.model.parts == []


def test_a_task_of_repeats_leaves_the_file_and_its_undo_copy_alone(model, photos, run):
    assert run("learn", model, photos / "second")[0] == 0
    before = contents(model)
    assert "nothing new" in run("learn", model, photos / "first")[1]
    report = json.loads(run("learn", model, photos / "second", "--json")[1])
    assert (report["task"], report["images"], report["repeats"]) == (2, 0, 16)
    learner = Learner.load(model)
    learner.learn(photos / "first", save_to=model)
    assert contents(model) == before
    assert (learner.undo(), learner.classes) == ("learning task 2", ["green", "red"])


def test_hashes_go_with_their_class(learner, tmp_path):
    def new_in_each():
        found = []
        for at, name in enumerate("012"):
            copy = Learner.load(path)
            found.append(copy.learn(IMAGES[10 * at : 10 * at + 10], name).images)
        return found

    learner.save(path := tmp_path / "model")
    hashes = load_file(path)["parts.hashes"]
    learner.forget("0")  # which gives the others new numbers
    learner.save(path)
    assert new_in_each() == [10, 0, 0]
    learner.undo()
    learner.save(path)
    assert new_in_each() == [0, 0, 0]
    learner.forget("1", purge=True)
    learner.save(path)
    assert new_in_each() == [0, 10, 0]
    left = [[each.tobytes() in path.read_bytes() for each in row] for row in hashes]
    assert left == [[label != "1"] * 2 for label in LABELS]


def test_hashes_follow_a_new_name_and_go_with_an_undone_task(learner):
    learner.rename("1", "one")
    assert learner.learn(IMAGES[10:20], "one").images == 0
    for _ in range(2):
        assert learner.learn(scenes([5], 3)).images == 3
        learner.undo()


def test_the_commands_keep_hashes_in_step_too(model, photos, run):
    assert run("forget", model, "green")[0] == 0
    report = json.loads(run("learn", model, photos / "first", "--json")[1])
    assert (report["new_classes"], report["images"], report["repeats"]) == (["green"], 8, 8)


def test_a_photo_taught_under_a_second_name_is_pointed_out(backbone, caplog):
    learner, (images, labels) = Learner(backbone), tinted([1, 2], 3)
    learner.learn(images, labels)
    learner.learn(images[:2], "other")
    assert "2 image(s) of 'other' were taught as '1' before" in caplog.text


def test_a_loss_that_is_not_finite_stops_the_task_whatever_its_gradient(cps_model, monkeypatch):
    from everlearn.train.heads import LinearHead

    loss, before = LinearHead.loss, cps_model.read_bytes()
    monkeypatch.setattr(LinearHead, "loss", lambda *given: loss(*given) + float("inf"))
    with pytest.raises(EverlearnError, match="not finite"):
        Learner.load(cps_model).learn(TASK, save_to=cps_model)
    assert (cps_model.read_bytes(), files_left(cps_model.parent)) == (before, [cps_model.name])


def test_statistics_that_overflow_are_never_adopted(weights, tmp_path):
    huge = write_backbone(tmp_path, weights | {"norm.weight": weights["norm.weight"] * 1e25})
    learner = Learner(huge, method="slda")
    with pytest.raises(EverlearnError, match="not finite"):
        learner.learn(TASK)
    assert learner.classes == []


def test_a_state_that_would_not_open_is_never_saved(model, monkeypatch):
    def with_a_stray_array(*given, usual=frozen.TaskFeatures.result):
        return replace(usual(*given), arrays={"stray": np.zeros(1, np.float32)})

    learner, before = Learner.load(model), model.read_bytes()
    monkeypatch.setattr(frozen.TaskFeatures, "result", with_a_stray_array)
    with pytest.raises(EverlearnError, match="would not open"):
        learner.learn(tinted([0], 2), save_to=model)
    assert (model.read_bytes(), learner.classes) == (before, ["green", "red"])


@pytest.mark.parametrize("count", [1, 16])
def test_a_class_like_an_old_one_is_named_with_it(backbone, count, caplog):
    learner = Learner(backbone)
    learner.learn(tinted(range(3), 12))
    assert learner.learn(tinted([9], count)).confusions == []
    images, _ = tinted([1], count, seed=1, spread=10 if count > 1 else 0)
    [confusion] = learner.learn(images, ["twin"] * count).confusions
    assert (confusion.label, confusion.taken_for) == ("twin", "1")
    assert "'twin' is hard to tell from '1'" in caplog.text
