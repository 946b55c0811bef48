"""The contract that every method keeps."""

import numpy as np
import pytest
import torch
from conftest import QUICK, same, write_backbone, write_colours
from PIL import Image

from everlearn import EverlearnError, Learner
from everlearn.methods.recipe import METHODS

RECIPES = {method: (method, {}) for method in METHODS} | {
    "cps with statistics": ("cps", {"head": "statistics"}),
    "coda with statistics": ("coda", {"head": "statistics"}),
    "shared prompts with the linear head": ("auto", {"head": "masked-linear"}),
}


@pytest.fixture(params=RECIPES)
def new_learner(request, backbone):
    method, settings = RECIPES[request.param]
    return lambda: Learner(backbone, method=method, settings=QUICK | settings)


def test_two_tasks_are_learned(new_learner, photos):
    learner = new_learner()
    first = learner.learn(photos / "first")
    assert (first.task, first.images, first.new_classes) == (1, 16, ["green", "red"])
    early = learner.evaluate(photos / "test")
    assert (early.accuracy, early.images, early.untaught) == (1, 8, ["blue", "yellow"])

    assert learner.learn(photos / "second").task == 2
    assert learner.classes == ["green", "red", "blue", "yellow"]
    late = learner.evaluate(photos / "test")
    assert late.images == 16
    assert late.accuracy >= 0.75


def test_a_task_leaves_the_earlier_ones_weights_alone(model, photos, tensors_of):
    learner = Learner.load(model)
    before = tensors_of(learner)
    learner.learn(photos / "second")
    after = tensors_of(learner)
    assert torch.equal(after["head.weight"][:2], before["head.weight"])
    for name in ("keys", "attention", "prompts"):
        assert torch.equal(after[f"prompts.earlier.{name}"], before[f"prompts.current.{name}"])


def test_each_change_is_undone_exactly_and_once(new_learner, photos, tensors_of, tmp_path):
    learner, path = new_learner(), tmp_path / "model"
    learner.learn(photos / "first", epochs=3)
    before, answers = tensors_of(learner), learner.predict(photos / "test")
    for change, words in [
        (lambda: learner.learn(photos / "second", epochs=3), "learning task 2"),
        (lambda: learner.learn(photos / "first", epochs=3), "learning task 2"),
        (lambda: learner.forget("green"), "forgetting green"),
        (lambda: learner.forget(["green", "red"]), "forgetting green, red"),
        (lambda: learner.rename("red", "crimson"), "renaming red to crimson"),
    ]:
        change()
        learner.save(path)
        learner = Learner.load(path)
        assert learner.undo() == words
        assert same(tensors_of(learner), before)
        assert learner.predict(photos / "test") == answers
        with pytest.raises(EverlearnError, match="nothing to undo"):
            learner.undo()


def test_forgetting_and_renaming_touch_only_their_class(new_learner, photos, tmp_path):
    learner, path = new_learner(), tmp_path / "model"
    learner.learn(photos / "test")
    learner.rename("yellow", "gold")
    learner.forget("green", purge=True)
    learner.save(path)
    assert learner.classes == ["blue", "red", "gold"]
    labels = [each.label for each in Learner.load(path).predict(photos / "test")]
    assert labels[:4] + labels[8:] == ["blue"] * 4 + ["red"] * 4 + ["gold"] * 4
    assert not any(word in path.read_bytes() for word in (b"green", b"yellow", b"undo"))


def test_saving_and_loading_equals_an_unbroken_run(new_learner, photos, tensors_of, tmp_path):
    unbroken, path = new_learner(), tmp_path / "model.safetensors"
    unbroken.save(path)
    for task in ("first", "second"):
        unbroken.learn(photos / task, seed=3)
        resumed = Learner.load(path)
        resumed.learn(photos / task, seed=3)
        resumed.save(path)
    assert same(tensors_of(unbroken), tensors_of(resumed))
    assert Learner.load(path).predict(photos / "test") == unbroken.predict(photos / "test")


def test_only_the_seed_decides_a_run(new_learner, photos, tensors_of, request):
    def run(seed):
        torch.rand(1)
        learner = new_learner()
        learner.learn(photos / "first", seed=seed, epochs=3)
        return tensors_of(learner)

    assert same(run(1), run(1))
    draws_nothing = "slda" in request.node.name
    assert same(run(1), run(2)) == draws_nothing


def test_a_score_depends_on_neither_batch_nor_form(new_learner, photos):
    learner = new_learner()
    learner.learn(photos / "first", epochs=1)
    together = learner.predict(photos / "test")
    for expected in together[::5]:
        with Image.open(expected.path) as image:
            forms = [expected.path, image, np.asarray(image)]
            for each in learner.predict(forms) + learner.predict(expected.path):
                assert (each.label, each.score) == (
                    expected.label,
                    pytest.approx(expected.score, abs=1e-5),
                )


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_callers_gradient_mode_does_not_matter(mode, model, photos, tensors_of):
    def run():
        learner = Learner.load(model, memory="60GB")
        learner.learn(photos / "second", epochs=3)
        return tensors_of(learner)

    assert same(mode()(run)(), run())


def test_numpys_whole_numbers_serve_and_booleans_do_not(backbone, photos, tmp_path):
    learner = Learner(backbone, size=np.int64(16))
    with pytest.raises(EverlearnError, match="whole number"):
        learner.learn(photos / "first", seed=True)
    learner.learn(photos / "first", seed=np.int64(1), epochs=np.int64(1))
    learner.save(tmp_path / "model")
    assert Learner.load(tmp_path / "model").classes == ["green", "red"]


def test_a_class_may_come_again(model, tmp_path, tensors_of):
    learner = Learner.load(model)
    before = tensors_of(learner)["head.weight"]
    assert learner.learn(write_colours(tmp_path / "again", ["red", "blue"])).new_classes == ["blue"]
    after = tensors_of(learner)["head.weight"]
    assert learner.classes == ["green", "red", "blue"]
    assert torch.equal(after[0], before[0])
    assert not torch.equal(after[1], before[1])


def test_unreadable_files_are_skipped_as_if_absent(model, tmp_path, tensors_of):
    data = write_colours(tmp_path / "data", ["blue", "yellow"])
    clean = Learner.load(model)
    clean.learn(data)
    (data / "blue" / "0.cut.png").write_bytes((data / "blue" / "0.png").read_bytes()[:999])
    (data / "all bad").mkdir()
    (data / "all bad" / "notes.txt").write_text("hello")

    learner = Learner.load(model)
    report = learner.learn(data)
    assert (report.images, report.new_classes) == (16, ["blue", "yellow"])
    assert [each.path for each in report.skipped] == [
        str(data / "all bad" / "notes.txt"),
        str(data / "blue" / "0.cut.png"),
    ]
    assert same(tensors_of(learner), tensors_of(clean))
    bad, good = learner.predict([data / "blue" / "0.cut.png", data / "blue" / "0.png"])
    assert (bad.label, "truncated" in bad.error, good.error) == (None, True, None)
    assert learner.evaluate(data).images == 16


def test_an_interrupted_task_changes_nothing(model, photos, tensors_of):
    def interrupt(activity, done, total):
        if activity.startswith("epoch 2"):
            raise KeyboardInterrupt

    learner = Learner.load(model)
    before = tensors_of(learner)
    with pytest.raises(KeyboardInterrupt):
        learner.learn(photos / "second", progress=interrupt)
    assert learner.classes == ["green", "red"]
    assert same(tensors_of(learner), before)


def test_a_task_of_one_class_is_refused_with_advice(model, tmp_path):
    with pytest.raises(EverlearnError, match="another class"):
        Learner.load(model).learn(write_colours(tmp_path / "one", ["blue"]))


@pytest.mark.parametrize("method", METHODS)
def test_training_that_breaks_down_is_an_error(method, weights, photos, tmp_path):
    broken = weights | {"norm.bias": torch.full((32,), torch.nan)}
    learner = Learner(write_backbone(tmp_path, broken), method=method)
    with pytest.raises(EverlearnError, match="finite"):
        learner.learn(photos / "first")
    with pytest.raises(EverlearnError, match="no classes yet"):
        learner.predict(photos / "test")


def test_too_few_epochs_for_the_prompts_get_a_warning(model, photos, caplog):
    Learner.load(model).learn(photos / "second", epochs=2)
    assert "none is left to train the prompts" in caplog.text
