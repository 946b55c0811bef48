"""Training's blocks on ONNX Runtime, against torch's."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from helpers.precision import TEST, least_cosine, taught_on
from helpers.training import normal
from numpy.testing import assert_array_equal

from everlearn.encoders.session import block_sessions
from everlearn.encoders.weights import load_weights
from everlearn.runtime.runtime import Plan, Runtime
from everlearn.train.blocks import OnnxBlock, on_onnx
from everlearn.train.engine import Engine
from everlearn.train.linear import NARROW, quantised
from everlearn.train.vit import ViT, counting_multiply_adds

pytestmark = pytest.mark.usefixtures("two_threads")


@pytest.fixture(scope="module")
def vits(wide):
    weights = load_weights(str(wide))
    narrow = quantised(ViT.of(weights), NARROW["int8"])
    return SimpleNamespace(
        exact=ViT.of(weights), narrow=narrow, onnx=on_onnx(narrow, block_sessions(weights))
    )


@pytest.mark.parametrize("length", [0, 6])
@pytest.mark.parametrize("count", [1, 17])
def test_a_block_on_onnx_is_torchs(vits, length, count):
    tokens, prefix = normal(3, count, 128), 3 * normal(3, length, 128, seed=1) if length else None
    assert [isinstance(each, OnnxBlock) for each in vits.onnx.blocks] == [False] + [True] * 4
    for blocks in list(zip(vits.onnx.blocks, vits.narrow.blocks, vits.exact.blocks, strict=True))[
        1:
    ]:
        ours, narrow, exact = (each(tokens, prefix, None) - tokens for each in blocks)
        assert not torch.equal(ours, narrow)
        assert ((ours - exact).norm(dim=-1) < 0.05 * exact.norm(dim=-1)).all()


@pytest.mark.parametrize("first", [0, 2])
def test_gradients_flow_from_the_first_prefix_on_and_count_alike(vits, first):
    def run(vit):
        prefix = normal(2, 4, 128, seed=1).requires_grad_()
        with counting_multiply_adds(vits.narrow) as total:
            with torch.no_grad():
                vit(normal(2, 17, 128))
            found = vit(normal(2, 17, 128), lambda at, _: prefix if at == first else None)
            (found.class_token @ normal(128)).sum().backward()
            return prefix.grad.flatten(1), total()

    (ours, our_count), (narrow, count), (exact, _) = map(run, (vits.onnx, vits.narrow, vits.exact))
    assert least_cosine(ours, exact) > 0.99
    assert torch.equal(ours, narrow) == (first == 0)
    assert our_count == count > 0


def test_training_takes_those_blocks_only_in_int8_with_a_lane_a_core_and_no_cap(vits, wide):
    def takes(plan, **options):
        runtime = Runtime.of(**{"precision": "int8"} | options)
        engine = Engine(runtime, lambda: block_sessions(load_weights(str(wide))))
        return isinstance(engine.for_training(vits.narrow, plan).blocks[1], OnnxBlock)

    assert takes(plan := Plan(1, lanes=2))
    assert not takes(plan, memory="8GB")
    assert not takes(plan, precision="float32")
    assert not takes(replace(plan, lanes=1))
    assert not takes(replace(plan, recompute=True))


@pytest.mark.parametrize("method", ["cps", "os-prompt", "coda-tome"])
def test_a_method_trains_through_them_and_repeats_itself(wide, method, monkeypatch):
    calls, forward = [], OnnxBlock.forward
    monkeypatch.setattr(OnnxBlock, "forward", lambda *at: calls.append(1) or forward(*at))
    first, second = taught_on(wide, method), taught_on(wide, method)
    assert calls
    assert first.evaluate(TEST).accuracy == 1
    assert_array_equal(first.scores(TEST[0]), second.scores(TEST[0]))
