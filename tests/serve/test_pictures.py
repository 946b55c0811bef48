"""Predictions for uploaded images, with where the model looked."""

import io
import threading

import numpy as np
import pytest
from helpers.marks import needs_torch
from helpers.serving import ONE, THREE, TWO, png_files, serving
from PIL import Image

from everlearn import Learner
from everlearn.serve import served
from everlearn.serve.predicting import PredictionBatcher, PredictOptions


def test_it_answers_as_the_saved_model_does(client, path):
    files = [*png_files(2, 2, seed=5), b"broken", *THREE]
    expected = [vars(each) for each in Learner.load(path).predict(files)]
    for attention in (False, True):
        found = client.predict(files, attention=attention).json()["predictions"]
        looks = [each.pop("attention") for each in found]
        assert found == [
            each | {"path": f"{at}.png", "score": pytest.approx(each["score"], abs=1e-4)}
            for at, each in enumerate(expected)
        ]
    assert (np.shape(looks[0]["patches"]), np.max(looks[0]["patches"])) == ((4, 4), 1)
    assert looks[0]["box"] == [0, 0, 1, 1]


@needs_torch
def test_merged_patches_have_no_attention_to_show(path, backbone):
    with serving(path, backbone, method="coda-tome", settings={"training.epochs": 1}) as client:
        client.teach(ONE + TWO, list("aaabbb"))
        [found] = client.predict(ONE[:1], attention=True).json()["predictions"]
    [expected] = Learner.load(path).predict(ONE[:1])
    assert (found["label"], found["attention"]) == (expected.label, None)
    assert found["score"] == pytest.approx(expected.score, abs=1e-4)


def test_a_raw_body_is_predicted_with_top_among_and_region(client, path):
    wide = Image.new("RGB", (64, 32))
    for left, file in ((0, ONE[0]), (32, TWO[0])):
        wide.paste(Image.open(io.BytesIO(file)), (left, 0))
    wide.save(body := io.BytesIO(), "PNG")
    as_curl = {"Content-Type": "application/x-www-form-urlencoded"}

    def top(**params):
        answer = client.post("/predict", content=body.getvalue(), params=params, headers=as_curl)
        return [each["label"] for each in answer.json()["predictions"][0]["top"]]

    for attention in (False, True):
        assert top(top=2, region="0,0,0.5,1", attention=attention) == ["one", "two"]
        assert top(top=2, region="0.5,0,1,1", attention=attention) == ["two", "one"]
        assert top(top=2, region="0.5,0,1,1", among=["one"], attention=attention) == ["one"]
    for wrong in ({"top": 0}, {"region": "1,2"}):
        assert client.post("/predict", content=ONE[0], params=wrong).status_code == 422
    assert client.post("/predict").status_code == 422


def test_requests_that_wait_together_each_get_their_own_answer_or_refusal(model):
    shared = served.ServedModel(model, Learner.load(model)._loaded, None)
    batcher, question, busy = (
        PredictionBatcher(shared),
        PredictOptions(None, None, None, False),
        threading.Event(),
    )
    Image.new("1", (15000, 15000)).save(vast := io.BytesIO(), "PNG")
    batcher._worker.submit(busy.wait)
    files = [ONE[0], vast.getvalue(), b"broken", TWO[0]]
    futures = [batcher.submit([(f"{at}", data)], question) for at, data in enumerate(files)]
    busy.set()
    assert futures.pop(1).exception().status_code == 413
    found = [each.result().predictions[0] for each in futures]
    expected = Learner.load(model).predict([ONE[0], b"broken", TWO[0]])
    assert [(at.path, at.score) for at in found] == list(
        zip("023", [at.score for at in expected], strict=True)
    )
