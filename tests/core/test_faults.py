"""Kills, full disks, interruptions and rival writers lose nothing."""

import errno
import multiprocessing
import os
import random
import signal
import socket
import subprocess
import sys
import time
from collections import Counter

import pytest
from helpers.commands import COMMAND, everlearn
from helpers.models import QUICK, same, write_backbone
from helpers.pictures import tinted
from safetensors.numpy import load

from everlearn import EverlearnError, Learner
from everlearn.model.file_format import ModelFiles
from everlearn.runtime.files import locked

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs signals and limits")
TASK = tinted([1, 2], 8)
CALLS = 70
"""More than the calls and returns that `faulty_process` counts while the model is saved."""


def visible(folder):
    return sorted(path.name for path in folder.iterdir() if path.suffix != ".lock")


@posix
@pytest.mark.parametrize("method", ["auto", "cps"])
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

    before = taught_once(method)
    for _ in range(2):  # the first also starts the server
        model.write_bytes(before)
        start = time.perf_counter()
        assert learn() == 0
    seconds, size, unbroken = (
        time.perf_counter() - start,
        model.stat().st_size,
        load(model.read_bytes()),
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
            assert visible(model.parent) == [model.name]
        assert len(ModelFiles().read(model).card.history) == 2
        assert same(load(model.read_bytes()), unbroken)
    print(dict(outcomes))


def test_a_read_only_folder_is_refused_before_the_task(model, monkeypatch):
    def refuse(*place):
        raise OSError(errno.EROFS, "Read-only file system")

    learner, steps = Learner.load(model), []
    monkeypatch.setattr(os, "open", refuse)  # root may write to any folder
    with pytest.raises(EverlearnError, match="Read-only"):
        learner.learn(TASK, save_to=model, progress=lambda *step: steps.append(step))
    assert (steps, Learner.load(model).classes) == ([], ["green", "red"])


def interrupt(learner, task, path, epoch, **options):
    def progress(activity, done, total):
        if activity.startswith(f"epoch {epoch}/"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        learner.learn(task, save_to=path, progress=progress, **options)


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("auto", {"prompts": "shared"}),
        ("cps", {}),
        ("cps", {"training.reused_views": 1}),
        ("c-prompt", {"prompts.length": 2}),
        ("er", {"training.rate": 0.001}),
        ("ranpac", {"prompts": "shared", "head.width": 20}),
    ],
    ids=str,
)
def test_a_task_resumes_with_the_result_of_an_unbroken_run(
    backbone, method, settings, tensors_of, tmp_path
):
    def new():
        return Learner(backbone, method=method, settings=QUICK | settings)

    task, path, activities = (
        tinted([1, 2], 20, spread=75) if method == "auto" else TASK,
        tmp_path / "m",
        [],
    )
    (unbroken := new()).learn(task)
    for epoch in (2, 5):
        interrupt(new(), task, path, epoch)
    new().learn(task, save_to=path, progress=lambda activity, *_: activities.append(activity))
    assert {each[:9] for each in activities if each.startswith("epoch")} == {"epoch 5/5"}
    assert same(tensors_of(Learner.load(path)), tensors_of(unbroken))
    assert visible(tmp_path) == ["m"]


@pytest.mark.parametrize("change", ["seed", "epochs", "pixels", "labels", "damage"])
def test_only_the_very_same_task_resumes(cps_model, change, tensors_of):
    interrupt(Learner.load(cps_model), TASK, cps_model, 2, epochs=3)
    images, labels = TASK
    task = (
        [255 - images[0], *images[1:]] if change == "pixels" else images,
        labels[::-1] if change == "labels" else labels,
    )
    options = {"seed": int(change == "seed"), "epochs": 3 + (change == "epochs")}
    [epoch] = cps_model.parent.glob(".*.epoch")
    if change == "damage":
        epoch.write_bytes(epoch.read_bytes()[:-4] + b"junk")
    fresh, learner = Learner.load(cps_model), Learner.load(cps_model)
    fresh.learn(task, **options)
    learner.learn(task, save_to=cps_model, **options)
    assert same(tensors_of(learner), tensors_of(fresh))


def started(*words, until):
    # A shell's background job ignores Ctrl-C, and its children would inherit that.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = subprocess.Popen([COMMAND, *map(str, words)], stderr=subprocess.PIPE, text=True)
    signal.signal(signal.SIGINT, before)
    assert any(until in line for line in process.stderr)
    return process


@posix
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


def test_a_loss_that_is_not_finite_stops_the_task_whatever_its_gradient(cps_model, monkeypatch):
    from everlearn.train.heads import LinearHead

    loss, before = LinearHead.loss, cps_model.read_bytes()
    monkeypatch.setattr(LinearHead, "loss", lambda *given: loss(*given) + float("inf"))
    with pytest.raises(EverlearnError, match="not finite"):
        Learner.load(cps_model).learn(TASK, save_to=cps_model)
    assert (cps_model.read_bytes(), visible(cps_model.parent)) == (before, [cps_model.name])


def test_statistics_that_overflow_are_never_adopted(weights, tmp_path):
    huge = write_backbone(tmp_path, weights | {"norm.weight": weights["norm.weight"] * 1e25})
    learner = Learner(huge, method="slda")
    with pytest.raises(EverlearnError, match="not finite"):
        learner.learn(TASK)
    assert learner.classes == []


def test_with_no_network_the_message_says_how_to_bring_the_weights(photos, tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{deaf.getsockname()[1]}", "NO_PROXY": "127.0.0.1"}
        words = ("learn", tmp_path / "model", photos / "first")
        done = everlearn(*words, check=False, HF_HUB_CACHE=str(tmp_path), **hub)
    [line] = done.stderr.splitlines()  # so there were no retries
    assert (done.returncode, "into a folder" in line) == (1, True)


@pytest.mark.parametrize("method", ["auto", "cps"])
@pytest.mark.parametrize("seed", range(3))
def test_any_sequence_of_changes_keeps_names_and_undo_exact(
    backbone, method, seed, tensors_of, tmp_path
):
    def answered(learner):
        """With classes by their place, which renaming leaves alone."""
        found = learner.predict(TASK[0][::8]) if learner.classes else []
        return [(learner.classes.index(each.label), each.score, each.unknown) for each in found]

    rng, path, learner = random.Random(seed), tmp_path / "model", Learner(backbone, method=method)
    classes, previous = [], None
    for step in range(16):
        change = rng.choice(
            ["learn", "forget", "rename", "undo", "purge"] if classes else ["learn"]
        )
        now = classes, tensors_of(learner), answered(learner)
        if change == "learn":
            images, labels = tinted(rng.sample(range(6), 2), rng.randint(1, 3), step)
            learner.learn(images, labels, epochs=1)
            classes, previous = list(dict.fromkeys(classes + labels)), now
        elif change == "forget":
            learner.forget(gone := rng.choice(classes))
            classes, previous = [name for name in classes if name != gone], now
        elif change == "rename":
            learner.rename(old := rng.choice(classes), f"n{step}")
            classes, previous = [f"n{step}" if name == old else name for name in classes], now
            assert same(tensors_of(learner), now[1])
            assert answered(learner) == now[2]
        elif change == "purge":
            learner.forget(purge=True)
            previous = None
        elif previous is None:
            with pytest.raises(EverlearnError, match="nothing to undo"):
                learner.undo()
        else:
            learner.undo()
            assert same(tensors_of(learner), previous[1])
            assert answered(learner) == previous[2]
            classes, previous = previous[0], None
        answers = answered(learner)
        learner.save(path)
        if rng.random() < 0.5:
            learner = Learner.load(path)
        assert learner.classes == classes
        assert answered(learner) == answers
