"""A photo counts once, however often and at whatever size it is given."""

import json

import numpy as np
import pytest
from helpers.models import contents
from helpers.pictures import picture, scene, scenes, thumbnails, tinted
from PIL import Image
from safetensors.numpy import load_file

from everlearn import EverlearnError, Learner
from everlearn.model.model import HASHES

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
    assert tensors_of(learner)["head.counts"].tolist() == [15, 15]


def test_later_thumbnails_hardly_count_and_are_not_held_out(learner, tensors_of):
    assert learner.learn(thumbnails(IMAGES), LABELS).held_out_images == 0
    assert tensors_of(learner)["head.counts"].tolist() == pytest.approx([11] * 3)


def test_a_small_change_before_a_fixed_camera_makes_a_new_photo(backbone, tensors_of):
    background, things = picture(224, 224), scenes([0, 1, 2, 4, 5, 6, 7, 8, 9, 10], 1)[0]
    learner = Learner(backbone)
    for thing in things:
        background.paste(Image.fromarray(thing).resize((24, 24)), (150, 60))
        learner.learn(background, "shelf")
    assert tensors_of(learner)["head.counts"].tolist() == [len(things)]


def test_a_folder_that_has_grown_teaches_only_what_is_new(learner):
    more, labels = scenes([1], 3, seed=1)
    report = learner.learn(IMAGES + more, LABELS + labels)
    assert (report.task, report.images, report.repeats) == (2, 3, 30)


def test_a_photo_under_another_label_is_no_repeat(learner):
    assert learner.learn(IMAGES[:2], "other").images == 2


def test_a_method_without_statistics_learns_a_repeat(backbone, tensors_of):
    learner = Learner(backbone, method="cps")
    for _ in range(2):
        assert learner.learn(tinted([1, 2], 2), epochs=1).images == 4
    assert HASHES not in tensors_of(learner)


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
    hashes = load_file(path)[HASHES]
    learner.forget("0")  # which gives the others new numbers
    learner.save(path)
    assert new_in_each() == [10, 0, 0]
    learner.undo()
    learner.save(path)
    assert new_in_each() == [0, 0, 0]
    learner.forget("1", purge=True)
    learner.save(path)
    assert new_in_each() == [0, 10, 0]
    left = [[each.tobytes() in path.read_bytes() for each in row[1:]] for row in hashes]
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


def test_calibrating_leaves_out_taught_photos_and_their_thumbnails(learner):
    field, labels = scenes(range(3), 10, seed=1)
    for taught in (IMAGES, thumbnails(IMAGES)):
        with pytest.raises(EverlearnError, match="there are 0, apart from 30 that were taught"):
            learner.calibrate(taught, LABELS)
    mixed = learner.calibrate(IMAGES + thumbnails(IMAGES) + field, LABELS * 2 + labels)
    answers = learner.predict(field)
    learner.undo()
    assert vars(learner.calibrate(field, labels)) == vars(mixed) | {"taught": 0}
    assert (mixed.images, mixed.taught, learner.predict(field)) == (30, 60, answers)


def test_a_fixed_camera_gets_an_estimate_an_unknown_and_a_calibration(backbone):
    def frames(classes, count, seed):
        images = [each for at in classes for each in scene(at, count, seed)]
        return images, [str(at) for at in classes for _ in range(count)]

    def unknown(classes):
        return np.mean([each.unknown for each in learner.predict(frames(classes, 20, 1)[0])])

    learner = Learner(backbone)
    report = learner.learn(frames(range(3), 12, 0))
    assert (report.held_out_accuracy, report.held_out_images) == (1, 36)
    assert (unknown(range(3)) <= 0.1, unknown([7, 8])) == (True, 1)
    report = learner.calibrate(frames(range(3), 10, 2))
    assert (report.images, report.taught) == (30, 0)
    assert (unknown(range(3)) <= 0.1, unknown([7, 8])) == (True, 1)


def test_a_photo_taught_under_a_second_name_is_pointed_out(backbone, caplog):
    learner, (images, labels) = Learner(backbone), tinted([1, 2], 3)
    learner.learn(images, labels)
    learner.learn(images[:2], "other")
    assert "2 image(s) of 'other' were taught as '1' before" in caplog.text


def test_a_command_with_nothing_new_does_not_write_the_file(model, photos, run):
    before = model.stat()
    assert "nothing new" in run("learn", model, photos / "first")[1]
    assert (model.stat().st_ino, model.stat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)
