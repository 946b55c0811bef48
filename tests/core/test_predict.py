"""The best few classes, answers among some, and whole arrays of scores and features."""

from functools import cache

import numpy as np
import pytest
from helpers.marks import torch_case
from helpers.models import QUICK
from helpers.pictures import tinted
from helpers.stored import FORMAT_1
from numpy.testing import assert_allclose

from everlearn import EverlearnError, Learner, Predictor
from everlearn.core.exported_model import ExportedModel
from everlearn.core.predict import ClassSelector
from everlearn.export.writing import export
from everlearn.images.list_formats import read_names
from everlearn.results import Answers

OLD = "export of format 1"
KINDS = ["auto", "export of auto", OLD, *map(torch_case, ["cps", "ranpac", "export of cps"])]
SETTINGS = {"auto": {}, "cps": QUICK, "ranpac": {"head.width": 50}}
IMAGES, LABELS = tinted(range(4), 2, seed=1, spread=30)


@pytest.fixture(scope="module")
def model_of(backbone, tmp_path_factory):
    @cache
    def model_of(kind):
        if kind == OLD:
            return Predictor(FORMAT_1 / "auto-kept-float32.onnx")
        if kind.startswith("export of "):
            path = tmp_path_factory.mktemp("export") / "model.onnx"
            export(
                model_of(kind.removeprefix("export of "))._loaded,
                path,
                opset=17,
                precision="float32",
            )
            return Predictor(path)
        learner = Learner(backbone, method=kind, settings=SETTINGS[kind], device="cpu")
        learner.learn(tinted(range(4), 6))
        return learner

    return model_of


@pytest.fixture(params=KINDS)
def each_model(request, model_of):
    return model_of(request.param)


def test_top_lists_the_best_classes_and_changes_no_answer(each_model):
    classes, scores = each_model.classes, each_model.scores(IMAGES)
    assert (scores.shape, scores.dtype) == ((len(IMAGES), len(classes)), np.float32)
    plain, listed = each_model.predict(IMAGES), each_model.predict(IMAGES, top=3)
    for row, alone, each in zip(scores, plain, listed, strict=True):
        assert vars(alone) == vars(each) | {"top": None}
        assert (each.top[0].label, each.top[0].score) == (each.label, each.score)
        assert [at.score for at in each.top] == sorted(row, reverse=True)[:3]
        assert [at.score for at in each.top] == [row[classes.index(at.label)] for at in each.top]
    [every] = each_model.predict(IMAGES[:1], top=99)
    assert sorted(at.label for at in every.top) == sorted(classes)


def test_among_keeps_the_order_and_renormalises(each_model):
    allowed = each_model.classes[1:3]
    free = each_model.predict(IMAGES, top=99)
    for whole, each in zip(free, each_model.predict(IMAGES, top=99, among=allowed), strict=True):
        expected = [at for at in whole.top if at.label in allowed]
        assert [at.label for at in each.top] == [at.label for at in expected]
        assert sum(at.score for at in each.top) == pytest.approx(1)
        if (total := sum(at.score for at in expected)) > 1e-20:
            assert each.score == pytest.approx(expected[0].score / total)
        assert whole.label not in allowed or each.unknown == whole.unknown


def test_among_takes_one_name_as_a_string(each_model):
    name = each_model.classes[2]
    answers = each_model.predict(IMAGES, among=name)
    assert {(each.label, each.score) for each in answers} == {(name, 1)}


@pytest.mark.parametrize("kind", ["auto", "export of auto"])
def test_a_class_that_is_left_out_is_unknown(model_of, kind):
    images, _ = tinted([0, 1], 1, spread=0)
    answers = model_of(kind).predict(images, among=[1, 2])
    assert [each.unknown for each in answers] == [True, False]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"among": ["pear"]}, "no class 'pear'"),
        ({"among": []}, "names no class"),
        ({"among": ""}, "must be a name"),
        ({"among": 1.5}, "Give a class's name"),
        ({"top": 0}, "top"),
        ({"top": 1.5}, "top"),
    ],
)
def test_an_impossible_choice_is_refused(each_model, options, message):
    with pytest.raises(EverlearnError, match=message):
        each_model.predict(IMAGES, **options)


def test_scores_that_underflow_are_still_ranked_and_shared():
    logits, scores = np.float32([[0, -500 - np.log(3), -500]]), np.float32([[1, 0, 0]])
    answers = Answers([0], scores, [1], [False], logits, scores < 0)
    [found] = ClassSelector("abc", top=2, among=["b", "c"]).predictions(answers)
    assert [at.label for at in found.top] == ["c", "b"]
    assert [at.score for at in found.top] == pytest.approx([0.75, 0.25], abs=1e-4)


def test_an_export_of_format_1_shares_tiny_scores_in_proportion(monkeypatch):
    old = ExportedModel(FORMAT_1 / "auto-kept-float32.onnx")
    scores = np.zeros((1, len(old.classes)), np.float32)
    scores[0, :3] = 1, 1e-30, 3e-30
    outputs = np.zeros(1, int), scores, np.ones(1), np.zeros(1, bool)
    monkeypatch.setattr(old._session, "run", lambda *_: outputs)
    [found] = ClassSelector(old.classes, top=None, among=old.classes[1:]).predictions(
        old.run(IMAGES[:1])
    )
    assert (found.label, found.score) == (old.classes[2], pytest.approx(0.75, abs=1e-4))


@pytest.mark.parametrize("place", range(3))
def test_an_unreadable_image_keeps_its_place_in_a_list_and_fails_an_array(each_model, place):
    images = [*IMAGES[:place], b"broken", *IMAGES[place:2]]
    answers = each_model.predict(images, top=2, among=each_model.classes[:2])
    assert [each.top is None for each in answers] == [at == place for at in range(3)]
    assert answers[place].error
    with pytest.raises(EverlearnError, match=f"Image {place} cannot be read"):
        each_model.scores(images)
    with pytest.raises(EverlearnError, match=f"Image {place} cannot be read|too old"):
        each_model.embed(images)


def test_an_array_needs_an_image(each_model):
    for call in (each_model.scores, each_model.embed):
        with pytest.raises(EverlearnError, match="no images"):
            call([])


@pytest.mark.parametrize("method", ["auto", torch_case("cps")])
def test_an_export_embeds_and_scores_as_its_learner_does(model_of, method):
    learner, exported = model_of(method), model_of(f"export of {method}")
    assert_allclose(exported.embed(IMAGES), learner.embed(IMAGES), atol=1e-4)
    assert_allclose(exported.scores(IMAGES), learner.scores(IMAGES), atol=1e-3)


def test_an_export_of_format_1_has_no_features(model_of):
    with pytest.raises(EverlearnError, match="Export its model again"):
        model_of(OLD).embed(IMAGES)


@pytest.mark.parametrize(
    ("method", "count"), [("auto", 128), torch_case("cps", 32), torch_case("ranpac", 32)]
)
def test_features_need_no_task_and_scores_do(backbone, model_of, method, count):
    new = Learner(backbone, method=method, settings=SETTINGS[method], device="cpu")
    before, after = new.embed(IMAGES), model_of(method).embed(IMAGES)
    assert before.shape == after.shape == (len(IMAGES), count)
    assert np.isfinite(before).all()
    assert method != "auto" or np.array_equal(before, after)
    with pytest.raises(EverlearnError):
        new.scores(IMAGES)


def test_evaluating_counts_the_right_class_among_the_best(model_of):
    learner, wrong = model_of("auto"), LABELS[2:] + LABELS[:2]
    assert learner.evaluate(IMAGES, wrong).top_accuracy is None
    results = [learner.evaluate(IMAGES, wrong, top=top) for top in (1, 4)]
    assert results[0].top_accuracy == results[0].accuracy == results[1].accuracy < 1
    assert results[1].top_accuracy == 1


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("\ufeffred\r\n\r\n  \r\ngreen\r\n", ["red", "green"]),
        ('"milk, 1 l"\n"12"" pizza",,\n red ;', ["milk, 1 l", '12" pizza', "red"]),
        ('"as is"\ncafe\u0301\nnon\xa0fat', ['"as is"', "café", "non fat"]),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_file_of_names_is_read_as_editors_and_spreadsheets_save_it(
    tmp_path, text, names, encoding
):
    text = text.removeprefix("\ufeff") if encoding == "utf-16" else text  # which adds its own
    (path := tmp_path / "stock.txt").write_bytes(text.encode(encoding))
    assert read_names(path, ['"as is"'], None) == names


def test_eval_names_the_commonest_mistakes_first(backbone):
    learner = Learner(backbone)
    learner.learn(tinted(range(3), 8, spread=1))
    images, _ = tinted([0, 0, 1, 2], 1, spread=1)
    result = learner.evaluate(images, ["1", "1", "1", "0"])
    pairs = [(each.label, each.taken_for, each.images, each.share) for each in result.confusions]
    assert pairs == [("1", "0", 2, 2 / 3), ("0", "2", 1, 1)]
