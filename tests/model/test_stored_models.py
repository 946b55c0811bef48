"""Files of released formats. They stand for users' files, and must never be made anew."""

import json

import numpy as np
import pytest
from helpers.marks import torch_cases
from helpers.paths import DATA
from helpers.pictures import tinted
from helpers.stored import (
    FORMAT_1,
    FROZEN,
    LATER_FROZEN,
    LATER_LIVES,
    LIVES,
    LIVES_2,
    LIVES_3,
    MODELS,
    load_format_2,
    load_later,
    weights_of,
)

from everlearn import Learner, Predictor

# In int8, a value on the edge of a level may round the other way on another processor.
TOLERANCE, INT8_TOLERANCE = 1e-3, 0.05


def assert_answers(model, expected, tolerance=TOLERANCE):
    if expected is None:
        assert model.classes == []
        return
    answers = model.predict(np.load(FORMAT_1 / "images.npy"))
    assert [[each.label, each.score, each.unknown] for each in answers] == [
        [label, pytest.approx(score, abs=tolerance), unknown] for label, score, unknown in expected
    ]


def assert_answers_after_a_task(learner, expected):
    """A statistics head measures its scores and limits anew, so only its sure labels must stay."""
    if learner.info().settings["head"] != "statistics":
        assert_answers(learner, expected)
        return
    answers = learner.predict(np.load(FORMAT_1 / "images.npy"))
    sure = [
        (at.label, label)
        for at, (label, score, _) in zip(answers, expected, strict=True)
        if score > 0.5
    ]
    assert all(ours == theirs for ours, theirs in sure)


@pytest.mark.parametrize("name", torch_cases(MODELS, but=FROZEN))
def test_a_model_answers_undoes_and_learns_on_as_it_did(name, backbone, tmp_path):
    life, path = LIVES[name], tmp_path / "model"
    weights = weights_of(name, backbone)
    learner = Learner.load(FORMAT_1 / f"{name}.safetensors", backbone=weights, device="cpu")
    assert_answers(learner, life["opened"])
    learner.save(path)
    migrated = Learner.load(path, device="cpu")
    assert migrated.undo() == life["change"]
    assert_answers(migrated, life["undone"])
    assert learner.learn(tinted([1, 5], 4, seed=3), epochs=3).prompts == life["verdict"]
    assert_answers_after_a_task(learner, life["taught"])


@pytest.mark.parametrize("name", torch_cases(LATER_LIVES, but=LATER_FROZEN))
def test_a_model_of_a_later_format_answers_undoes_and_learns_on_as_it_did(name, tmp_path):
    life, learner = LATER_LIVES[name], load_later(name)
    assert (learner.version, learner.info().images) == (life["version"], life["images"])
    assert_answers(learner, life["opened"])
    learner.save(tmp_path / "model")
    saved = Learner.load(tmp_path / "model", device="cpu")
    assert (saved.undo() if saved.info().undo else None) == life["change"]
    assert_answers(saved, life["undone"])
    assert learner.learn(tinted([1, 5], 4, seed=3), epochs=3).prompts == life["verdict"]
    assert_answers_after_a_task(learner, life["taught"])


def test_a_model_that_was_taught_in_int8_answers_in_int8_as_it_did():
    expected = LIVES_2["auto-int8"]["opened in int8"]
    assert_answers(load_format_2("auto-int8", precision="int8"), expected, tolerance=INT8_TOLERANCE)


@pytest.mark.parametrize("folder", ["format-2", "format-3"])
def test_devices_in_mid_round_merge_as_they_did(folder):
    north, merged = load_later(f"{folder}/north"), LATER_LIVES[f"{folder}/merged"]
    north.merge(DATA / folder / "south.safetensors")
    assert north.info().images == merged["images"]
    assert_answers(north, merged["opened"])


def test_what_a_stored_model_took_back_can_be_restored():
    life, learner = LIVES_3["auto-mended"], load_later("format-3/auto-mended")
    learner.restore(life["unlearned"])
    assert_answers(learner, life["restored"])


@pytest.mark.parametrize(
    "path", sorted(FORMAT_1.parent.glob("format-*/*.onnx")), ids=lambda at: "/".join(at.parts[-2:])
)
def test_an_export_answers_as_it_did(path):
    expected = json.loads(path.with_name("lives.json").read_text())[path.name]["opened"]
    tolerance = INT8_TOLERANCE if "int8" in path.name else TOLERANCE
    assert_answers(Predictor(path), expected, tolerance=tolerance)


def test_a_file_of_format_1_reads_deep_images_as_it_did(backbone, tmp_path, run):
    assert json.loads(run("info", FORMAT_1 / "slda.safetensors", "--json")[1])["format"] == 1
    learner = Learner.load(FORMAT_1 / "slda.safetensors", backbone=backbone)
    learner.learn(np.full((2, 9, 9, 1), [[[[30000]]], [[[30100]]]], np.uint16), "thermal")
    learner.save(tmp_path / "model")
    grey = np.load(FORMAT_1 / "images.npy")[0, ..., 0]
    deep, plain = Learner.load(tmp_path / "model").predict([grey.astype(np.uint16) << 4, grey])
    assert deep == plain
