"""The faster linear layers, against the plain ViT."""

import weakref
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers.models import QUICK
from helpers.pictures import tinted
from helpers.precision import learner_on, least_cosine, precision_of
from helpers.training import normal
from sklearn.datasets import load_sample_images
from torch.testing import assert_close

from everlearn import Learner
from everlearn.encoders.weights import load_weights, random_weights
from everlearn.runtime.runtime import Runtime
from everlearn.train.engine import Engine
from everlearn.train.linear import NARROW, Int8Linear, on_onednn, onednn_is_faster, quantised
from everlearn.train.vit import ViT

pytestmark = pytest.mark.usefixtures("two_threads")


@pytest.mark.skipif(not onednn_is_faster(), reason="the fused blocks need AVX-512")
def test_fused_blocks_match_the_plain_ones(vit, known):
    tokens, prefix = vit.embed(known["images"]), known["coda.prompts"][0, :4]
    ours, plain = (each(tokens, lambda *_: prefix) for each in (on_onednn(deepcopy(vit)), vit))
    assert_close(ours.class_token, plain.class_token)
    assert_close(ours.patch_scores, plain.patch_scores)


def test_a_torch_without_the_private_operator_gets_the_plain_blocks(monkeypatch):
    monkeypatch.setattr(torch.ops, "mkldnn", object())
    assert not onednn_is_faster.__wrapped__()


@pytest.mark.parametrize("inputs", [64, 65, 1536])
@pytest.mark.parametrize("after_gelu", [False, True])
def test_int8_products_hold_for_tokens_of_any_size_and_never_overflow(inputs, after_gelu):
    weight = torch.cat([normal(30, inputs), torch.ones(1, inputs), torch.zeros(1, inputs)])
    sizes = torch.logspace(0 if after_gelu else -20, 20, 8)[:, None]
    rows = torch.cat([normal(8, inputs, seed=1) * sizes, weight.sign(), -torch.ones(1, inputs)])
    rows = F.gelu(rows) if after_gelu else rows
    ours = Int8Linear(weight, torch.zeros(32), after_gelu)(rows).double()
    exact = rows.double() @ weight.double().T
    assert ((ours - exact).norm(dim=-1) <= 0.03 * exact.norm(dim=-1)).all()


def test_int8_keeps_a_token_that_is_not_finite_so_and_apart():
    layer, rows = Int8Linear(normal(4, 8), normal(4)), normal(3, 8)
    clean = layer(rows)
    rows[0, 0], rows[1, 0] = torch.nan, torch.inf
    assert layer(rows).isfinite().all(dim=-1).tolist() == [False, False, True]
    assert torch.equal(layer(rows)[2], clean[2])


@pytest.mark.parametrize("name", NARROW)
def test_features_and_gradients_are_close_to_float32s(vit, known, name):
    def run(vit):
        prefix = known["coda.prompts"][0, :4].clone().requires_grad_()
        features = vit(vit.embed(known["images"]), lambda *_: prefix).class_token
        return features, torch.autograd.grad((features @ normal(32)).sum(), prefix)[0].flatten(1)

    for ours, plain in zip(run(quantised(deepcopy(vit), NARROW[name])), run(vit), strict=True):
        assert ours.dtype == torch.float32
        assert not torch.equal(ours, plain)
        assert least_cosine(ours.detach(), plain.detach()) > 0.99


def test_int8_on_the_default_backbone_is_close_and_frees_the_float_weights():
    photos = torch.from_numpy(np.stack(load_sample_images().images)).permute(0, 3, 1, 2) / 64 - 2
    pixels = F.interpolate(photos, (112, 112), mode="area")
    vit = ViT.of(load_weights("facebook/dinov2-small", 112))
    plain, weight = vit(vit.embed(pixels)).class_token, weakref.ref(vit.blocks[1].expand.weight)
    ours = quantised(vit, NARROW["int8"])
    assert weight() is None
    features = ours(ours.embed(pixels)).class_token
    assert least_cosine(features, plain) > 0.99
    assert least_cosine(features[1:], ours(ours.embed(pixels[1:])).class_token) > 0.995


@pytest.mark.parametrize("name", NARROW)
@pytest.mark.parametrize("method", ["auto", "cps", "coda-tome", "os-prompt++"])
def test_a_model_learned_at_one_precision_is_right_at_another(backbone, method, name, tmp_path):
    tests = tinted([0, 1], 4, seed=1)
    for learned, used in [(name, "float32"), ("float32", name)]:
        learner = Learner(backbone, method=method, settings=QUICK, precision=learned)
        learner.learn(tinted([0, 1], 8), epochs=3)
        learner.save(tmp_path / "model", overwrite=True)
        other = Learner.load(tmp_path / "model", precision=used)
        assert other.evaluate(tests).accuracy == 1
        assert other.predict(tests[0]) != learner.predict(tests[0])


def test_int8_that_torch_cannot_run_is_given_up_without_a_word(wide, monkeypatch, caplog):
    monkeypatch.setattr(torch.ops, "onednn", object())
    assert precision_of(learner_on(wide, "cps")) == "float32"
    assert not caplog.text


def test_a_query_in_int8_is_the_same_on_any_number_of_threads():
    """At the default's width, where torch shares one row's product among its threads."""
    weights = random_weights("vit-small", 32)
    weights = replace(weights, shape=replace(weights.shape, depth=2, pools=()))
    vit, found = Engine(Runtime.of(precision="int8")).fastest(ViT.of(weights), trains=False), []
    for threads in (1, 2):
        torch.set_num_threads(threads)
        found.append(vit(normal(1, 257, 384)).class_token)
    assert torch.equal(*found)
    assert least_cosine(found[0], ViT.of(weights)(normal(1, 257, 384)).class_token) > 0.9999
