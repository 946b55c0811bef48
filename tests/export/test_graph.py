"""Exports of a frozen backbone against other runtimes' rules. `test_writing.py` has the rest."""

import pytest
from helpers.paths import DATA
from helpers.portability import opencv_4_refusals, tensorrt_refusals


@pytest.fixture
def export(run, tmp_path):
    def export(name, *options):
        model, out = DATA / "format-2" / f"{name}.safetensors", tmp_path / "out.onnx"
        status, _, noted = run("export", model, out, "--backbone", DATA / "dinov2", *options)
        assert status == 0, noted
        return out

    return export


@pytest.mark.parametrize("opset", [14, 17, 20])
@pytest.mark.parametrize("name", ["auto-int8", "auto-calibrated", "auto-prompts"])
def test_a_float32_export_keeps_to_tensorrts_rules(name, opset, export):
    assert tensorrt_refusals(export(name, "--opset", opset)) == set()


def test_the_default_export_holds_nothing_that_stops_opencv_4(export):
    assert opencv_4_refusals(export("auto-int8")) == set()


def test_the_rules_find_what_is_wrong_with_older_exports():
    float32, int8 = (DATA / "format-2" / f"auto-{name}.onnx" for name in ("float32", "int8"))
    assert {"Reshape gives UINT8", "Transpose takes UINT8"} <= tensorrt_refusals(float32)
    assert "MatMulInteger is not a checked operator" in tensorrt_refusals(int8)
    assert opencv_4_refusals(float32) == {"ReduceSum of a constant"}
