"""Files of released formats. They stand for users' files, and must never be made anew."""

import json
from pathlib import Path

import numpy as np
import pytest
from conftest import tinted

from everlearn import Learner, Predictor

FORMAT_1 = Path(__file__).parent / "data" / "format-1"
LIVES = json.loads((FORMAT_1 / "lives.json").read_text())
MODELS = [name for name in LIVES if not name.endswith(".onnx")]


def weights_of(name, backbone):
    return FORMAT_1.parent / "dinov2" if LIVES[name]["backbone"] == "dinov2" else backbone


def assert_answers(model, expected, columns=3):
    if expected is None:
        assert model.classes == []
        return
    answers = model.predict(np.load(FORMAT_1 / "images.npy"))
    assert [[each.label, each.score, each.unknown][:columns] for each in answers] == [
        [label, pytest.approx(score, abs=1e-3), unknown][:columns]
        for label, score, unknown in expected
    ]


@pytest.mark.parametrize("name", MODELS)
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
    # Its threshold no longer follows each task, so `unknown` may differ from here on.
    assert_answers(learner, life["taught"], columns=2)


@pytest.mark.parametrize("name", sorted(LIVES.keys() - MODELS))
def test_an_export_answers_as_it_did(name):
    answers, expected = (
        Predictor(FORMAT_1 / name).predict(np.load(FORMAT_1 / "images.npy")),
        LIVES[name]["opened"],
    )
    assert [each.label for each in answers] == [label for label, _, _ in expected]
    # In int8, a value on the edge of a level may round the other way on another processor.
    scores = pytest.approx(
        [score for _, score, _ in expected], abs=0.05 if "int8" in name else 1e-3
    )
    assert [each.score for each in answers] == scores


def test_a_file_of_format_1_reads_deep_images_as_it_did(backbone, tmp_path, run):
    assert json.loads(run("info", FORMAT_1 / "slda.safetensors", "--json")[1])["format"] == 1
    learner = Learner.load(FORMAT_1 / "slda.safetensors", backbone=backbone)
    learner.learn(np.full((2, 9, 9, 1), [[[[30000]]], [[[30100]]]], np.uint16), "thermal")
    learner.save(tmp_path / "model")
    grey = np.load(FORMAT_1 / "images.npy")[0, ..., 0]
    deep, plain = Learner.load(tmp_path / "model").predict([grey.astype(np.uint16) << 4, grey])
    assert deep == plain
