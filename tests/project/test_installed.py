"""The installed command in processes of its own, with the real default backbone."""

import json
import subprocess
import sys

import numpy as np
import pytest
from helpers.commands import COMMAND, everlearn
from helpers.marks import needs_torch, torch_case
from PIL import Image

from everlearn.bench.datasets import digit_images, write_images
from everlearn.runtime.units import MIB, parse_bytes

WATCH_PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
on_glibc = pytest.mark.skipif(sys.platform != "linux", reason="the heap is measured for glibc")


def imports_of(*words):
    lines = everlearn(*words, PYTHONPROFILEIMPORTTIME="1").stderr.splitlines()
    return {line.rpartition("|")[2].strip() for line in lines}


@needs_torch
def test_two_tasks_of_real_images_from_folders_to_predictions(tmp_path):
    first, second, test = (tmp_path / name for name in ("first", "second", "test"))
    model, digits = tmp_path / "digits.safetensors", digit_images()
    for name, task in {"zero": first, "one": first, "two": second, "three": second}.items():
        write_images(digits[name][:48], task / name)
        write_images(digits[name][-20:], test / name)
    everlearn("learn", model, first, "--method", "cps", "--size", 56, "--epochs", 5)
    assert json.loads(everlearn("eval", model, test, "--json").stdout)["accuracy"] > 0.9
    everlearn("learn", model, second, "--epochs", 5)
    lines = everlearn("predict", model, test / "zero", test / "three", "--json").stdout.splitlines()
    right = [f"/{line['label']}/" in line["path"] for line in map(json.loads, lines)]
    assert len(right) == 40
    assert np.mean(right) > 0.5  # chance is a quarter


def assert_the_named_cap_is_met(model, *words, slack):
    learn = ["learn", model, *words, "--device", "cpu", "--json", "--memory"]
    # The first start may build the backbone's graph, which takes memory that no later one needs.
    _, refusal = (everlearn(*learn, "100MB", check=False) for _ in range(2))
    assert refusal.returncode == 1
    assert not model.exists()
    cap = refusal.stderr.split()[-1].rstrip(".")
    # Watched from outside to its very end, by a parent too small to pass its own peak on.
    watcher = [sys.executable, "-c", WATCH_PEAK, COMMAND, *map(str, learn), cap]
    report, kilobytes = subprocess.check_output(watcher, text=True).splitlines()
    peak = int(kilobytes) * 1024
    assert parse_bytes(cap) - slack * MIB < peak <= parse_bytes(cap)
    assert json.loads(report)["peak_memory_bytes"] == pytest.approx(peak, abs=8 * MIB)


@on_glibc
@pytest.mark.parametrize("method", ["auto", torch_case("cps")])
def test_the_smallest_cap_is_named_and_then_met(method, tmp_path):
    rng = np.random.default_rng(0)
    for number in range(4):
        (tmp_path / "data" / f"{number % 2}").mkdir(parents=True, exist_ok=True)
        noise = Image.fromarray(rng.integers(256, size=(30, 40, 3), dtype=np.uint8))
        noise.resize((8000, 6000) if number else (2000, 1500)).save(
            tmp_path / "data" / f"{number % 2}" / f"{number}.jpg"
        )
    words = (tmp_path / "data", "--method", method, "--epochs", 3)
    assert_the_named_cap_is_met(tmp_path / "model", *words, slack=80)


@on_glibc
def test_the_cap_holds_for_thousands_of_classes_of_one_image(tmp_path):
    for number, pixels in enumerate(np.random.default_rng(0).integers(256, size=(3000, 4, 4, 3))):
        (tmp_path / "data" / f"{number}").mkdir(parents=True)
        Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / "data" / f"{number}" / "0.png")
    words = (tmp_path / "data", "--size", 14, "--set", "head.views=1")
    assert_the_named_cap_is_met(tmp_path / "model", *words, slack=150)


def test_help_and_info_do_without_torch(model):
    assert not {"torch", "numpy", "PIL"} & imports_of("--help")
    assert {"torch", "safetensors"} & imports_of("info", model) == {"safetensors"}


def test_the_default_leaves_an_installed_torch_alone(model, photos):
    assert "torch" not in imports_of("learn", model, photos / "second", "--device", "cpu")


def test_training_imports_nothing_heavy(cps_model, photos):
    imports = imports_of("learn", cps_model, photos / "second", "--memory", "8GB")
    assert "torch" in imports
    assert not {"torch._dynamo", "sympy", "torchvision", "timm", "transformers"} & imports
