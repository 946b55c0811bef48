"""A merge that fails its check names the tasks at fault, and can go on without them."""

import copy
import json
import platform

import pytest
from helpers.models import saved, taught
from helpers.pictures import scenes

from everlearn import CheckFailed, Learner

FIELD = scenes(range(4), 10, seed=7)
CHECK = list(zip(*FIELD, strict=True))


@pytest.fixture(scope="module")
def start(backbone):
    learner = taught(backbone, range(4), count=20)
    learner.merge(copy.copy(learner))
    return learner


@pytest.fixture
def shops(start):
    """Each has taught one class a little more."""
    devices = [copy.copy(start) for _ in range(6)]
    for at, device in enumerate(devices):
        device.learn(scenes([at % 4], 3, seed=10 + at))
    return devices


@pytest.mark.parametrize("slips", [1, 2])
def test_the_slips_are_named_and_only_they_are_skipped(start, shops, slips):
    ids = [shops[at].learn(scenes([at], 30, seed=20)[0], f"beet {at}").id for at in range(slips)]
    hub = copy.copy(start)
    with pytest.raises(CheckFailed, match=f"{ids[0]} from {platform.node()}") as failure:
        hub.merge(shops, check=CHECK, max_drop=0.05)
    assert (sorted(failure.value.check.at_fault), hub.version) == (sorted(ids), start.version)

    report = hub.merge(shops, check=CHECK, max_drop=0.05, skip_faulty=True)
    assert (report.passed, sorted(report.at_fault)) == (True, sorted(ids))
    assert hub.info().images == {"0": 26, "1": 26, "2": 23, "3": 23}
    shops[0].merge(hub)
    assert (shops[0].version, hub.info().undo) == (hub.version, None)
    assert hub.merge(shops, check=CHECK, max_drop=0.05).at_fault == []


@pytest.mark.parametrize("purge", [False, True])
def test_a_class_that_would_be_forgotten_is_a_loss(start, shops, purge):
    shops[0].forget("3", purge=purge)
    with pytest.raises(CheckFailed) as failure:
        copy.copy(start).merge(shops[:2], check=CHECK, max_drop=0)
    worst = failure.value.check.suffered[0]
    assert (worst.label, worst.accuracy_after) == ("3", 0)


def test_skipping_a_forget_restores_the_class(start, shops):
    shops[0].forget("3")
    (hub := copy.copy(start)).merge(shops[:2], check=CHECK, max_drop=0.1, skip_faulty=True)
    assert hub.info().images["3"] == 20


def test_a_forget_that_a_round_has_accepted_is_no_loss_in_the_next(
    start, shops, field, tmp_path, run
):
    shops[0].forget("2")
    (hub := copy.copy(start)).merge(shops[0])
    paths = [saved(each, tmp_path / f"m{at}") for at, each in enumerate([hub, shops[1]])]
    words = ("--check", field, "--max-drop", 0.1)
    status, said, _ = run("merge", tmp_path / "out", *paths, *words, "--skip-faulty", "--json")
    assert (status, json.loads(said)["classes"]) == (0, ["0", "1", "3"])
    assert run("merge", paths[1], tmp_path / "out", *words)[0] == 1  # it is new to this device
    assert "2" in Learner.load(paths[1]).classes


def test_skipping_needs_a_check(model, run, tmp_path):
    assert run("merge", tmp_path / "out", model, "--skip-faulty")[0] == 2
