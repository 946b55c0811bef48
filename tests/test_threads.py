"""One learner, shared by threads."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from helpers.pictures import tinted

from everlearn import EverlearnError, Learner, SettingError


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


@pytest.mark.parametrize("method", ["auto", "cps", "ft"])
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
