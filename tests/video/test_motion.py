"""Telling a change from light and noise, and passing few frames without losing an event."""

import numpy as np
import pytest
from helpers.yard import yard
from PIL import Image

from everlearn.images.reader import Reader
from everlearn.images.views import Views
from everlearn.results import Prediction
from everlearn.video import watching
from everlearn.video.classifying import FrameModel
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


def watched(labels, monkeypatch, *, moving):
    """Events and passes for ten frames a second, of which a made-up model knows each label."""
    frames = outdoors(len(labels))
    for at, label in enumerate(labels):
        place = at % 50 if moving else ord(label) % 50
        frames[at][place : place + 8, :8] = 255
    passes = []

    def predict(image):
        passes.append(at := next(at for at, frame in enumerate(frames) if frame is image))
        return Prediction(None, labels[at], 1)

    source = (Frame(at / 10, frame) for at, frame in enumerate(frames))
    monkeypatch.setattr(watching, "open_source", lambda *_: source)
    model = FrameModel(Reader(Views(), SIDE, threads=1), predict)
    return [(at.label, at.time) for at in watching.watch([], lambda: model)], len(passes)


def test_a_scene_that_changes_in_steps_is_passed_once_for_each_and_on_time(monkeypatch):
    events, passes = watched("a" * 13 + "i" * 14 + "a" * 13, monkeypatch, moving=False)
    assert (events, passes) == ([("a", 0), ("i", 1.3), ("a", 2.7)], 2)


@pytest.mark.parametrize("start", range(20, 25))
def test_in_a_moving_scene_an_event_is_little_late_and_a_glimpse_is_none(start, monkeypatch):
    labels = "a" * start + "b" * 15 + "a" * 15 + "c" * 3 + "a" * 15
    events, passes = watched(labels, monkeypatch, moving=True)
    assert [label for label, _ in events] == ["a", "b", "a"]
    late = np.array([time for _, time in events]) - (0, start / 10, start / 10 + 1.5)
    assert (late.min() > -0.01, late.max() < 0.41, passes < len(labels) / 3) == (True, True, True)
