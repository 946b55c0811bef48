"""`everlearn unlearn`, `relabel`, `restore` and `undo`, and what `info` then shows."""

import json
import platform

import pytest

from everlearn import Learner


@pytest.fixture
def slip(model, photos, run):
    """The id of a task that taught blue photos as red."""
    said = run("learn", model, photos / "second" / "blue", "--label", "red", "--json")[1]
    return json.loads(said)["id"]


def test_a_slip_is_found_and_mended(model, slip, photos, run):
    info = json.loads(run("info", model, "--json")[1])
    assert (info["history"][1]["id"], info["history"][1]["device"]) == (slip, platform.node())
    assert slip in [each["id"] for each in info["suspects"]]
    assert list(info["class_accuracy"]) == ["green", "red"]
    assert f"What task {slip} taught as red looks" in run("info", model)[1]

    status, said, _ = run("relabel", model, slip, "blue")
    assert (status, "red from 16 to 8, blue from 0 to 8" in said) == (0, True)
    assert Learner.load(model).evaluate(photos / "test").accuracy == 1
    found = json.loads(run("unlearn", model, slip, "--label", "blue", "--json")[1])
    assert found == {"classes": ["green", "red"], "version": Learner.load(model).version}
    assert json.loads(run("restore", model, slip, "--json")[1])["classes"][-1] == "blue"


def test_an_unlearned_photo_can_be_taught_again(model, slip, photos, run):
    assert run("unlearn", model, slip, "--purge")[0] == 0
    assert "purged" in run("restore", model, slip)[2]
    assert Learner.load(model).learn(photos / "second" / "blue", "red").images == 8


def test_undo_names_the_task_to_restore(model, slip, run):
    assert slip in run("undo", model)[1]
    assert run("undo", model)[0] == 0
    assert run("undo", model)[0] == 1
    assert run("info", model)[1].count("undone") == 2
    assert run("restore", model, slip)[0] == 0
    assert Learner.load(model).info().images == {"red": 8}


def test_teaching_a_photo_under_a_second_name_advises_what_mends_it(model, slip, photos, run):
    noted = run("learn", model, photos / "second" / "blue", "--label", "blue")[2]
    assert f"`unlearn` {slip} with --label 'red'" in noted


def test_info_leads_with_the_worst_class_and_shows_the_settings_that_apply(model, photos, run):
    run("learn", model, photos / "test" / "red", "--label", "rose")
    lines = run("info", model)[1].splitlines()
    assert lines[0].split()[:3] == ["class", "images", "estimated"]
    assert lines[3].split() == ["green", "8", "100%"]
    settings = {line.split()[0] for line in lines if line}
    assert "head.shrinkage" in settings
    assert not any(name.startswith(("training", "optimiser", "tokens")) for name in settings)


@pytest.mark.parametrize("words", [["unlearn"], ["restore"], ["relabel", "new"]])
def test_a_model_whose_features_change_refuses(words, cps_model, run):
    info = Learner.load(cps_model).info()
    assert info.class_accuracy == {"green": None, "red": None}
    status, _, noted = run(words[0], cps_model, info.history[0].id, *words[1:])
    assert (status, f"cannot {words[0]} a task" in noted, "`undo`" in noted) == (1, True, True)
