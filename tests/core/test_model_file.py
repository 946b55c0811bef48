"""Kills, full disks, interruptions and rival writers lose nothing."""

import errno
import multiprocessing
import os
import random
import signal
import subprocess
import time
from collections import Counter

import pytest
from helpers.commands import COMMAND
from helpers.faults import files_left
from helpers.marks import (
    on_posix,
    torch_case,
)
from helpers.models import same
from helpers.pictures import tinted
from safetensors.numpy import load

from everlearn import EverlearnError, Learner
from everlearn.model.arrays import without
from everlearn.model.file_format import read_model
from everlearn.runtime.files import locked

TASK = tinted([1, 2], 8)
CALLS = 70
"""More than the calls and returns that `faulty_process` counts while the model is saved."""


@on_posix
@pytest.mark.parametrize("method", ["auto", torch_case("cps")])
def test_no_kill_or_failed_write_loses_a_model_or_changes_the_result(
    method, taught_once, photos, tmp_path, request
):
    """`--faults 200 -s` is the long run."""
    from helpers import faulty_process

    model = tmp_path / "model.safetensors"
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(
        [
            "everlearn.learner",
            "everlearn.methods.gradient",
            "everlearn.cli.app",
            "filelock",
            "pytest",
        ]
    )

    def learn(*fault):
        words = [str(model), str(photos / "second"), "--epochs", "3", "--device", "cpu"]
        process = processes.Process(target=faulty_process.learn, args=(words, *fault))
        process.start()
        process.join()
        return process.exitcode

    def tensors():
        return without(load(model.read_bytes()), "log")  # which has the task's time

    before = taught_once(method)
    for _ in range(2):  # the first also starts the server
        model.write_bytes(before)
        start = time.perf_counter()
        assert learn() == 0
    seconds, size, unbroken = (
        time.perf_counter() - start,
        model.stat().st_size,
        tensors(),
    )
    faults = {
        "killed after a time": lambda rng: rng.uniform(0, seconds),
        "killed while saving": lambda rng: rng.randrange(CALLS),
        "killed within a write": lambda rng: rng.randrange(size),
        "out of space": lambda rng: rng.randrange(size),
    }
    outcomes, seed = Counter(), 0
    while outcomes.total() < request.config.getoption("faults"):
        fault, seed = list(faults)[outcomes.total() % len(faults)], seed + 1
        model.write_bytes(before)
        if (status := learn(fault, faults[fault](random.Random(seed)))) == 0:
            continue  # it finished before the fault was due
        assert status == 1 if fault == "out of space" else status < 0
        outcomes[fault, "old" if (old := model.read_bytes() == before) else "new"] += 1
        if old:
            assert learn() == 0
            assert files_left(model.parent) == [model.name]
        assert len(read_model(model).card.history) == 2
        assert same(tensors(), unbroken)
    print(dict(outcomes))


def test_a_read_only_folder_is_refused_before_the_task(model, monkeypatch):
    def refuse(*place):
        raise OSError(errno.EROFS, "Read-only file system")

    learner, steps = Learner.load(model), []
    monkeypatch.setattr(os, "open", refuse)  # root may write to any folder
    with pytest.raises(EverlearnError, match="Read-only"):
        learner.learn(TASK, save_to=model, progress=lambda *step: steps.append(step))
    assert (steps, Learner.load(model).classes) == ([], ["green", "red"])


def started(*words, until):
    # A shell's background job ignores Ctrl-C, and its children would inherit that.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = subprocess.Popen([COMMAND, *map(str, words)], stderr=subprocess.PIPE, text=True)
    signal.signal(signal.SIGINT, before)
    assert any(until in line for line in process.stderr)
    return process


@on_posix
def test_ctrl_c_exits_cleanly(cps_model, photos):
    before = cps_model.read_bytes()
    with started(
        "learn", cps_model, photos / "second", "--epochs", 1000, until="epoch 2/"
    ) as process:
        process.send_signal(signal.SIGINT)
        said = process.stderr.read()
    assert (process.returncode, cps_model.read_bytes()) == (130, before)
    assert ("Interrupted" in said, "Traceback" in said) == (True, False)


def test_a_second_command_waits_and_builds_on_the_first(model, photos):
    with locked(model):
        process = started("learn", model, photos / "second", until="Waiting for another writer")
        Learner.load(model).learn(TASK, epochs=1, save_to=model)
    process.communicate()
    assert Learner.load(model).classes == ["green", "red", "1", "2", "blue", "yellow"]


def test_a_learner_is_told_rather_than_write_over_anothers_work(model, tmp_path):
    (link := tmp_path / "link").symlink_to(model)
    first, second = Learner.load(model), Learner.load(link)
    for old, new in [("red", "r"), ("r", "rouge")]:
        first.rename(old, new)
        first.save(model)
    second.forget("green")
    for write in (lambda: second.save(model), lambda: second.learn(TASK, save_to=link)):
        with pytest.raises(EverlearnError, match="Another writer"):
            write()
    second.save(tmp_path / "other")
    with pytest.raises(EverlearnError, match="did not come from it"):
        first.learn(TASK, save_to=tmp_path / "other")
    assert Learner.load(model).classes == ["green", "rouge"]


@pytest.mark.parametrize("call", ["fsync", "replace"])
def test_a_failed_write_leaves_the_old_file_and_nothing_else(model, backbone, call, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    before, learner = model.read_bytes(), Learner(backbone)
    monkeypatch.setattr(os if call == "fsync" else type(model), call, full)
    with pytest.raises(EverlearnError, match="No space left"):
        learner.save(model, overwrite=True)
    assert model.read_bytes() == before
    assert files_left(model.parent) == [model.name]


@pytest.mark.parametrize("content", [None, b"path,label\n1.jpg,cat\n", b"\0" * 99])
def test_a_file_that_the_learner_never_read_is_replaced_only_if_asked(content, model, backbone):
    model.write_bytes(before := content or model.read_bytes())
    learner = Learner(backbone)
    with pytest.raises(EverlearnError, match="overwrite=True"):
        learner.save(model)
    assert model.read_bytes() == before
    learner.save(model, overwrite=True)
    learner.save(model)
    assert Learner.load(model).classes == []


def test_a_file_that_became_something_else_is_kept_and_an_empty_one_is_not(model):
    learner = Learner.load(model)
    model.write_text("path,label")
    with pytest.raises(EverlearnError, match="has changed"):
        learner.save(model)
    model.write_text("")
    learner.save(model)
    assert Learner.load(model).classes == ["green", "red"]


def test_saving_keeps_a_link_and_the_permissions(model, backbone, tmp_path):
    model.chmod(0o640)
    (tmp_path / "link").symlink_to(model)
    Learner(backbone).save(tmp_path / "link", overwrite=True)
    assert read_model(model).card.classes == []
    assert model.stat().st_mode & 0o777 == 0o640
