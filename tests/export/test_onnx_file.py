"""Writing an export a piece at a time, and `everlearn info` on one."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
from helpers.memory import traced_peak_bytes
from helpers.paths import DATA

from everlearn import Predictor
from everlearn.export.onnx_file import write_onnx

EXPORT = DATA / "format-2" / "auto-float32.onnx"
WITHOUT_ONNX = """
import sys
for name in ("torch", "onnx", "onnxruntime"):
    sys.modules[name] = None
from everlearn.cli.app import main
main()
"""


@pytest.mark.parametrize(
    "path", sorted(DATA.glob("format-*/*.onnx")), ids=lambda at: "/".join(at.parts[-2:])
)
def test_an_export_of_each_format_is_described(path, run):
    stored = {
        each.key.removeprefix("everlearn."): json.loads(each.value)
        for each in onnx.load(path).metadata_props
    }
    preprocessing, predictor = stored.pop("preprocessing"), Predictor(path)
    status, said, _ = run("info", path, "--json")
    assert status == 0
    assert json.loads(said).items() >= (stored | preprocessing).items()
    assert json.loads(said).keys() >= {"range", "region", "filter"}
    assert json.loads(said)["version"] == predictor.version

    lines = [line.split(maxsplit=1) for line in run("info", path)[1].splitlines()]
    assert ["version", predictor.version or "not recorded"] in lines
    assert all([key, str(preprocessing[key])] in lines for key in ("size", "view"))
    labels = [[str(number), name] for number, name in enumerate(predictor.classes)]
    assert lines[-len(labels) :] == labels


def test_an_export_and_its_model_share_their_keys(run, tmp_path):
    model, out = DATA / "format-2" / "auto-region.safetensors", tmp_path / "out.onnx"
    assert run("export", model, out, "--backbone", DATA / "dinov2")[0] == 0
    ours, its = (json.loads(run("info", path, "--json")[1]) for path in (out, model))
    same = ["version", "classes", "method", "backbone_sha256", "size", "range", "region"]
    assert ours.keys() & its.keys() == {*same, "format", "precision"}
    assert [ours[key] for key in same] == [its[key] for key in same]
    assert ",".join(f"{share:g}" for share in its["region"]) in run("info", out)[1]


def test_the_weights_are_not_read(run, tmp_path):
    graph, weights = onnx.load(EXPORT), np.zeros(20_000_000, np.uint8)
    graph.graph.initializer.append(onnx.numpy_helper.from_array(weights, "more"))
    onnx.save(graph, path := tmp_path / "large.onnx")
    assert traced_peak_bytes(lambda: run("info", path)) < weights.nbytes / 10
    command = [sys.executable, "-c", WITHOUT_ONNX, "info", path, "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["classes"] == Predictor(EXPORT).classes


def with_property(key, value):
    graph = onnx.load(EXPORT)
    properties = {each.key: each.value for each in graph.metadata_props} | {key: value}
    onnx.helper.set_model_props(graph, properties)
    return graph.SerializeToString()


def test_a_file_that_is_no_whole_export_is_refused_in_one_line(run, tmp_path):
    whole, path, foreign = EXPORT.read_bytes(), tmp_path / "model.onnx", onnx.load(EXPORT)
    del foreign.metadata_props[:]
    assert "There is no model file" in run("info", path)[2]
    for content, advice in (
        (whole[: len(whole) // 2], "not a whole ONNX file"),
        (whole[:-1], "not a whole ONNX file"),
        (bytes(4096), "not a whole ONNX file"),
        (b"\xff" * 4096, "not a whole ONNX file"),
        (EXPORT.with_suffix(".safetensors").read_bytes(), "not a whole ONNX file"),
        (foreign.SerializeToString(), "not exported by everlearn"),
        (with_property("everlearn.format", "3"), "newer everlearn"),
        (with_property("everlearn.classes", "[1"), "damaged"),
    ):
        path.write_bytes(content)
        status, said, noted = run("info", path)
        assert (status, said, noted.count("\n"), advice in noted) == (1, "", 1, True), noted


@pytest.mark.parametrize("more", [0, 100, 2**14, 2**21])
def test_a_file_that_is_written_in_pieces_is_the_one_that_onnx_writes(tmp_path, more):
    model = onnx.load(EXPORT)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(more, np.uint8), "more"))
    whole = model.SerializeToString()
    write_onnx(model, path := tmp_path / "model.onnx")
    assert (onnx.load(path).SerializeToString(), path.stat().st_size) == (whole, len(whole))
