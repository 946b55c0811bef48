"""The precision that a backbone runs in: who remembers it, and that the answers hold."""

import json
import pickle

import numpy as np
import pytest
from helpers.marks import torch_case
from helpers.pictures import scenes
from helpers.precision import (
    TEST,
    learner_on,
    precision_of,
    taught_on,
)
from helpers.stored import FORMAT_1
from numpy.testing import assert_allclose, assert_array_equal

from everlearn import Learner, Predictor
from everlearn.core.loaded_model import LoadedModel
from everlearn.model.file_format import read_model
from everlearn.runtime.runtime import Runtime

pytestmark = pytest.mark.usefixtures("two_threads")


@pytest.mark.parametrize(
    ("made", "own"),
    [(None, "int8"), ("auto", "int8"), ("int8", "int8"), ("float32", "float32")],
)
def test_a_model_remembers_its_precision_and_a_call_overrides_it(wide, made, own, tmp_path):
    taught_on(wide, precision=made).save(path := tmp_path / "model")
    for asked, used in [("auto", "int8"), ("float32", "float32"), ("int8", "int8"), (None, own)]:
        learner = Learner.load(path, device="cpu", precision=asked)
        assert precision_of(learner) == precision_of(pickle.loads(pickle.dumps(learner))) == used
        learner.rename(learner.classes[0], f"as {asked}")
        learner.save(path)
    assert precision_of(Learner.load(path, device="cpu")) == own


@pytest.mark.parametrize("made", ["auto", "float32"])
def test_the_command_remembers_and_overrides_alike(wide, photos, run, made, tmp_path):
    def answers(*words):
        status, printed, _ = run("predict", path, photos / "test", "--device", "cpu", *words)
        assert status == 0
        return printed

    path, other = tmp_path / "model", {"auto": "float32", "float32": "auto"}[made]
    given = ["--precision", made] if made == "float32" else []
    assert run("learn", path, photos / "first", "--backbone", wide, *given)[0] == 0
    assert run("learn", path, photos / "second", "--precision", other)[0] == 0
    assert json.loads(run("info", path, "--json")[1])["precision"] == made
    own, same, overridden = (
        answers("--json", *words) for words in ([], ["--precision", made], ["--precision", other])
    )
    assert own == same != overridden


def test_a_model_of_format_1_stays_in_float32_unless_asked(backbone, monkeypatch, tmp_path):
    monkeypatch.setattr("everlearn.methods.backbone.suits_int8", lambda weights: True)
    path, options = FORMAT_1 / "slda.safetensors", {"backbone": backbone, "device": "cpu"}
    assert precision_of(Learner.load(path, precision="auto", **options)) == "int8"
    learner = Learner.load(path, **options)
    learner.undo()
    learner.save(tmp_path / "model")
    assert (
        precision_of(learner)
        == precision_of(Learner.load(tmp_path / "model", **options))
        == "float32"
    )


def test_taking_up_another_file_leaves_the_earlier_model_its_precision(wide, tmp_path):
    for name in ("float32", "auto"):
        learner_on(wide, precision=name).save(tmp_path / name)
    path = tmp_path / "float32"
    earlier = LoadedModel.of(read_model(path), Runtime.of(), path=path)
    later = earlier.reopened(tmp_path / "auto")
    assert (earlier.runtime.precision, later.runtime.precision) == ("float32", "int8")


@pytest.mark.parametrize("method", ["auto", torch_case("cps")])
def test_an_answer_is_the_same_alone_in_bulk_and_in_another_order(wide, method):
    learner, images = taught_on(wide, method), scenes(range(4), 8)[0]
    images[0] = images[0] // 16
    classifier = learner._loaded.method.classifier
    assert (precision_of(learner), classifier.plan(len(images), 0).lanes) == ("int8", 2)
    for ask in (learner.embed, learner.scores):
        assert_array_equal(bulk := ask(images), np.concatenate([ask(at) for at in images]))
        assert_array_equal(ask(images[::-1])[::-1], bulk)


@pytest.mark.parametrize("method", ["auto", torch_case("cps")])
def test_a_model_taught_in_int8_answers_alike_in_float32_and_exported(wide, method, run, tmp_path):
    (learner := taught_on(wide, method)).save(path := tmp_path / "model")
    exact = Learner.load(path, device="cpu", precision="float32")
    assert learner.evaluate(TEST).accuracy == exact.evaluate(TEST).accuracy == 1
    assert_allclose(learner.scores(TEST[0]), exact.scores(TEST[0]), atol=0.05)
    out = tmp_path / "model.onnx"
    assert run("export", path, out)[0] == 0
    assert_allclose(Predictor(out).scores(TEST[0]), exact.scores(TEST[0]), atol=1e-3)
