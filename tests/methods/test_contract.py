"""The contract that every method keeps."""

import sys
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
from helpers.marks import (
    method_cases,
    needs_torch,
)
from helpers.models import QUICK, answering, same, write_backbone
from helpers.pictures import tinted
from safetensors.numpy import load_file

from everlearn import EverlearnError, Learner
from everlearn.methods.backbone import Backbone
from everlearn.recipes.catalogue import METHODS
from everlearn.recipes.parts import Shared

# The miniature backbone's features are shorter than a real one's, and the tasks are tiny.
FITTING = {name: {"training.rate": 0.002} for name in ("ft", "er", "lwf", "joint")} | {
    "ranpac": {"head.width": 200},
}
MIXES = {
    "cps with statistics": ("cps", {"head": "statistics"}),
    "os-prompt with a projection": ("os-prompt", {"head": "projection", "head.width": 200}),
    "l2p on critical patches": ("l2p", {"tokens": "critical", "training.prompt_share": 0.4}),
    "c-prompt with statistics": ("c-prompt", {"head": "statistics", "loss": "cross-entropy"}),
    "shared prompts with the linear head": ("auto", {"prompts": "shared", "head": "masked-linear"}),
    "prompts on trial": ("auto", {"prompts": "shared"}),
}
RECIPES = {method: (method, {}) for method in METHODS} | MIXES
FIRST, SECOND, TESTS = tinted([0, 1], 8), tinted([2, 4], 8), tinted([0, 1, 2, 4], 4, seed=1)
SEQUENTIAL = [name for name in RECIPES if name != "joint"]


def stored(path):
    return answering(load_file(path))


@pytest.fixture(autouse=True)
def one_runtime(monkeypatch):
    """A trial begins on torch and reopens on ONNX Runtime, which rounds differently.

    It stays on torch here, to be compared to the last bit. `test_trial.py` compares the two.
    """
    usual = Backbone.frozen_encoder

    def encoder(backbone, recipe, *, may_train=False):
        return usual(backbone, recipe, may_train=may_train or isinstance(recipe.prompts, Shared))

    monkeypatch.setattr(Backbone, "frozen_encoder", encoder)


@pytest.fixture(scope="module")
def shallow(weights):
    late = tuple(f"blocks.{block}." for block in range(6, 12))
    return {name: each for name, each in weights.items() if not name.startswith(late)}


@pytest.fixture(scope="module")
def life(shallow, tmp_path_factory):
    """A method's unbroken run over two tasks, with its file after each."""
    root = tmp_path_factory.mktemp("lives")
    backbone = write_backbone(root / "vit", shallow, model_args={"num_heads": 2, "depth": 6})

    @cache
    def of(name):
        def new(backbone=backbone):
            method, settings = RECIPES[name]
            return Learner(
                backbone, method=method, settings=QUICK | FITTING.get(method, {}) | settings
            )

        learner, files = new(), []
        for task in [FIRST, SECOND][: 2 if name in SEQUENTIAL else 1]:
            learner.learn(task, seed=3)
            files.append(root / f"{name}{len(files)}")
            learner.save(files[-1])
        return SimpleNamespace(new=new, files=files, answers=learner.predict(TESTS[0]))

    return of


@pytest.mark.parametrize("name", method_cases(RECIPES))
def test_a_separable_task_is_learned(life, name):
    first = Learner.load(life(name).files[0]).evaluate(TESTS)
    assert (first.accuracy, first.images, first.untaught) == (1, 8, ["2", "4"])
    if name in SEQUENTIAL:  # without the old classes, which some methods rightly favour
        learner = Learner.load(life(name).files[1])
        learner.forget(["0", "1"])
        assert learner.evaluate(TESTS).accuracy >= 7 / 8


@pytest.mark.parametrize(
    "name",
    method_cases(
        ["auto", "prompts on trial", "er", "ncm", "slda", "ranpac", "cps with statistics"]
    ),
)
def test_old_classes_are_kept_where_a_method_sees_to_that(life, name):
    assert Learner.load(life(name).files[1]).evaluate(TESTS).accuracy > 0.9


@pytest.mark.parametrize("name", method_cases(RECIPES))
def test_a_score_depends_on_neither_batch_nor_place_nor_task(life, name):
    learner, expected = Learner.load(life(name).files[-1]), life(name).answers
    assert learner.predict(TESTS[0]) == expected
    for places in ([15, 0, 9, 9, 5], [8, 11], [2]):  # both tasks, the second alone, the first alone
        for place, each in zip(
            places, learner.predict([TESTS[0][at] for at in places]), strict=True
        ):
            assert each.label == expected[place].label
            assert each.score == pytest.approx(expected[place].score, abs=1e-4)


@pytest.mark.parametrize("name", method_cases(SEQUENTIAL))
def test_saving_and_loading_equals_an_unbroken_run(life, name, tensors_of):
    first, second = life(name).files
    resumed = Learner.load(first)
    resumed.learn(SECOND, seed=3)
    assert same(tensors_of(resumed), stored(second))


@pytest.mark.parametrize("name", method_cases(RECIPES))
def test_only_the_seed_decides_a_run(life, name, tensors_of):
    def run(seed):
        if torch := sys.modules.get("torch"):
            torch.rand(1)  # moves its global generator, which must not matter
        learner = life(name).new()
        learner.learn(FIRST, seed=seed, epochs=1)
        return tensors_of(learner)

    first = run(1)
    assert same(first, run(1))
    assert same(first, run(2)) == (name in ("ncm", "slda"))


@pytest.mark.parametrize(
    "name", method_cases(name for name in SEQUENTIAL if name not in ("ft", "er", "lwf"))
)
def test_what_is_frozen_stays_frozen(life, name):
    before, after = map(stored, life(name).files)
    assert not any(each.startswith(("backbone.", "replay.")) for each in after)
    for each, old in before.items():
        new = after[each.replace("current", "earlier")]
        if "current" in each or each == "prompts.prefixes":
            assert np.array_equal(new, old)
        elif each in ("prompts.tokens", "prompts.routes.keys", "head.bias"):
            assert np.array_equal(new[: len(old)], old)
            assert not np.array_equal(new[len(old) :], old)
        elif each == "fitted.head.means":  # they follow prompts that move
            assert np.array_equal(new[:2], old) == (name != "cps with statistics")
        elif "dual" in name and each in ("prompts.keys", "prompts.prompts"):
            assert np.array_equal(new[:, :1], old)
    if "head.bias" in before:
        assert np.array_equal(after["head.weight"][:2], before["head.weight"])


@pytest.mark.parametrize("name", method_cases(SEQUENTIAL))
def test_a_class_may_come_again(life, name):
    learner = Learner.load(life(name).files[0])
    assert learner.learn(tinted([1, 2], 8, seed=2)).new_classes == ["2"]
    learner.forget("0")
    assert learner.evaluate(TESTS).accuracy >= 7 / 8


@pytest.mark.parametrize("name", method_cases(RECIPES))
def test_each_change_is_undone_exactly(life, name, tensors_of, tmp_path):
    first, last, path = life(name).files[0], life(name).files[-1], tmp_path / "model"
    if name in SEQUENTIAL:
        learner = Learner.load(last)
        assert learner.undo() == "learning task 2"
        assert same(tensors_of(learner), stored(first))
    for change, words in [
        (lambda learner: learner.forget("0"), "forgetting 0"),
        (lambda learner: learner.forget(learner.classes), "forgetting 0, 1"),
        (lambda learner: learner.rename("1", "one"), "renaming 1 to one"),
    ]:
        change(learner := Learner.load(last))
        learner.save(path, overwrite=True)
        learner = Learner.load(path)
        assert learner.undo().startswith(words)
        assert learner.predict(TESTS[0]) == life(name).answers
        if not learner._loaded.card.has_fixed_features:
            with pytest.raises(EverlearnError, match="nothing to undo"):
                learner.undo()


@pytest.mark.parametrize("name", method_cases(RECIPES))
def test_forgetting_and_renaming_touch_only_their_class(life, name, tmp_path):
    learner, path = Learner.load(life(name).files[0]), tmp_path / "model"
    learner.rename("0", "secret")
    learner.rename("1", "one")
    assert learner.predict(TESTS[0][0])[0].label == "secret"
    learner.forget("secret", purge=True)
    learner.save(path)
    assert {each.label for each in Learner.load(path).predict(TESTS[0])} == {"one"}
    assert not any(word in path.read_bytes() for word in (b"secret", b"undo."))


@pytest.mark.parametrize("name", method_cases(RECIPES))
def test_a_task_of_one_class_is_learned_or_refused_with_advice(life, name):
    learner, task = life(name).new(), tinted([1], 2)
    if name in ("auto", "prompts on trial", "ncm", "slda", "ranpac"):
        assert learner.learn(task).new_classes == ["1"]
    else:
        with pytest.raises(EverlearnError, match="another class"):
            learner.learn(task)


@pytest.mark.parametrize("name", method_cases(RECIPES))
def test_training_that_breaks_down_is_an_error(life, name, shallow, tmp_path):
    broken = shallow | {"blocks.5.mlp.fc2.bias": np.full(32, np.nan, np.float32)}
    learner = life(name).new(
        write_backbone(tmp_path, broken, model_args={"num_heads": 2, "depth": 6})
    )
    with pytest.raises(EverlearnError, match="finite"):
        learner.learn(FIRST)
    with pytest.raises(EverlearnError, match="no classes yet"):
        learner.predict(TESTS[0])


@needs_torch
def test_a_masked_head_refuses_one_class_in_any_task_and_the_upper_bound_a_second_task(life):
    with pytest.raises(EverlearnError, match="another class"):
        Learner.load(life("coda").files[0]).learn(tinted([7], 2))
    with pytest.raises(EverlearnError, match="in one task"):
        Learner.load(life("joint").files[0]).learn(SECOND)
