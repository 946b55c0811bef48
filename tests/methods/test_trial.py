"""Prompts on trial, which are kept only while they beat the frozen features."""

import copy

import numpy as np
import pytest
from helpers.marks import needs_torch
from helpers.models import same
from helpers.pictures import tinted
from numpy.testing import assert_allclose

from everlearn import EverlearnError, Learner
from everlearn.bench.datasets import digit_images
from everlearn.encoders.encoder import OnnxEncoder
from everlearn.methods.backbone import Backbone

pytestmark = needs_torch

HARD = 45
"""A spread at which plain features make mistakes."""
TRIAL = {"prompts": "shared"}


@pytest.fixture
def on_torch(monkeypatch):
    """For comparing to the last bit with a model that trains prompts, and so runs on torch."""
    encoder = Backbone.frozen_encoder
    monkeypatch.setattr(
        Backbone, "frozen_encoder", lambda self, recipe, **_: encoder(self, recipe, may_train=True)
    )


@pytest.fixture
def judge(monkeypatch):
    """Fixes how much log-loss the prompts save in each coming task."""

    def fix(*gains):
        losses = iter([loss for gain in gains for loss in (gain, 0)])
        monkeypatch.setattr("everlearn.methods.trial._loss_of", lambda *_: next(losses))

    return fix


@pytest.mark.parametrize(
    ("task", "verdict"),
    [
        (tinted([1], 1), "too few images"),
        (tinted([1], 60), "too few images"),
        (tinted([1, 2], 8, spread=HARD), "too few images"),
        (tinted([1, 2], 24, spread=1), "not needed"),
    ],
)
def test_no_prompts_are_trained_unless_they_can_be_seen_to_help(
    backbone, task, verdict, tensors_of, on_torch
):
    learner, plain = Learner(backbone, settings=TRIAL), Learner(backbone)
    assert (learner.learn(task).prompts, plain.learn(task).prompts) == (verdict, None)
    assert learner.learn(tinted([3, 4], 30, spread=HARD)).prompts is None
    plain.learn(tinted([3, 4], 30, spread=HARD))
    assert same(tensors_of(learner), tensors_of(plain))


def test_prompts_stay_fixed_while_they_lead_and_then_go_without_trace(
    backbone, judge, tensors_of, tmp_path, on_torch
):
    settings, path = {"head.views": 1}, tmp_path / "model"
    Learner(backbone, settings=settings | TRIAL).save(path)
    plain = Learner(backbone, settings=settings)
    tests, verdicts, prefixes = tinted(range(8), 2, seed=9)[0], [], []
    judge(3, -2, -2)
    for first in range(0, 8, 2):
        task, learner = tinted([first, first + 1], 24, first, HARD + 30), Learner.load(path)
        verdicts.append(learner.learn(task, epochs=1).prompts)
        learner.save(path)
        plain.learn(task)
        prefixes.append(tensors_of(learner).get("trial.prefixes", ()))
        assert (learner.predict(tests) == plain.predict(tests)) == (first >= 4)
        if verdicts[-1] == "dropped":
            learner.undo()
            assert np.array_equal(tensors_of(learner)["trial.prefixes"], prefixes[0])
    assert verdicts == ["kept", "kept", "dropped", None]
    assert [len(each) for each in prefixes] == [5, 5, 0, 0]
    assert np.array_equal(prefixes[0], prefixes[1])
    assert same(tensors_of(learner), tensors_of(plain))


def test_stored_prompts_answer_and_learn_on_as_they_do_on_torch(
    backbone, judge, tensors_of, tmp_path
):
    unbroken, tests = Learner(backbone, settings=TRIAL), tinted(range(4), 4, seed=9)[0]
    judge(1, 1, 1)
    unbroken.learn(tinted([0, 1], 24, spread=HARD + 30), epochs=2)
    unbroken.save(tmp_path / "model")
    resumed = Learner.load(tmp_path / "model")
    for learner in (unbroken, resumed):
        assert isinstance(learner._loaded.method.classifier.encoder, OnnxEncoder)
        assert learner.learn(tinted([2, 3], 24, spread=HARD + 30)).prompts == "kept"
    for name in ("fitted.head.means", "fitted.trial.head.means"):
        assert_allclose(tensors_of(resumed)[name], tensors_of(unbroken)[name], atol=1e-5, rtol=1e-4)
    for ours, theirs in zip(resumed.predict(tests), unbroken.predict(tests), strict=True):
        assert (ours.label, ours.score) == (theirs.label, pytest.approx(theirs.score, abs=2e-3))


@pytest.mark.parametrize(("gain", "verdict"), [(3, "kept"), (1, "dropped")])
def test_prompts_that_lose_the_first_task_answer_nothing_until_they_win_the_second(
    backbone, judge, gain, verdict, tmp_path, on_torch
):
    learner, tests = Learner(backbone, settings=TRIAL), tinted(range(4), 10, seed=9)
    plain = Learner(backbone)
    first, second = (tinted([at, at + 1], 24, at, HARD + 30) for at in (0, 2))
    judge(-2, gain)
    report = learner.learn(first, epochs=1)
    assert report.prompts == "set aside"
    without = plain.learn(first)
    assert report.held_out_images == without.held_out_images
    assert report.held_out_accuracy == without.held_out_accuracy
    assert learner.calibrate(tests) == plain.calibrate(tests)
    learner.save(tmp_path / "model")
    assert Learner.load(tmp_path / "model").predict(tests[0]) == plain.predict(tests[0])
    assert learner.learn(second).prompts == verdict
    assert learner.evaluate(tests).accuracy > 0.4


def test_prompts_never_see_the_images_that_judge_them(backbone, judge, tensors_of):
    def prefixes(replaced):
        images, labels = tinted([1, 2], 24, spread=HARD + 30)
        images[replaced] = 255 - images[replaced]
        learner = Learner(backbone, settings=TRIAL)
        judge(1)
        assert 8 <= learner.learn(images, labels, epochs=1).held_out_images <= 12
        return tensors_of(learner)["trial.prefixes"]

    assert np.array_equal(prefixes(18), prefixes(47))
    assert not np.array_equal(prefixes(18), prefixes(17))


def test_real_prompts_win_where_images_are_strange_to_the_backbone():
    # The verdict is close, and the order decides which images each epoch draws.
    named = list(digit_images().items())
    digits = [each for at in range(0, 10, 2) for each in sorted(named[at : at + 2])]
    pairs = [(image, name) for name, images in digits for image in images[:48]]
    tests = [(image, name) for name, images in digits for image in images[-20:]]
    accuracy = {}
    for method, prompts in (("auto", "shared"), ("slda", "none")):
        settings = {"prompts": prompts, "tokens": "all", "head.features": "class"}
        learner = Learner(method=method, size=28, settings=settings)
        report = learner.learn(pairs, epochs=6)
        accuracy[report.prompts] = learner.evaluate(tests).accuracy
    assert accuracy["kept"] > accuracy[None]


def test_a_calibration_outlasts_the_prompts(backbone, judge, on_torch):
    learner, plain = Learner(backbone, settings=TRIAL), Learner(backbone)
    judge(1)
    for each in (learner, plain):
        each.learn(tinted([1, 2], 24, spread=HARD + 30), epochs=1)
        each.calibrate(tinted([1, 2], 10, seed=1), rate=0.1)
    kept, expected = (each._loaded.card.calibration.heads["head"] for each in (learner, plain))
    assert kept == expected


def test_fixed_prompts_keep_parts_for_both_heads(backbone, judge, tensors_of):
    learner = Learner(backbone, settings=TRIAL)
    judge(5, 1, 2, 2)
    learner.learn(tinted([1, 2], 24, spread=HARD + 30), epochs=1)
    never_misled = copy.copy(learner)
    wrong = learner.learn(tinted([3], 8)[0], "1")
    for each in (learner, never_misled):
        each.learn(tinted([4], 8))
    learner.unlearn(wrong.id)
    assert same(tensors_of(learner), tensors_of(never_misled))
    assert tensors_of(learner)["trial.lead"] == 7

    assert [learner.undo()[:8] for _ in range(4)] == ["unlearni", *["learning"] * 3]
    assert tensors_of(learner) == {}
    learner.restore(wrong.id)
    assert learner.predict(tinted([3], 1)[0])[0].label == "1"


def test_prompts_may_go_on_adapting_in_tasks_large_enough(backbone, judge, tensors_of):
    learner, states = Learner(backbone, settings=TRIAL | {"prompts.later_share": 0.5}), []
    judge(1, 1, 1)
    for classes, count in (([1, 2], 24), ([3, 4], 24), ([5], 8)):
        learner.learn(tinted(classes, count, spread=HARD + 30), epochs=2)
        states.append(tensors_of(learner))
    for name in ("trial.prefixes", "fitted.trial.head.means"):
        first, second, third = (each[name][:2] for each in states)
        assert not np.array_equal(first, second)
        assert np.array_equal(second, third)
    with pytest.raises(EverlearnError, match="cannot unlearn"):
        learner.unlearn(learner.info().history[0].id)
