"""From frames to events: classifying, debouncing, and following a model that changes."""

import json
import shutil

import numpy as np
import pytest
from helpers.cameras import watched
from helpers.clips import BLUE, GREEN, RED, VISIT, film, labels
from helpers.loopback import until
from helpers.pictures import shots
from PIL import Image

from everlearn import Learner, Predictor, SettingError
from everlearn.core import watched_model
from everlearn.results import Candidate, Prediction
from everlearn.video import classifying
from everlearn.video.debouncing import Debouncer
from everlearn.video.frames import Frame


@pytest.fixture
def passes(monkeypatch):
    """The images that the backbone was run on."""
    images, predict = [], watched_model.predict

    def counted(model, given, **options):
        images.extend(given)
        return predict(model, given, **options)

    monkeypatch.setattr(watched_model, "predict", counted)
    return images


@pytest.mark.parametrize("exported", [False, True])
def test_a_clip_gives_a_line_for_each_change(exported, model, run, tmp_path):
    if exported:
        assert run("export", model, tmp_path / "model.onnx")[0] == 0
        model = tmp_path / "model.onnx"
    clip, before = film(tmp_path / "a.mp4", VISIT), set(tmp_path.iterdir())
    status, said, noted = run("watch", model, clip, "--json")
    events = list(map(json.loads, said.splitlines()))
    assert (status, noted) == (0, "")
    assert [(at["time"], at["label"]) for at in events] == [(0, "red"), (1.5, "green"), (3, "red")]
    assert list(events[0]) == ["time", "label", "score", "unknown", "error"]
    assert len(run("watch", model, clip)[1].splitlines()) == 3
    assert labels((Predictor if exported else Learner.load)(model).watch(clip)) == [
        "red",
        "green",
        "red",
    ]
    assert set(tmp_path.iterdir()) == before | {clip}


def test_a_frame_that_cannot_be_read_has_no_answer(model):
    events = list(Learner.load(model).watch([RED, b"not an image", RED]))
    assert [(at.label, bool(at.error)) for at in events] == [("red", 0), (None, 1), ("red", 0)]


def test_among_limits_the_answers(model):
    assert set(labels(Learner.load(model).watch(VISIT, among=iter(["green"])))) == {"green"}


def test_wrong_calls_fail_at_once(model, run, tmp_path):
    for source, options in ((RED, {}), (None, {}), ([RED], {"save_unsure": tmp_path, "keep": 0})):
        with pytest.raises(SettingError):
            Learner.load(model).watch(source, **options)
    clip = film(tmp_path / "a.mp4", [RED])
    for words in (
        [tmp_path / "gone.mp4"],
        [tmp_path],
        [clip, "--among", "pink"],
        [clip, "--save-unsure", clip],
    ):
        status, said, noted = run("watch", model, *words)
        assert (status, said, noted.count("\n")) == (1, "", 1)


def test_a_glimpse_is_no_change(model, tmp_path):
    frames = [RED] * 3 + [GREEN, GREEN, RED, BLUE, RED] * 5
    for source in (frames, film(tmp_path / "a.mp4", frames)):
        assert labels(Learner.load(model).watch(source)) == ["red"]


def events_for(answers):
    """For frames a tenth of a second apart: the score of "a" against "b", or None for unknown."""
    debouncer, events = Debouncer(), []
    for number, score in enumerate(answers):
        top = [Candidate("a", score or 0), Candidate("b", 1 - (score or 0))]
        top.sort(key=lambda each: -each.score)
        found = Prediction(None, top[0].label, top[0].score, unknown=score is None, top=top)
        events.append(debouncer.update(Frame(number / 10, None), found))
    return list(filter(None, events))


def shown(answers):
    return ["?" if at.unknown else at.label for at in events_for(answers)]


@pytest.mark.parametrize("between", [[0] * 9, [1] + [0] * 8])
def test_an_event_is_timed_from_its_own_answer(between):
    events = events_for([None] * 10 + between + [1] * 20)
    assert [(at.time, at.label) for at in events[1:]] == [(1.9, "a")]


@pytest.mark.parametrize(
    ("frames", "times"),
    [([RED, GREEN, RED], [0, 2.2, 5.6]), ([RED, RED, GREEN, RED], [0, 2.17, 2.2, 5.6])],
)
def test_a_frame_counts_for_as_long_as_it_stays(frames, times, model, tmp_path):
    clip = film(tmp_path / "a.mp4", [*frames, RED], [*times, 7.7])
    events = [(at.time, at.label) for at in Learner.load(model).watch(clip)]
    assert events == [(0, "red"), (2.2, "green"), (5.6, "red")]


def test_a_near_tie_does_not_flicker():
    assert shown(([0.55] * 20 + [0.45] * 20) * 3 + [0.1] * 6) == ["a", "b"]


def test_a_small_lead_wins_once_it_has_lasted():
    events = events_for([0.9] * 5 + [0.4] * 30 + [0.53] * 50)
    assert [(at.time, at.label) for at in events] == [(0, "a"), (0.5, "b"), (3.5, "a")]


def test_a_thing_half_in_view_is_not_reported_as_unknown():
    assert shown([1] * 5 + [None] * 6 + [0] * 15 + [None] * 15) == ["a", "b", "?"]


@pytest.mark.parametrize("size", [(48, 40), (1280, 720)])
def test_a_still_scene_skips_the_backbone(size, model, passes):
    scene, rng = np.asarray(Image.fromarray(RED).resize(size)), np.random.default_rng(0)
    frames = [
        (scene + rng.integers(-2, 3, scene.shape)).clip(0, 255).astype("u1") for _ in range(3)
    ]
    assert labels(Learner.load(model).watch(frames * 10)) == ["red"]
    assert len(passes) == 1


def test_a_slow_drift_is_caught(model, passes):
    frames = [np.rint(RED * (1 - at) + GREEN * at).astype("u1") for at in np.linspace(0, 1, 400)]
    assert labels(Learner.load(model).watch(frames + [GREEN] * 10))[-1] == "green"
    assert len(passes) < 50


@pytest.mark.parametrize("how", ["file", "export", "itself"])
def test_a_changed_model_is_taken_up_in_a_still_scene(how, model, run, tmp_path):
    export = ["export", model, out := tmp_path / "model.onnx"]
    assert how != "export" or run(*export)[0] == 0
    watcher = Predictor(out) if how == "export" else Learner.load(model)

    def frames():
        yield BLUE
        teacher = watcher if how == "itself" else Learner.load(model)
        teacher.learn(shots("blue", 8), "blue", save_to=None if how == "itself" else model)
        assert how != "export" or run(*export)[0] == 0
        yield from [BLUE] * 10

    first, last = watcher.watch(frames())
    assert (first.unknown, last.label, last.unknown) == (True, "blue", False)


@pytest.mark.parametrize("exported", [False, True])
def test_a_file_that_changed_before_the_watch_is_taken_up(exported, model, run, tmp_path):
    export = ["export", model, out := tmp_path / "model.onnx"]
    assert not exported or run(*export)[0] == 0
    watcher = Predictor(out) if exported else Learner.load(model)
    assert run("rename", model, "red", "rose")[0] == 0
    assert not exported or run(*export)[0] == 0
    assert labels(watcher.watch([RED], among="rose")) == ["rose"]


def test_a_learners_own_save_does_not_hide_its_later_changes(model):
    learner = Learner.load(model)
    learner.learn(shots("blue", 8), "blue", save_to=model)
    learner.rename("red", "rose")
    assert labels(learner.watch([RED])) == ["rose"]


def test_a_save_during_a_watch_does_not_hide_later_changes(model):
    learner = Learner.load(model)

    def frames():
        yield RED
        learner.learn(shots("blue", 8), "blue", save_to=model)
        learner.rename("red", "rose")
        yield from [RED] * 10

    assert labels(learner.watch(frames())) == ["red", "rose"]


@pytest.mark.parametrize("damage", ["cut", "empty", "gone"])
def test_a_damaged_model_file_is_warned_of_once(damage, model, caplog, tmp_path):
    (renamed := Learner.load(model)).rename("green", "lime")
    renamed.save(mended := tmp_path / "mended.safetensors")

    def frames():
        yield RED
        model.write_bytes(model.read_bytes()[:-100] * (damage == "cut"))
        if damage == "gone":
            model.unlink()
        yield from [GREEN] * 10
        shutil.copy(mended, model)
        yield from [GREEN] * 10

    assert labels(Learner.load(model).watch(frames())) == ["red", "green", "lime"]
    assert caplog.text.count("the model as it was") == 1


@pytest.mark.usefixtures("quick")
@pytest.mark.parametrize("camera", ["http"], indirect=True)
def test_a_frozen_picture_has_no_answer(camera, model, monkeypatch):
    monkeypatch.setattr(classifying, "FROZEN_SECONDS", 0.5)
    with watched(model, camera.url, monkeypatch) as comes:
        comes("red")
        camera.state = "frozen"
        until(lambda: comes(None).error == classifying.FROZEN)
        camera.state = "running"
        comes("red")


@pytest.mark.usefixtures("quick")
@pytest.mark.parametrize(("camera", "light"), [("rtsp", 1), ("http", 0)], indirect=["camera"])
def test_a_still_or_dark_scene_is_not_called_frozen(camera, light, model, monkeypatch):
    monkeypatch.setattr(classifying, "FROZEN_SECONDS", 0.2)
    monkeypatch.setattr("helpers.cameras.shots", lambda *_, **__: [light * shots("red")[0]])
    with watched(model, camera.url, monkeypatch) as comes:
        until(lambda: comes.events)
        start = camera.sent
        until(lambda: camera.sent > start + 60)
    assert [each.error for each in comes.events] == [None]
