"""Adding a method from outside the package, by the examples in `docs/extending.md`."""

import os
import re
import sys
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import ClassVar
from unittest.mock import patch

import pytest

pytest.importorskip("torch")

import torch
from helpers.commands import everlearn
from helpers.paths import ROOT
from safetensors.torch import load_file
from torch.testing import assert_close

from everlearn import EverlearnError, Learner, SettingError
from everlearn.bench import report
from everlearn.bench.records import DataProtocol, Run
from everlearn.bench.sweep import added_files
from everlearn.extend import CrossEntropy, Objective, add_method
from everlearn.recipes.catalogue import METHODS

PAGE = (ROOT / "docs/extending.md").read_text("utf-8")
LOSS, PARTS = re.findall("```python\n(.*?)```", PAGE, re.S)


def install(code, folder):
    (folder / "anchored.py").write_text(code)
    (installed := folder / "anchored-1.dist-info").mkdir(exist_ok=True)
    (installed / "METADATA").write_text("Name: anchored\nVersion: 1\n")
    [entry] = re.findall(r"entry-points\.(.*?)\n\n", PAGE, re.S)
    (installed / "entry_points.txt").write_text("[" + entry.replace('"', ""))


def test_added_parts_learn_and_an_edit_makes_bench_run_them_again(
    backbone, data_set, tmp_path, run, monkeypatch, light_runs
):
    monkeypatch.setattr(report, "_figures", lambda *_: [])
    words = ("bench", data_set, "--method", "single", "--backbone", backbone, "--epochs", 3)

    def benched(code):
        (tmp_path / "single.py").write_text(code)
        monkeypatch.setitem(sys.modules, "single", module := ModuleType("single"))
        module.__file__ = str(tmp_path / "single.py")
        with patch.dict(METHODS):
            exec(code, vars(module))
            return run(*words, "--out", tmp_path / "out")

    assert benched(PARTS)[0] == 0
    assert "1 of 1 runs were finished before" in benched(PARTS)[2]
    status, _, noted = benched(PARTS.replace("query.attention", "query.scores"))
    [trace] = re.findall(r"See (.*)\.\n", noted)
    assert (status, "in priorities" in Path(trace).read_text()) == (1, True)


def test_the_method_added_from_outside_works_in_the_command(backbone, photos, tmp_path):
    install(LOSS, tmp_path)

    def learned(weight):
        model, settings = (
            tmp_path / f"{weight}",
            ["--set", f"loss.weight={weight}", "--epochs", "3"],
        )
        words = ["learn", model, photos / "first", "--method", "anchored", "--backbone", backbone]
        everlearn(*words, *settings, PYTHONPATH=os.pathsep.join([str(tmp_path), *sys.path]))
        return load_file(model)["prompts.current.prompts"]

    plain = Learner(backbone, method="cps")
    plain.learn(photos / "first", epochs=3)
    plain.save(tmp_path / "plain")
    expected = load_file(tmp_path / "plain")["prompts.current.prompts"]
    assert torch.equal(learned(0), expected)
    assert not torch.equal(learned(5), expected)
    with pytest.raises(EverlearnError, match="package that added"):
        Learner.load(tmp_path / "5")


def test_an_added_method_may_not_take_a_name_that_is_in_use():
    class Unnamed(CrossEntropy):
        pass

    with pytest.raises(SettingError, match="already a method"):
        add_method("cps", "", like="coda")
    with pytest.raises(SettingError, match="Give Unnamed a `name`"):
        add_method("new", "", like="coda", loss=Unnamed())


def test_an_added_method_must_fit_in_a_model_file():
    @dataclass(frozen=True)
    class Listed(CrossEntropy):
        name: ClassVar[str] = "listed"
        blocks: tuple[int, ...] = (1, 2)

    with pytest.raises(SettingError, match=r"cannot hold loss\.blocks"):
        add_method("new", "", like="coda", loss=Listed())


def test_a_named_file_needs_no_package_and_an_edit_to_its_helper_repeats_the_run(
    backbone, data_set, tmp_path
):
    code = LOSS.replace("self.weight * drift", "scaled(self.weight) * drift")
    (tmp_path / "mine.py").write_text(f"from helpers.scale import scaled\n{code}")
    (tmp_path / "helpers").mkdir()

    def noted(factor):
        (tmp_path / "helpers" / "scale.py").write_text(f"scaled = lambda weight: {factor} * weight")
        words = ["bench", data_set, "--method", "anchored", "--backbone", backbone, "--epochs", 3]
        return everlearn("--import", tmp_path / "mine.py", *words, "--out", tmp_path / "out").stderr

    assert ["finished before" in noted(factor) for factor in (1, 1, 22)] == [False, True, False]


def test_the_file_that_adds_a_method_counts_as_its_code_without_a_part(tmp_path, monkeypatch):
    code = "from everlearn.extend import add_method\nadd_method('plain', '', like='cps')"
    (file := tmp_path / "only_adds.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    with patch.dict(METHODS), patch.dict(sys.modules):
        import_module("only_adds")
        found = [added_files(Run(DataProtocol(), 0, {}, method)) for method in ("plain", "cps")]
    assert found == [[file], []]


@pytest.mark.parametrize(
    ("like", "settings", "cause"),
    [
        ("slda", {}, "never be used"),
        ("auto", {}, "never be used"),
        ("ranpac", {}, "never be used"),
        ("cps", {"training.reused_views": 2}, "needs images"),
    ],
)
def test_an_added_loss_is_never_passed_over(like, settings, cause, backbone):
    with patch.dict(METHODS):
        exec(LOSS.replace('like="cps"', f'like="{like}"'), {})
        with pytest.raises(SettingError, match=cause):
            Learner(backbone, method="anchored", settings=settings)


@pytest.mark.parametrize("like", ["os-prompt", "ft"])
def test_the_example_loss_works_with_no_query_pass(like, backbone, photos):
    with patch.dict(METHODS):
        exec(LOSS.replace('like="cps"', f'like="{like}"'), {})
        assert Learner(backbone, method="anchored").learn(photos / "first", epochs=1).images == 16


def test_a_loss_reaches_the_previous_model(backbone, photos):
    seen = []

    class Looking(Objective):
        def __call__(self, vit, examples):
            seen.append((self.previous(examples), examples.pixels))
            return super().__call__(vit, examples)

    @dataclass(frozen=True)
    class Look(CrossEntropy):
        name: ClassVar[str] = "look"

        def build(self, classifier, task):
            return Looking(classifier, task)

    with patch.dict(METHODS):
        add_method("looking", "", like="coda", loss=Look())
        (learner := Learner(backbone, method="looking")).learn(photos / "first", epochs=1)
        assert {old for old, _ in seen} == {None}
        before = learner._loaded.method.encoder
        learner.learn(photos / "second", epochs=2)
    old, pixels = seen[-1]
    assert_close(old.features, before.tokens(pixels)[:, 0])
    assert_close(old.logits, before.network.head(old.features))
