"""Narrow precisions against the plain ViT, and what a GPU needs that a CPU can check."""

import weakref
from copy import deepcopy
from functools import cached_property

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers.models import QUICK, task_of
from helpers.pictures import tinted
from helpers.training import encoder_of
from sklearn.datasets import load_sample_images
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from everlearn import Learner
from everlearn.bench.profile import profile_model
from everlearn.core.loaded_model import LoadedModel
from everlearn.encoders.weights import load_weights
from everlearn.recipes.catalogue import METHODS
from everlearn.runtime.runtime import Plan, Runtime
from everlearn.stats.head import StatisticsHead
from everlearn.train import gpu as graphs
from everlearn.train import linear
from everlearn.train.encoder import TorchEncoder
from everlearn.train.heads import FixedHead
from everlearn.train.linear import NARROW, Int8Linear, quantised, unsupported_reason
from everlearn.train.loop import Batch, Trainer
from everlearn.train.planning import saved_bytes
from everlearn.train.vit import ViT


@pytest.fixture(autouse=True)
def never_slower(monkeypatch):
    monkeypatch.setattr(linear, "_slowdown", lambda *works: 1)
    unsupported_reason.cache_clear()
    yield
    unsupported_reason.cache_clear()


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def least_cosine(first, second):
    return F.cosine_similarity(first, second, dim=-1).min()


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
        assert least_cosine(ours, plain) > 0.99


@pytest.mark.parametrize("name", NARROW)
def test_narrow_weights_are_not_planned_for_as_activations(vit, name):
    def saved(vit):
        tokens = normal(1, 2, 32).requires_grad_()
        return saved_bytes(lambda: vit(tokens), vit.parameters())

    assert saved(quantised(deepcopy(vit), NARROW[name])) <= saved(vit)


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


def saturating(weight, bias, after_gelu):
    return lambda rows: F.linear(rows, weight, bias).clamp(max=10)


def slow_on_another_processor(patch):
    patch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT")
    patch.setattr(linear, "_slowdown", lambda *_: 30)


@pytest.mark.parametrize(
    ("method", "fault", "reason"),
    [
        ("coda", lambda patch: patch.setattr(torch.ops, "onednn", object()), "cannot run it"),
        ("coda", lambda patch: patch.setitem(NARROW, "int8", saturating), "come out wrong"),
        ("coda", slow_on_another_processor, "slower"),
        ("ft", lambda patch: None, "the backbone trains"),
    ],
)
def test_a_precision_that_will_not_do_gives_way_to_float32_with_a_notice(
    backbone, monkeypatch, caplog, method, fault, reason
):
    def answers(**running):
        learner, task = Learner(backbone, method=method, **running), tinted([0, 1], 2)
        learner.learn(task, epochs=1)
        return learner.predict(task[0])

    fault(monkeypatch)
    assert answers(precision="int8") == answers()
    assert "Running in float32 and not in int8" in caplog.text
    assert reason in caplog.text


class NoWaiting(TorchDispatchMode):
    """Fails on the operations whose result a host must wait for on a GPU."""

    operations = 0

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        self.operations += 1
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        if operation is torch.ops.aten.index.Tensor:
            assert all(each is None or each.dtype != torch.bool for each in arguments[1])
        else:
            assert waits.isdisjoint(operation.tags), operation
        return operation(*arguments, **keywords or {})


def trainer_of(vit, method, settings):
    """For a second task or, where only the first trains prompts, for that."""
    recipe, encoder = encoder_of(method, vit, settings)
    first = "prompts" in settings
    task = task_of(1) if first else task_of(2, [2, 3], known=2)
    grown = (encoder if first else encoder.grown(task_of(1))).grown(task)
    if isinstance(grown.network.head, FixedHead):
        head = StatisticsHead.empty(recipe.head, vit.shape.pools, vit.shape.width).grown(4)
        grown.network.head.fix_on(head, grown.engine.upload)
    return Trainer(recipe, grown, task)


@pytest.mark.parametrize(
    ("method", "settings"),
    [(name, {}) for name in METHODS if name not in ("joint", "ranpac")]
    + [("ranpac", {"head.width": 8}), ("auto", {"prompts": "shared"})],
    ids=str,
)
def test_no_step_waits_for_the_device(vit, method, settings):
    trainer = trainer_of(vit, method, settings)
    encoder, views = trainer.encoder, [trainer.encoder.blank_view()] * 2
    with NoWaiting() as mode:
        for stage in trainer.stages:
            trainer.step(stage, Plan(2), Batch(0, [0, 1]), iter(views))
        with torch.no_grad():
            encoder.tokens(encoder.pixels(views))
    assert mode.operations > 100


def broken(function, slot):
    raise RuntimeError("no capture")


@pytest.mark.parametrize(
    ("record", "notice"),
    [
        (lambda function, slot: function, ""),
        (lambda function, slot: lambda given: function(slot), "its results differ"),
        (broken, "no capture"),
    ],
)
def test_a_graph_is_recorded_once_and_only_trusted_if_right(monkeypatch, caplog, record, notice):
    sizes = []

    def recording(function, slot):
        sizes.append(len(slot))
        return record(function, slot)

    monkeypatch.setattr(graphs, "record", recording)
    graphed = graphs.GraphedFunction(torch.exp)
    for seed, size in enumerate([1, 2, 1, 2, 1, 1, 9, 9, 9]):
        assert_close(graphed(normal(size, 3, seed=seed)), normal(size, 3, seed=seed).exp())
    assert sizes == [1]
    assert notice in caplog.text
    assert bool(notice) == bool(caplog.text)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
@pytest.mark.parametrize("name", ["float32", "bfloat16"])
def test_a_gpu_replays_single_images(backbone, name, caplog):
    learner = Learner(backbone, method="cps", settings=QUICK, device="cuda", precision=name)
    images, labels = tinted([0, 1], 8)
    learner.learn(images, labels)
    assert [learner.predict(image)[0].label for image in images] == labels
    assert "CUDA graph" not in caplog.text


@pytest.fixture
def graphed(monkeypatch):
    """Encoders take the path of a GPU, and this lists the functions that they record."""
    recorded = []

    def record(function, slot):
        recorded.append(function)
        return function

    monkeypatch.setattr(graphs, "record", record)
    monkeypatch.setattr(TorchEncoder, "_settled_tokens", property(lambda self: self._graphed))
    return recorded


@pytest.mark.parametrize("prefixes", [normal(5, 32, 32).numpy(), None], ids=["prompted", "plain"])
def test_what_a_graph_records_never_waits_for_the_device(prefixes, vit, graphed):
    encoder = encoder_of("auto", vit, {"prompts": "shared"})[1].with_prefixes(prefixes)
    *_, expected = encoder.encode(Plan(1), [encoder.blank_view()] * 3)
    [recorded], pixels = graphed, encoder.pixels([encoder.blank_view()])
    assert recorded.__func__ is TorchEncoder.tokens
    with NoWaiting(), torch.no_grad():
        found = recorded(pixels)
    assert_close(found.numpy(), expected)


def test_a_profile_counts_passes_that_a_graph_would_replay(backbone, monkeypatch):
    def replayed(encoder):
        tokens = encoder.tokens(encoder.pixels([encoder.blank_view()])).detach()
        return lambda given: tokens.expand(len(given), -1, -1)

    def count():
        settings = {"training.batch": 2}
        loaded = LoadedModel.new(
            Runtime.of(), backbone=str(backbone), method="coda", settings=settings
        )
        return profile_model(loaded, 1).dense_multiply_adds

    plain, settled = count(), cached_property(replayed)
    settled.__set_name__(TorchEncoder, "_settled_tokens")
    monkeypatch.setattr(TorchEncoder, "_settled_tokens", settled)
    assert count() == plain > 0
