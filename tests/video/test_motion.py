"""Telling a change from light and noise, and passing few frames without losing an event."""

from dataclasses import replace

import numpy as np
import pytest
from helpers.yard import yard
from PIL import Image

from everlearn.images.reader import Reader
from everlearn.images.views import Views
from everlearn.results import Prediction
from everlearn.video import watching
from everlearn.video.classifying import FrameClassifier, FrameModel
from everlearn.video.debouncing import Debouncer
from everlearn.video.decoding import DecodedFrame, Display
from everlearn.video.frames import Frame
from everlearn.video.motion import SIDE, ChangeDetector

SCENE = np.asarray(Image.fromarray(yard()[0]).resize((SIDE, SIDE)), np.float32)


def outdoors(count, change=0):
    """Thumbnails in light that swings, with noise."""
    rng, swings = np.random.default_rng(count), np.sin(np.arange(count))[:, None, None, None]
    frames = (SCENE + change) * (1 + 0.03 * swings) + 5 * swings
    return list(rng.normal(frames, 2).clip(0, 255).astype(np.uint8))


def patch(side, levels):
    change = np.zeros_like(SCENE)
    change[20 : 20 + side, 20 : 20 + side] = levels
    return change


def detector_after(frames):
    detector = ChangeDetector()
    for frame in frames:
        detector.follow(frame)
    return detector


def test_light_and_noise_are_no_change():
    first, *others = frames = outdoors(60)
    assert all(detector_after(frames[:at]).is_alike(first, others[at]) for at in range(5, 59, 6))


@pytest.mark.parametrize(
    "change",
    [patch(1, -40), patch(8, -10), np.array([8, 0, -8]), -40],
    ids=["a lamp", "a faint patch", "the colour", "the light going off"],
)
def test_a_small_or_faint_change_is_one(change):
    frames = outdoors(60)
    assert not detector_after(frames).is_alike(frames[0], outdoors(1, change)[0])


def test_leaves_are_learned_and_a_thing_that_passed_is_not():
    leaves = [outdoors(1, patch(4, 7 * np.sin(2 * at)))[0] for at in range(300)]
    assert not detector_after(leaves[:2]).is_alike(leaves[1], leaves[2])
    assert detector_after(leaves).is_alike(leaves[1], leaves[2])
    passing = [outdoors(1, patch(4, -60 * (at % 2)))[0] for at in range(20)]
    assert not detector_after(outdoors(50) + passing).is_alike(passing[0], passing[1])


def test_steady_traffic_never_passes_for_flutter():
    traffic = [outdoors(1, patch(4, -30 * (at % 2)))[0] for at in range(500)]
    assert not detector_after(traffic).is_alike(traffic[0], traffic[1])


def watched(labels, monkeypatch, *, moving, rate=10, hold=0, changed_at=0):
    """Events and passes, for frames of which a made-up model knows each label. ? is unknown."""
    frames = outdoors(len(labels))
    for at, label in enumerate(labels):
        place = at % 50 if moving else ord(label) % 50
        frames[at][place : place + 8, :8] = 255
    passes, given = [], []

    def predict(image, region):
        passes.append(at := next(at for at, frame in enumerate(frames) if frame is image))
        return prediction_of(labels[at])

    def source(*_):
        for at, frame in enumerate(frames):
            given.append(at / rate)
            yield Frame(at / rate, frame)

    monkeypatch.setattr(watching, "open_source", source)
    models = [FrameModel(Reader(Views(), SIDE, threads=1), predict) for _ in range(2)]
    events = watching.watch([], lambda: models[len(given) > changed_at], hold=hold)
    return [(at.label, at.time, given[-1]) for at in events], passes


def prediction_of(label):
    return Prediction(None, label, 1, unknown=label == "?")


def events_of_every_frame(labels, rate=10, hold=0):
    debouncer, times = Debouncer(hold), np.arange(len(labels)) / rate
    pairs = zip(times.tolist(), labels, strict=True)
    events = ((debouncer.update(Frame(at, None), prediction_of(label)), at) for at, label in pairs)
    return [(event.label, event.time, at) for event, at in events if event]


def assert_same_within_half_a_second(events, expected):
    assert [label for label, *_ in events] == [label for label, *_ in expected]
    late = np.array([times for _, *times in events]) - [times for _, *times in expected]
    assert abs(late).max() < 0.501


def test_a_scene_that_changes_in_steps_is_passed_once_for_each_and_on_time(monkeypatch):
    labels = "a" * 13 + "i" * 14 + "a" * 13
    events, passes = watched(labels, monkeypatch, moving=False)
    assert (events, len(passes)) == (events_of_every_frame(labels), 2)
    assert [label for label, *_ in events] == ["a", "i", "a"]


@pytest.mark.parametrize("length", range(1, 14))
@pytest.mark.parametrize("label", "b?")
@pytest.mark.parametrize("rate", [8, 6.25, 3, 1])
def test_however_short_an_answer_is_the_events_are_those_of_every_frame(
    monkeypatch, rate, label, length
):
    for start in range(20, 26):
        labels = "a" * start + label * length + "a" * 15
        events, _ = watched(labels, monkeypatch, moving=True, rate=rate)
        assert_same_within_half_a_second(events, events_of_every_frame(labels, rate))


@pytest.mark.parametrize("hold", [0, 2])
@pytest.mark.parametrize("seed", range(5))
def test_a_moving_scene_gives_the_same_events_for_a_third_of_the_passes(monkeypatch, seed, hold):
    rng = np.random.default_rng(seed)
    labels = "".join("abc?"[rng.integers(4)] * int(rng.integers(7, 40)) for _ in range(10))
    events, passes = watched(labels, monkeypatch, moving=True, rate=8, hold=hold)
    assert_same_within_half_a_second(events, events_of_every_frame(labels, 8, hold))
    assert len(passes) < len(labels) / 3


@pytest.mark.parametrize("length", range(1, 12))
@pytest.mark.parametrize("start", range(20, 24))
def test_an_answer_at_the_end_of_a_recording_is_not_lost(monkeypatch, start, length):
    labels = "a" * start + "b" * length
    events, _ = watched(labels, monkeypatch, moving=True, rate=8)
    assert_same_within_half_a_second(events, events_of_every_frame(labels, 8))


@pytest.mark.parametrize("changed_at", range(20, 30))
def test_a_short_answer_outlasts_a_change_of_the_model(monkeypatch, changed_at):
    labels = "a" * 21 + "b" * 5 + "a" * 15
    events, _ = watched(labels, monkeypatch, moving=True, rate=8, changed_at=changed_at)
    assert [label for label, *_ in events] == ["a", "b", "a"]


def test_a_short_answers_event_comes_with_a_frame_that_showed_it():
    labels, frames = "a" * 21 + "b" * 5 + "a" * 15, outdoors(41)
    for at, frame in enumerate(frames):
        frame[at : at + 8, :8] = 255
    known = {id(frame): prediction_of(label) for frame, label in zip(frames, labels, strict=True)}
    model = FrameModel(Reader(Views(), SIDE, threads=1), lambda image, _: known[id(image)])
    watcher = watching.Watcher(FrameClassifier(lambda: model), Debouncer(), None)
    sights = [watcher.see(Frame(at / 8, frame)) for at, frame in enumerate(frames)]
    told = [(at.event.label, known[id(at.frame.image)].label) for at in sights if at and at.event]
    assert told == [("a", "a"), ("b", "b"), ("a", "a")]


def test_a_large_frame_is_kept_as_its_region_alone_and_gives_the_same_view():
    av = pytest.importorskip("av")
    large = np.asarray(Image.fromarray(yard()[0]).resize((1920, 1080)))
    decoded = DecodedFrame(av.VideoFrame.from_ndarray(large).reformat(format="yuv420p"), Display(1))
    reader = Reader(Views(test="whole"), SIDE, threads=1, region=(0.4, 0.4, 0.5, 0.5))
    model = FrameModel(
        reader,
        lambda image, at: next(replace(reader, region=at or reader.region).plain_views([image])),
    )
    classifier = FrameClassifier(lambda: model)
    view = classifier.view_of(Frame(0, decoded))
    assert view.reduced().frame.image.nbytes < decoded.nbytes / 20
    whole, kept = map(classifier.predict, (view, view.reduced()))
    assert abs(whole.astype(int) - kept).mean() < 0.5


@pytest.mark.parametrize("run", ["bbbb?b", "b?bbbb", "?bbbbb", "??b??"])
@pytest.mark.parametrize("start", range(20, 24))
def test_an_unknown_frame_within_a_short_answer_does_not_hide_it(monkeypatch, start, run):
    labels = "a" * start + run + "a" * 15
    events, _ = watched(labels, monkeypatch, moving=True, rate=8)
    assert_same_within_half_a_second(events, events_of_every_frame(labels, 8))
