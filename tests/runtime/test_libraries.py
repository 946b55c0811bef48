"""No telemetry, and no abort with cores offline. `scripts/arm` tries a real Arm build."""

import os
import subprocess
import sys

import pytest
from helpers.paths import DATA

MODEL = [DATA / "format-2" / "auto-float32.safetensors", "--backbone", DATA / "dinov2"]
EXPORT = [DATA / "format-2" / "auto-float32.onnx"]
# Every Python that the test starts runs this first. It leaves the real ONNX Runtime in place.
BOARD = """
import os, pathlib, platform, resource, sys

platform.machine = lambda: {machine!r}
cores = {{"/sys/devices/system/cpu/online": {online!r}, "/sys/devices/system/cpu/present": "0-5"}}
read_text = pathlib.Path.read_text
pathlib.Path.read_text = lambda path, *given, **named: (
    cores.get(str(path)) or read_text(path, *given, **named)
)

def abort_at_import(event, arguments):
    if {aborts} and event == "import" and arguments[0] == "onnxruntime":
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.abort()

sys.addaudithook(abort_at_import)
with open({starts!r}, "a") as starts:
    starts.write("start ")
"""

on_a_board = pytest.mark.skipif(sys.platform != "linux", reason="the board runs Linux")


def test_no_library_reports_its_use_even_if_the_host_imported_it_first():
    program = """
import contextlib, onnxruntime, huggingface_hub.utils
silenced = []
onnxruntime.disable_telemetry_events = lambda: silenced.append(True)
from everlearn import EverlearnError, Predictor
from everlearn.encoders.locate import locate
for use in (lambda: Predictor(onnxruntime.__file__), lambda: locate("someone/vit")):
    with contextlib.suppress(EverlearnError):
        use()
assert silenced and "torch" not in huggingface_hub.utils.build_hf_headers()["user-agent"]
"""
    settings = {name: value for name, value in os.environ.items() if "TELEMETRY" not in name}
    settings |= {"HF_HUB_OFFLINE": "1", "ORT_DISABLE_TELEMETRY": "1"}
    assert subprocess.run([sys.executable, "-c", program], env=settings).returncode == 0


@pytest.fixture
def predict(photos, tmp_path):
    """Gives the command's result, and how many Pythons it took."""

    def predict(model, *, aborts, machine="aarch64", online="0-3", version="1.23.2"):
        starts = tmp_path / "starts"
        board = BOARD.format(machine=machine, online=online, aborts=aborts, starts=str(starts))
        (tmp_path / "sitecustomize.py").write_text(board)
        (record := tmp_path / f"onnxruntime-{version}.dist-info").mkdir()
        (record / "METADATA").write_text(f"Name: onnxruntime\nVersion: {version}\n")
        paths = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
        done = subprocess.run(
            [sys.executable, "-m", "everlearn", "predict", *model, photos / "test" / "red"],
            env=os.environ | {"PYTHONPATH": paths},
            capture_output=True,
            text=True,
        )
        return done, len(starts.read_text().split())

    return predict


@on_a_board
@pytest.mark.parametrize("model", [MODEL, EXPORT], ids=["model", "export"])
def test_one_line_names_the_power_mode_in_place_of_the_abort(model, predict):
    done, pythons = predict(model, aborts=True)
    assert (done.returncode, pythons) == (1, 2)
    [line] = done.stderr.splitlines()
    assert line.startswith("Error: ONNX Runtime before 1.27 crashes")
    assert "nvpmodel" in line


@on_a_board
def test_offline_cores_that_do_no_harm_are_not_refused(predict):
    done, _ = predict(EXPORT, aborts=False)
    assert (done.returncode, len(done.stdout.splitlines())) == (0, 4)


@on_a_board
@pytest.mark.parametrize("board", [{"online": "0-5"}, {"version": "1.27.0"}, {"machine": "x86_64"}])
def test_other_machines_start_no_second_process(board, predict):
    done, pythons = predict(EXPORT, aborts=False, **board)
    assert (done.returncode, pythons) == (0, 1)
