"""Exported graphs against the learners that they came from."""

import json
import subprocess
import sys
from importlib import import_module

import numpy as np
import onnx
import pytest
from helpers.marks import (
    method_cases,
    needs_torch,
    torch_case,
)
from helpers.models import write_backbone
from helpers.pictures import picture, tinted
from helpers.portability import tensorrt_refusals
from PIL import Image

from everlearn import EverlearnError, Learner, Predictor
from everlearn.core.exported_model import ExportedModel
from everlearn.export import writing
from everlearn.model.tensor_file import read_checked, write_checked
from everlearn.recipes.catalogue import METHODS

SETTINGS = {
    "ranpac": {"head.width": 50},
    "c-prompt": {"prompts.length": 2, "prompts.second_block": 2},
}
TESTS = tinted(range(6), 2, seed=5, spread=30)[0]
WITHOUT_TORCH = """
import sys
for name in ("torch", "onnx", "huggingface_hub", "filelock"):
    sys.modules[name] = None
from everlearn.cli.app import main
main()
"""


@pytest.fixture(scope="module")
def teach(weights, tmp_path_factory):
    early = {
        n: w for n, w in weights.items() if not n.startswith("blocks.") or int(n.split(".")[1]) < 4
    }
    arguments = {"num_heads": 2, "depth": 4}
    backbone = write_backbone(tmp_path_factory.mktemp("vit"), early, model_args=arguments)

    def teach(path, method="auto", count=3, **settings):
        settings = SETTINGS.get(method, {}) | settings
        learner = Learner(backbone, method=method, settings=settings, device="cpu")
        for classes in [[0, 1], [2, 3]][: 1 if method == "joint" else 2]:
            learner.learn(tinted(classes, count, spread=45 if count > 3 else 10), epochs=3)
        learner.save(path)
        return learner

    return teach


@pytest.fixture(scope="module")
def exported(teach, tmp_path_factory):
    """A learner, its file, and its export."""
    root = tmp_path_factory.mktemp("exported")
    learner = teach(root / "model", **{"images.test": "whole"})
    learner.calibrate(tinted(range(4), 3), rate=0.3)
    learner.rename("0", 'é "<0>"')
    learner.save(root / "model")
    writing.export(learner._loaded, root / "out.onnx", opset=17, precision="float32")
    return learner, root / "model", root / "out.onnx"


def assert_alike(ours, theirs):
    assert [(p.label, p.unknown, p.error) for p in ours] == [
        (p.label, p.unknown, p.error) for p in theirs
    ]
    assert [p.score for p in ours] == pytest.approx([p.score for p in theirs], abs=1e-3)


@pytest.mark.parametrize("method", method_cases(METHODS))
def test_every_method_is_exported_and_predicts_as_its_learner(method, teach, run, tmp_path):
    learner = teach(tmp_path / "model", method)
    status, said, noted = run("export", tmp_path / "model", tmp_path / "out.onnx", "--json")
    assert status == 0, noted
    assert json.loads(said)["largest_difference"] < 1e-3
    onnx.checker.check_model(tmp_path / "out.onnx", full_check=True)
    assert tensorrt_refusals(tmp_path / "out.onnx") == set()
    assert_alike(Predictor(tmp_path / "out.onnx").predict(TESTS), learner.predict(TESTS))


@needs_torch
@pytest.mark.parametrize(("lead", "opset"), [(1, 14), (-1, 20)])
def test_prompts_on_trial_are_exported_only_if_they_answer(
    lead, opset, teach, run, tmp_path, monkeypatch
):
    losses = iter([1, 0] * 2)
    monkeypatch.setattr("everlearn.methods.trial._loss_of", lambda *_: next(losses))
    teach(tmp_path / "model", count=24, prompts="shared")
    metadata, arrays = read_checked(tmp_path / "model")
    assert "trial.prefixes" in arrays
    write_checked(tmp_path / "model", metadata, arrays | {"trial.lead": np.array(lead, np.float32)})
    assert run("export", tmp_path / "model", tmp_path / "out.onnx", "--opset", opset)[0] == 0
    assert onnx.load(tmp_path / "out.onnx").opset_import[0].version == opset
    expected = Learner.load(tmp_path / "model").predict(TESTS)
    assert_alike(Predictor(tmp_path / "out.onnx").predict(TESTS), expected)


def test_the_metadata_is_enough_for_another_runtime(exported):
    learner, _, file = exported
    graph = onnx.load(file)
    metadata = {each.key: json.loads(each.value) for each in graph.metadata_props}
    assert metadata["everlearn.classes"] == learner.classes
    assert metadata["everlearn.preprocessing"].items() >= {"size": 32, "view": "whole"}.items()
    assert [each.name for each in graph.graph.output] == [
        "label",
        "scores",
        "similarity",
        "unknown",
        "logits",
        "unlike",
        "features",
    ]
    _, _, similarity, unknown, *_ = ExportedModel(file).run(TESTS + tinted(range(4), 3)[0])
    assert np.array_equal(unknown, similarity < metadata["everlearn.threshold"])
    assert set(unknown) == {True, False}


def test_files_are_decoded_alike_with_no_torch_installed(exported, cps_model, tmp_path):
    learner, _, file = exported
    turned = Image.Exif()
    turned[0x0112] = 6
    picture(900, 300).save(tmp_path / "a.jpg", exif=turned)
    picture(40, 50).convert("LA").save(tmp_path / "b.png")
    (tmp_path / "c.jpg").write_text("broken")

    def command(*words):
        given = [sys.executable, "-c", WITHOUT_TORCH, *words]
        return subprocess.run(given, capture_output=True, text=True)

    lines = command("predict", file, tmp_path, "--json").stdout.splitlines()
    expected = learner.predict(tmp_path)
    assert_alike([type(expected[0])(**json.loads(line)) for line in lines], expected)
    refusal = command("predict", cps_model, tmp_path)
    assert (refusal.returncode, "[train]" in refusal.stderr) == (1, True)


def test_int8_reports_its_agreement_and_keeps_images_apart(exported, run, data_set, tmp_path):
    (learner, model, _), out, images = exported, tmp_path / "int8.onnx", data_set / "train"
    report = json.loads(
        run("export", model, out, "--precision", "int8", "--check", images, "--json")[1]
    )
    pairs = zip(Predictor(out).predict(images), learner.predict(images), strict=True)
    assert report["agreement"] == np.mean([ours.label == its.label for ours, its in pairs]) > 0.8
    assert (report["images"], report["made_up"]) == (25, False)
    assert "MatMulInteger" in {node.op_type for node in onnx.load(out).graph.node}
    assert ExportedModel(out).run(TESTS)[1][:1] == pytest.approx(
        ExportedModel(out).run(TESTS[:1])[1], abs=1e-4
    )


@pytest.mark.parametrize("fault", ["differs", "inexpressible"])
def test_a_failed_export_names_the_method_and_keeps_the_old_file(
    fault, cps_model, exported, run, tmp_path, monkeypatch
):
    import torch

    from everlearn.train.heads import LinearHead

    def forward(head, features, usual=LinearHead.forward):
        logits = usual(head, features)
        if not torch.jit.is_tracing():
            return logits
        return logits * 0.9 if fault == "differs" else logits.lgamma()

    monkeypatch.setattr(LinearHead, "forward", forward)
    (out := tmp_path / "out.onnx").write_bytes(old := exported[2].read_bytes())
    status, _, noted = run("export", cps_model, out)
    assert (status, "cps model" in noted, out.read_bytes()) == (1, True, old)


@pytest.mark.parametrize(
    ("method", "writer", "own_images"),
    [
        ("auto", "encoders.graph", False),
        ("auto", "encoders.graph", True),
        torch_case("ranpac", "export.tracing", True),
    ],
)
def test_an_int8_export_that_disagrees_keeps_the_old_file(
    method, writer, own_images, exported, teach, run, data_set, tmp_path, monkeypatch
):
    writer = import_module(f"everlearn.{writer}")

    def coarse(weight, usual=writer.weight_levels):
        levels, scales = usual(weight)
        return levels[::-1].copy(), scales

    (_, model, _), out = exported, tmp_path / "out.onnx"
    if method != "auto":
        teach(model := tmp_path / "model", method)
    words = ["export", model, out, "--precision", "int8", *["--check", data_set] * own_images]
    assert run(*words)[0] == 0
    old = out.read_bytes()
    monkeypatch.setattr(writer, "weight_levels", coarse)
    status, _, noted = run(*words)
    assert (status, "nothing was written" in noted, out.read_bytes()) == (1, True, old)


def test_only_an_export_is_replaced_by_one(exported, run, tmp_path):
    (_, model, file), out = exported, tmp_path / "out.onnx"
    foreign = onnx.load(file)
    del foreign.metadata_props[:]
    for content in (b"path,label", model.read_bytes(), foreign.SerializeToString()):
        out.write_bytes(content)
        status, _, noted = run("export", model, out)
        assert (status, "not a whole export" in noted, out.read_bytes()) == (1, True, content)


def test_wrong_calls_and_files_are_explained(exported, run, photos, tmp_path):
    _, model, file = exported
    out = tmp_path / "out.onnx"
    for words in (
        ("export", model, tmp_path / "out"),
        ("export", model, out, "--opset", 9),
        ("export", model, out, "--precision", "bfloat16"),
        ("predict", file, photos, "--memory", "1GB"),
        ("learn", file, photos / "first"),
        ("undo", file),
    ):
        assert run(*words)[0] == 2
    for key, value, advice in (("format", "3", "newer"), ("classes", "[1", "damaged")):
        graph = onnx.load(file)
        next(each for each in graph.metadata_props if each.key.endswith(key)).value = value
        onnx.save(graph, out)
        with pytest.raises(EverlearnError, match=advice):
            Predictor(out)
    out.write_bytes(file.read_bytes()[:-3000])
    with pytest.raises(EverlearnError, match="cannot open"):
        Predictor(out)
