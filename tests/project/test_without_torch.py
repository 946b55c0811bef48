"""The default's whole life in an environment with no torch, which `scripts/install` makes."""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import httpx
import numpy as np
import pytest
from helpers.loopback import free_port
from helpers.marks import HAS_TORCH
from helpers.pictures import COLOURS, tinted
from helpers.stored import FORMAT_1, FROZEN, LIVES, MODELS, weights_of

from everlearn.bench.datasets import write_images

PYTHON = Path(sys.prefix, "core/bin/python") if HAS_TORCH else sys.executable


def core(*words):
    command = [PYTHON, "-m", "everlearn", *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True)


def results(*words):
    done = core(*words, "--json")
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def result(*words):
    [only] = results(*words)
    return only


def test_the_environment_has_no_torch():
    done = subprocess.run([PYTHON, "-c", "import torch"], capture_output=True, text=True)
    assert "No module named 'torch'" in done.stderr


@pytest.mark.parametrize("method", ["auto", "slda", "ncm"])
def test_a_model_lives_its_whole_life(method, backbone, photos, tmp_path):
    model, exported, test = tmp_path / "model", tmp_path / "model.onnx", photos / "test"
    result("learn", model, photos / "first", "--method", method, "--backbone", backbone)
    assert result("learn", model, photos / "second")["new_classes"] == ["blue", "yellow"]
    assert result("eval", model, test)["accuracy"] == 1
    assert result("calibrate", model, test, "--rate", 0.2)["images"] == 16
    assert result("export", model, exported, "--check", test)["agreement"] == 1
    for each in (model, exported):
        assert {line["label"] for line in results("predict", each, test / "blue")} == {"blue"}
    assert "lime" in result("rename", model, "green", "lime")["classes"]
    assert result("forget", model, "lime", "red")["classes"] == ["blue", "yellow"]
    assert len(result("undo", model)["classes"]) == len(COLOURS)
    assert result("info", model)["tasks"] == 2
    assert "red" not in result("rename", model, "red", "blue", "--merge")["classes"]
    assert result("merge", tmp_path / "merged", model)["images"]["blue"] == 16


def test_the_demo_runs(tmp_path):
    assert core("demo", tmp_path).returncode == 0
    assert result("eval", tmp_path / "digits.safetensors", tmp_path / "test")["accuracy"] > 0.9


def test_the_service_learns_and_answers(model, photos):
    port = free_port()
    blue = [("images", at.read_bytes()) for at in (photos / "second" / "blue").iterdir()]
    command = [PYTHON, "-m", "everlearn", "serve", model, "--port", str(port)]
    transport = httpx.HTTPTransport(retries=8)  # until it listens
    with (
        subprocess.Popen(command) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", transport=transport, timeout=60) as web,
    ):
        try:
            job = web.post("/learn", data={"label": "blue"}, files=blue).json()
            while job["state"] in ("waiting", "running"):
                time.sleep(0.1)
                job = web.get(f"/jobs/{job['id']}").json()
            answer = web.post("/predict?attention=true", files=blue[:1]).json()
        finally:
            server.terminate()
    assert job["state"] == "done"
    assert answer["predictions"][0]["label"] == "blue"
    assert answer["predictions"][0]["attention"]


@pytest.mark.parametrize(
    "options",
    [("--method", "cps"), ("--set", "prompts=shared"), ("--device", "cuda")],
    ids=lambda options: options[1],
)
def test_what_needs_torch_gives_the_install_command(options, backbone, photos, tmp_path):
    done = core("learn", tmp_path / "model", photos / "first", "--backbone", backbone, *options)
    [line] = done.stderr.splitlines()
    assert (done.returncode, line.split(" -m ")[1]) == (1, 'pip install "everlearn[train]"')
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize("name", MODELS)
def test_any_model_is_described_renamed_and_undone_without_its_backbone(name, tmp_path):
    model = shutil.copy(FORMAT_1 / f"{name}.safetensors", tmp_path)
    described = result("info", model)
    first, *others = described["classes"]
    assert result("rename", model, first, "new")["classes"] == ["new", *others]
    assert result("undo", model)["classes"] == [first, *others]
    if name in FROZEN:
        assert result("forget", model, first)["classes"] == others


@pytest.mark.parametrize("name", FROZEN)
def test_a_stored_model_answers_undoes_and_learns_on(name, backbone, tmp_path):
    life, moved = LIVES[name], ("--backbone", weights_of(name, backbone))
    write_images(np.load(FORMAT_1 / "images.npy"), tmp_path / "images")
    images, labels = tinted([1, 5], 4, seed=3)
    for place in (0, 4):
        write_images(images[place : place + 4], tmp_path / "task" / labels[place])

    def answers(*change):
        model = shutil.copy(FORMAT_1 / f"{name}.safetensors", tmp_path)
        if change:
            result(change[0], model, *change[1:], *moved)
        lines = results("predict", model, tmp_path / "images", *moved)
        return [[at["label"], pytest.approx(at["score"], abs=1e-3), at["unknown"]] for at in lines]

    assert answers() == life["opened"]
    # Its scores and limits are measured anew after a task, so only its sure labels must stay.
    pairs = zip(answers("learn", tmp_path / "task"), life["taught"], strict=True)
    assert all(ours[0] == label for ours, (label, score, _) in pairs if score > 0.5)
    if life["undone"]:
        assert answers("undo") == life["undone"]
