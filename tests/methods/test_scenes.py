"""A fixed camera's whole life, on the default backbone and a drawn yard."""

import copy
import io

import numpy as np
import pytest
from helpers.marks import needs_torch
from helpers.pictures import picture
from helpers.portability import opencv_4_refusals, tensorrt_refusals
from helpers.serving import serving
from helpers.yard import GATE, yard
from PIL import Image

from everlearn import Learner, Predictor

STATES = {"shut": {}, "open": {"gate": "open"}, "alarm": {"lamp": "on"}}
LIGHTS = ("day", "dusk", "infrared")
GAINS = np.linspace(0.7, 0.92, 10)
SHOWN = [frame for own in STATES.values() for frame in yard(1, 1, light="dusk", **own)]
SHOWN += yard(1, 1, visitor=True)
# Each is of another part of the yard, from another angle and distance.
WHOLE = Image.fromarray(yard(visitor=True)[0])
BY_HAND = [WHOLE.rotate(50 * at).crop((150, 90, 300 + 30 * at, 200 + 15 * at)) for at in range(7)]


def answers(model, frames):
    return ["unknown" if each.unknown else each.label for each in model.predict(frames)]


def with_places(learner):
    return [bool(part.places) for part in learner._loaded.model.parts]


@pytest.fixture(scope="module")
def taught(tmp_path_factory):
    learner = Learner(device="cpu")
    reports = [learner.learn(yard(5, **own), name) for name, own in STATES.items()]
    learner.save(path := tmp_path_factory.mktemp("yard") / "yard.safetensors")
    return learner, reports, path


@pytest.fixture
def learner(taught):
    return copy.copy(taught[0])


@pytest.mark.parametrize("light", LIGHTS)
def test_a_small_state_is_known_in_any_light_and_a_new_thing_is_not(learner, light):
    frames = yard(1, 1, light=light, gate="open") + yard(1, 1, light=light, visitor=True)
    assert answers(learner, frames) == ["open", "unknown"]
    assert answers(learner, yard(1, 1, light=light)) != ["unknown"]


def test_another_camera_and_a_covered_lens_are_unknown(learner):
    covered = np.zeros((360, 640, 3), np.uint8)
    assert answers(learner, [picture(640, 360), covered]) == ["unknown"] * 2


def test_watch_follows_a_lamp_of_16_pixels(learner):
    frames = [frame for lamp in ("off", "on", "off") for frame in yard(6, 2, lamp=lamp)]
    assert [event.label for event in learner.watch(frames)] == ["shut", "alarm", "shut"]


def test_the_reports_and_estimates_count_the_places(taught, learner):
    assert [(at.held_out_accuracy, at.confusions) for at in taught[1][1:]] == [(1, [])] * 2
    assert learner.learn(yard(5, 3, light="dusk", gate="open"), "open").unfamiliar == []
    info = learner.info()
    assert (min(info.class_accuracy.values()) > 0.8, info.suspects) == (True, [])


def test_a_wrong_frame_is_named_and_unlearning_it_leaves_no_trace(learner):
    before = learner.predict(SHOWN)
    report = learner.learn(yard(1, 4, gate="open"), "shut")
    assert [(at.id, at.like) for at in learner.info().suspects] == [(report.id, "open")]
    learner.unlearn(report.id)
    assert learner.predict(SHOWN) == before


def test_a_black_frame_that_is_taught_alone_spoils_nothing(learner):
    before = answers(learner, SHOWN)
    learner.learn(np.zeros((360, 640, 3), np.uint8), "shut")
    assert answers(learner, SHOWN) == before
    assert learner.predict(yard(1, 7))[0].score > 0.9


def test_devices_that_each_saw_one_state_merge_into_the_same_model(taught, tmp_path):
    for name, own in STATES.items():
        Learner(device="cpu").learn(yard(5, **own), name, save_to=tmp_path / name)
    merged = Learner.load(tmp_path / "shut", device="cpu")
    merged.merge([tmp_path / "open", tmp_path / "alarm"])
    assert merged.predict(SHOWN) == taught[0].predict(SHOWN)


def test_one_frame_of_each_state_is_enough():
    learner = Learner(device="cpu")
    for name in ("shut", "open"):
        learner.learn(yard(gate=name), name)
    frames = yard(1, 1, gate="open", light="dusk") + yard(1, 1) + yard(1, 1, visitor=True)
    assert answers(learner, frames) == ["open", "shut", "unknown"]


def test_photos_that_were_taken_by_hand_keep_no_places():
    learner, activities = Learner(device="cpu"), set()
    for some, name in ((BY_HAND[:3], "a"), (BY_HAND[3:4], "a"), (BY_HAND[4:], list("bcd"))):
        learner.learn(some, name, progress=lambda activity, *_: activities.add(activity))
    assert (with_places(learner), "other lights" in activities) == ([False] * 5, False)


def test_a_first_photo_alone_is_not_taken_for_a_fixed_camera():
    learner = Learner(device="cpu")
    learner.learn(BY_HAND[0], "a")
    assert "unknown" not in answers(learner, BY_HAND)
    learner.learn(BY_HAND[1:4], "a")
    assert with_places(learner) == [True, False]


def test_photos_from_elsewhere_do_not_spoil_a_class_of_the_camera(learner):
    before = answers(learner, SHOWN)
    learner.learn(BY_HAND, "open")
    assert answers(learner, SHOWN) == before


def test_frames_of_a_camera_do_not_spoil_a_class_of_photos():
    learner = Learner(device="cpu")
    learner.learn(BY_HAND, "visitor")
    learner.learn(yard(5, visitor=True) + yard(5), ["visitor"] * 5 + ["empty"] * 5)
    frames = yard(1, 1, visitor=True, light="dusk") + yard(1, 1, light="dusk")
    assert answers(learner, BY_HAND + frames) == ["visitor"] * 8 + ["empty"]


def test_calibrating_by_day_does_not_make_dusk_unknown(learner):
    before = answers(learner, SHOWN)
    day = [(frame * gain).astype(np.uint8) for frame, gain in zip(yard(10, 6), GAINS, strict=True)]
    assert learner.calibrate(day, "shut", rate=0.2).unknown_after == 0
    assert answers(learner, SHOWN) == before


def test_a_rate_of_0_silences_the_places_too(learner):
    learner.calibrate(rate=0)
    assert "unknown" not in answers(learner, [*SHOWN, picture(640, 360)])


def test_an_export_answers_as_the_model_does(taught, run, tmp_path):
    status, _, noted = run("export", taught[2], out := tmp_path / "yard.onnx")
    assert status == 0, noted
    ours = Learner.load(taught[2], device="cpu", precision="float32").predict(SHOWN)
    assert [(at.label, at.score, at.unknown) for at in Predictor(out).predict(SHOWN)] == [
        (at.label, pytest.approx(at.score, abs=1e-3), at.unknown) for at in ours
    ]
    assert tensorrt_refusals(out) | opencv_4_refusals(out) == set()


@needs_torch
def test_torch_gives_the_same_places(taught):
    loaded = Learner.load(taught[2], device="cpu", precision="float32")._loaded
    view = np.asarray(Image.fromarray(SHOWN[0]).resize((224, 224)))
    tokens = loaded.method.classifier.encoder.attend(view)[0]
    on_torch = loaded.backbone.torch_encoder(loaded.recipe).attend(view)[0]
    assert tokens.shape == (1, 4 + 64, 384)
    assert on_torch[:, 4:] == pytest.approx(tokens[:, 4:], abs=1e-4)


def test_the_patch_map_shows_what_decided_or_what_is_new(taught):
    def brightest(**drawn):
        Image.fromarray(yard(1, 5, **drawn)[0]).save(file := io.BytesIO(), "PNG")
        [answer] = client.predict([file.getvalue()], attention=True).json()["predictions"]
        patches = np.array(answer["attention"]["patches"])
        row, column = np.unravel_index(patches.argmax(), (16, 16))
        return (column + 0.5) * 640 / 16, (row + 0.5) * 360 / 16

    with serving(taught[2], "facebook/dinov2-small") as client:
        gate = (GATE[0] + GATE[2]) / 2, (GATE[1] + GATE[3]) / 2
        assert brightest(gate="open") == pytest.approx(gate, abs=60)
        assert brightest(visitor=True) == pytest.approx((210, 250), abs=80)
