"""What `Learner` does alike for every method, alone and when threads share it."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
from helpers.marks import torch_case
from helpers.models import same
from helpers.pictures import tinted, write_colours
from PIL import Image

from everlearn import EverlearnError, Learner, SettingError


@pytest.fixture(params=["model", "cps_model"])
def any_model(request):
    """One on ONNX Runtime, and one on torch."""
    return request.getfixturevalue(request.param)


def test_a_score_does_not_depend_on_the_images_form(any_model, photos):
    learner = Learner.load(any_model)
    together = learner.predict(photos / "test")
    for expected in together[::5]:
        with Image.open(expected.path) as image:
            forms = [expected.path, image, np.asarray(image)]
            for each in learner.predict(forms) + learner.predict(expected.path):
                assert (each.label, each.score) == (
                    expected.label,
                    pytest.approx(expected.score, abs=1e-5),
                )


def test_numpys_whole_numbers_serve_and_booleans_do_not(backbone, photos, tmp_path):
    learner = Learner(backbone, size=np.int64(16))
    with pytest.raises(EverlearnError, match="whole number"):
        learner.learn(photos / "first", seed=True)
    learner.learn(photos / "first", seed=np.int64(1), epochs=np.int64(1))
    learner.save(tmp_path / "model")
    assert Learner.load(tmp_path / "model").classes == ["green", "red"]


def test_a_class_may_come_again(cps_model, tmp_path, tensors_of):
    learner = Learner.load(cps_model)
    before = tensors_of(learner)["head.weight"]
    assert learner.learn(write_colours(tmp_path / "again", ["red", "blue"])).new_classes == ["blue"]
    after = tensors_of(learner)["head.weight"]
    assert learner.classes == ["green", "red", "blue"]
    assert np.array_equal(after[0], before[0])
    assert not np.array_equal(after[1], before[1])


def test_unreadable_files_are_skipped_as_if_absent(any_model, tmp_path, tensors_of):
    data = write_colours(tmp_path / "data", ["blue", "yellow"])
    clean = Learner.load(any_model)
    clean.learn(data)
    (data / "blue" / "0.cut.png").write_bytes((data / "blue" / "0.png").read_bytes()[:999])

    learner = Learner.load(any_model)
    report = learner.learn(data)
    assert (report.images, report.new_classes) == (16, ["blue", "yellow"])
    assert [each.path for each in report.skipped] == [str(data / "blue" / "0.cut.png")]
    assert same(tensors_of(learner), tensors_of(clean))
    bad, good = learner.predict([data / "blue" / "0.cut.png", data / "blue" / "0.png"])
    assert (bad.label, "cut short" in bad.error, good.error) == (None, True, None)
    assert learner.evaluate(data).images == 16


def test_an_interrupted_task_changes_nothing(any_model, photos, tensors_of):
    def interrupt(activity, done, total):
        if activity.startswith(("epoch 2", "features")):
            raise KeyboardInterrupt

    learner = Learner.load(any_model)
    before = tensors_of(learner)
    with pytest.raises(KeyboardInterrupt):
        learner.learn(photos / "second", progress=interrupt)
    assert learner.classes == ["green", "red"]
    assert same(tensors_of(learner), before)


def test_too_few_epochs_for_the_prompts_get_a_warning(cps_model, photos, caplog):
    Learner.load(cps_model).learn(photos / "second", epochs=2)
    assert "none is left to train the prompts" in caplog.text


def test_a_model_given_as_the_backbone_is_pointed_to_load(model):
    with pytest.raises(EverlearnError, match=r"Learner\.load"):
        Learner(model)


def test_an_evaluation_says_how_many_are_called_unknown(backbone):
    learner, field = Learner(backbone), tinted(range(3), 10, seed=1, spread=25)
    learner.learn(tinted(range(3), 8))
    unknown = sum(each.unknown for each in learner.predict(field[0]))
    assert 0 < learner.evaluate(field).unknown == unknown / 30


@pytest.fixture
def learner(backbone):
    learner = Learner(backbone, method="slda")
    learner.learn(tinted(range(3), 4))
    return learner


def during(first, second):
    """Start `second` while `first` is in its `progress`, and give it time to overtake."""
    with ThreadPoolExecutor(1) as pool:
        started = []

        def progress(*_):
            if not started:
                started.append(pool.submit(second))
                wait(started, timeout=0.5)

        return first(progress=progress), started[0].result()


def test_two_tasks_take_turns(learner):
    reports = during(
        lambda progress: learner.learn(tinted([3], 4), progress=progress),
        lambda: learner.learn(tinted([4], 4)),
    )
    assert [report.task for report in reports] == [2, 3]
    assert learner.classes == list("01234")


@pytest.mark.parametrize(
    ("change", "classes"),
    [
        (lambda learner: learner.learn(tinted([3], 4)), [0, 1, 2, 3]),
        (lambda learner: learner.forget("0"), [1, 2]),
        (lambda learner: (learner.forget("0"), learner.learn(tinted([3], 4))), [1, 2, 3]),
    ],
)
def test_a_change_during_calibrating_leaves_a_whole_model(change, classes, learner, tmp_path):
    field = tinted(range(3), 4, seed=1)
    during(
        lambda progress: learner.calibrate(field, rate=0.1, progress=progress),
        lambda: change(learner),
    )
    learner.save(tmp_path / "model")
    assert Learner.load(tmp_path / "model").evaluate(tinted(classes, 2, spread=1)).accuracy == 1


def test_predictions_go_on_from_the_last_whole_model(learner):
    images, labels = tinted([2], 1)
    answered = threading.Event()

    def progress(*_):
        threading.Thread(target=lambda: learner.predict(images) and answered.set()).start()
        assert answered.wait(60)

    learner.learn(tinted([3], 1), progress=progress)

    def frames():  # the model changes between the call's start and its first image
        learner.forget("0")
        yield from images

    assert [each.label for each in learner.predict(frames())] == labels


def test_a_change_from_inside_another_is_refused_and_not_lost(learner):
    with pytest.raises(SettingError, match="progress"):
        learner.learn(tinted([3], 1), progress=lambda *_: learner.forget("0"))
    assert learner.classes == ["0", "1", "2"]


@pytest.mark.parametrize("method", ["auto", torch_case("cps"), torch_case("ft")])
@pytest.mark.parametrize(
    "copied",
    [copy.copy, copy.deepcopy, lambda learner: pickle.loads(pickle.dumps(learner))],
    ids=["copy", "deepcopy", "pickle"],
)
def test_a_copy_answers_alike_and_its_changes_are_its_own(copied, method, backbone, tmp_path):
    learner, path = Learner(backbone, method=method, memory="60GB"), tmp_path / "model"
    learner.learn(task := tinted(range(3), 2), epochs=2, save_to=path)
    before, other = learner.predict(task[0]), copied(learner)
    assert other.predict(task[0]) == before
    assert other.undo() == "learning task 1"
    other.learn(tinted([3, 4], 2), epochs=2, save_to=path)
    assert (other.classes, learner.predict(task[0])) == (["3", "4"], before)
    with pytest.raises(EverlearnError, match="Another writer"):
        learner.save(path)
