"""The methods on torch that are more than a loss: replay, stored backbones and RanPAC."""

import shutil

import pytest

pytest.importorskip("torch")

import numpy as np
import torch
from helpers.models import same, task_of
from helpers.paths import DATA
from helpers.pictures import tinted
from safetensors.torch import load_file
from sklearn.linear_model import Ridge
from torch.testing import assert_close

from everlearn import Learner
from everlearn.train import heads
from everlearn.train.replay import StoredImages


def test_every_image_is_as_likely_to_be_in_the_reservoir():
    def read(images):
        return (np.full((1, 1, 3), first + image, np.uint8) for image in images)

    counts, rng = torch.zeros(12), np.random.default_rng(0)
    for _ in range(1500):
        stored = StoredImages(room=4, size=1)
        for first, last in ((0, 2), (2, 7), (7, 12)):
            stored.add(range(first, last), read, rng)
        assert stored.images[:, 0, 0, 0].tolist() == stored.labels.tolist()
        counts[stored.labels] += 1
    assert (counts / 1500 - 4 / 12).abs().max() < 0.04


def test_er_says_that_it_keeps_images_and_forgets_them_with_their_class(backbone, tmp_path, caplog):
    learner = Learner(backbone, method="er", settings={"images.test": "whole"})
    images, labels = tinted([1, 2], 3)
    learner.learn(images, labels, epochs=1)
    assert "keeps 6 of your images" in caplog.text
    learner.forget("1", purge=True)
    learner.save(tmp_path / "model")
    assert np.array_equal(load_file(tmp_path / "model")["replay.images"], images[3:])
    assert images[0].tobytes() not in (tmp_path / "model").read_bytes()


def test_a_fine_tuned_model_holds_its_backbone(backbone, vit, tmp_path):
    learner, task = (
        Learner(shutil.copytree(backbone, tmp_path / "vit"), method="ft"),
        tinted([1, 2], 3),
    )
    learner.learn(task, epochs=1)
    learner.save(tmp_path / "model")
    shutil.rmtree(tmp_path / "vit")
    assert Learner.load(tmp_path / "model").predict(task[0]) == learner.predict(task[0])
    stored = load_file(tmp_path / "model")
    for name, weight in vit.state_dict().items():
        assert "key.bias" in name or not torch.equal(stored[f"backbone.{name}"], weight)


def test_ranpac_is_ridge_regression_on_all_tasks_with_the_last_ones_best_ridge(monkeypatch):
    monkeypatch.setattr(heads, "CHUNK", 16)
    head, rng = heads.ProjectionHead(features=32, width=60), np.random.default_rng(0)
    labels = np.repeat(range(4), 25)
    features = torch.tensor(
        rng.normal(size=(4, 32))[labels] + 2 * rng.normal(size=(100, 32))
    ).float()
    for number, part in enumerate([slice(50), slice(50, 100)], 1):
        head.begin_task(task_of(number, labels[part], known=2 * number - 2))
        head.add(features[part], torch.tensor(labels[part]), np.random.default_rng(1))

    rows, targets = (features @ head.projection).relu().double().numpy(), np.eye(4)[labels]
    fitted, held = np.split(50 + np.random.default_rng(1).permutation(50), [40])

    def error(ridge):
        oracle = Ridge(ridge, fit_intercept=False).fit(rows[fitted], targets[fitted])
        return ((oracle.predict(rows[held]) - targets[held]) ** 2).sum()

    best = min((10.0**power for power in range(-8, 9)), key=error)
    assert head.ridge.item() == pytest.approx(best)
    expected = Ridge(best, fit_intercept=False).fit(rows, targets).predict(rows)
    assert_close(head(features), torch.tensor(expected).float(), atol=1e-4, rtol=1e-4)
    assert head.projection.std().item() == pytest.approx(1, abs=0.05)


def test_lwf_keeps_far_more_than_ft(backbone):
    kept = {}
    for method in ("ft", "lwf"):
        learner = Learner(backbone, method=method)
        for classes in (range(4), range(4, 8)):
            learner.learn(tinted(classes, 16))
        kept[method] = learner.evaluate(tinted(range(4), 10, seed=1)).accuracy
    assert kept["lwf"] > kept["ft"] + 0.3


def test_the_head_has_a_rate_of_its_own(backbone, vit, tensors_of):
    """Adam's first step moves each weight by its rate."""
    found = []
    for rate in (0.01, 0.03):
        settings = {"training.rate": 1e-4, "training.head_rate": rate}
        (learner := Learner(backbone, method="ft", settings=settings)).learn(
            tinted([1, 2], 3), epochs=1
        )
        found.append(tensors_of(learner))
    assert abs(found[0]["head.bias"] - found[1]["head.bias"]).max() == pytest.approx(0.02, rel=0.01)
    moved = found[0]["backbone.norm.bias"] - vit.state_dict()["norm.bias"].numpy()
    assert abs(moved).max() == pytest.approx(1e-4, rel=0.01)


@pytest.mark.parametrize("method", ["ft", "er", "lwf", "joint"])
def test_the_defaults_get_no_warning_on_dinov2(method, caplog):
    Learner(DATA / "dinov2", method=method).learn(tinted([1, 2], 3), epochs=1)
    assert "destroy" not in caplog.text


def test_the_papers_rate_gets_a_warning_on_dinov2(caplog):
    backbone, settings = DATA / "dinov2", {"training.rate": 5e-5}
    Learner(backbone, method="ft", settings=settings).learn(tinted([1, 2], 3), epochs=1)
    assert "may destroy the features" in caplog.text


def test_a_head_that_ends_with_its_task_has_the_heads_rate(backbone, tensors_of):
    def learned(head_rate):
        settings = {"head": "projection", "head.width": 16, "training.head_rate": head_rate}
        learner = Learner(backbone, method="coda", settings=settings)
        learner.learn(tinted([1, 2], 3), epochs=3)
        return tensors_of(learner)

    assert not same(learned(0), learned(0.5))
