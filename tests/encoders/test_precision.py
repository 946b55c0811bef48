"""The precision `auto`: when it means int8, who remembers it, and that the answers hold."""

import json
import pickle
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from helpers.models import QUICK, write_backbone
from helpers.pictures import scenes, tinted
from helpers.stored import FORMAT_1
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageDraw

from everlearn import Learner, Predictor
from everlearn.core.loaded_model import LoadedModel
from everlearn.encoders import precision
from everlearn.encoders.cache import CACHE_VARIABLE
from everlearn.encoders.encoder import FEWEST_FOR_LANES, OnnxEncoder
from everlearn.encoders.session import block_sessions
from everlearn.encoders.weights import load_weights, random_weights
from everlearn.model.file_format import read_model
from everlearn.runtime import runtime as running
from everlearn.runtime.device import Device
from everlearn.runtime.memory import SPARE
from everlearn.runtime.runtime import Plan, Runtime
from everlearn.runtime.units import MIB
from everlearn.train import linear
from everlearn.train.blocks import OnnxBlock, on_onnx
from everlearn.train.engine import Engine
from everlearn.train.linear import NARROW, quantised
from everlearn.train.vit import ViT, counting_multiply_adds

SHAPE = {"embed_dim": precision.LEAST_WIDTH, "depth": 6, "num_heads": 2}
TASK, TEST = tinted(range(3), 6), tinted(range(3), 4, seed=1)


@pytest.fixture(scope="module")
def tensors():
    torch.manual_seed(0)
    vit = timm.create_model(
        "vit_tiny_patch16_224", **SHAPE, img_size=32, patch_size=8, num_classes=0
    )
    # A fresh model's blocks add so little that their mistakes would not show.
    return {name: at + 0.04 * torch.randn_like(at) for name, at in vit.state_dict().items()}


@pytest.fixture(scope="module")
def wide(tensors, tmp_path_factory):
    return write_backbone(tmp_path_factory.mktemp("wide"), tensors, model_args=SHAPE)


@pytest.fixture(scope="module")
def spiky(tensors, tmp_path_factory):
    """One channel is so large that all the others round to zero."""
    planted = {name: tensor.clone() for name, tensor in tensors.items()}
    for block in range(SHAPE["depth"]):
        planted[f"blocks.{block}.norm2.bias"][0] = 1e4
        planted[f"blocks.{block}.mlp.fc1.weight"][:, 0] = 0
    return write_backbone(tmp_path_factory.mktemp("spiky"), planted, model_args=SHAPE)


@pytest.fixture(autouse=True)
def two_threads(monkeypatch):
    """So that there are lanes on any machine, and no clock has a say."""
    monkeypatch.setattr(running, "core_limit", lambda: 2)
    monkeypatch.setattr(linear, "_slowdown", lambda *works: 1)
    linear.unsupported_reason.cache_clear()
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(threads)
    linear.unsupported_reason.cache_clear()


@pytest.fixture
def checks(monkeypatch, tmp_path):
    """The backbones that were checked, from an empty cache on."""
    checked, check = [], precision.least_cosine
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path / "cache"))
    monkeypatch.setattr(precision, "least_cosine", lambda at: checked.append(at) or check(at))
    return checked


def new(backbone, method="auto", **options):
    settings = QUICK if method != "auto" else None
    return Learner(backbone, method=method, settings=settings, device="cpu", **options)


def taught(backbone, method="auto", **options):
    learner = new(backbone, method, **options)
    learner.learn(TASK)
    return learner


def in_use(learner):
    return learner._loaded.runtime.precision


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def least_cosine(first, second):
    return F.cosine_similarity(torch.as_tensor(first), torch.as_tensor(second), dim=-1).min()


# Choosing


@pytest.mark.parametrize("method", ["auto", "cps"])
def test_a_sound_wide_backbone_runs_in_int8(wide, method, caplog):
    found, asked, exact = (
        new(wide, method, precision=name).embed(TEST[0]) for name in (None, "int8", "float32")
    )
    assert_array_equal(found, asked)
    assert not np.array_equal(found, exact)
    assert not caplog.text


@pytest.mark.parametrize("asked", [None, "auto"])
@pytest.mark.parametrize(
    ("name", "method"), [("spiky", "auto"), ("spiky", "cps"), ("backbone", "auto"), ("wide", "ft")]
)
def test_any_other_runs_in_float32_without_a_word(request, name, method, asked, caplog):
    backbone = request.getfixturevalue(name)
    found, exact = (new(backbone, method, precision=at).embed(TEST[0]) for at in (asked, "float32"))
    assert_array_equal(found, exact)
    assert not caplog.text


def test_int8_that_torch_cannot_run_is_given_up_without_a_word(wide, monkeypatch, caplog):
    monkeypatch.setattr(torch.ops, "onednn", object())
    assert in_use(new(wide, "cps")) == "float32"
    assert not caplog.text


def test_only_what_could_run_in_int8_by_default_is_checked(backbone, wide, spiky, checks):
    new(backbone)
    new(wide, "ft")
    new(wide, precision="float32")
    assert in_use(new(spiky, precision="int8")) == "int8"
    assert checks == []


def test_a_verdict_is_kept_for_each_backbone_and_size(wide, spiky, checks):
    for _ in range(2):
        assert [in_use(new(each)) for each in (wide, spiky)] == ["int8", "float32"]
    assert len(checks) == 2
    new(wide, size=16)
    assert len(checks) == 3


@pytest.mark.parametrize("note", [b"", b"suits", b"\xff\x00"])
def test_a_damaged_verdict_is_reached_again_once(wide, checks, note, tmp_path):
    assert precision.suits_int8(weights := load_weights(str(wide)))
    notes = (tmp_path / "cache" / "backbones").iterdir()
    [file] = (each for each in notes if each.read_bytes() == precision.VERDICTS[True])
    file.write_bytes(note)
    assert [precision.suits_int8(weights) for _ in range(2)] == [True, True]
    assert len(checks) == 2


def test_a_verdict_needs_no_cache(wide, monkeypatch):
    monkeypatch.setenv(CACHE_VARIABLE, str(wide / "config.json" / "cache"))
    assert in_use(new(wide)) == "int8"


# Remembering


@pytest.mark.parametrize(
    ("made", "own"),
    [(None, "int8"), ("auto", "int8"), ("int8", "int8"), ("float32", "float32")],
)
def test_a_model_remembers_its_precision_and_a_call_overrides_it(wide, made, own, tmp_path):
    taught(wide, precision=made).save(path := tmp_path / "model")
    for asked, used in [("auto", "int8"), ("float32", "float32"), ("int8", "int8"), (None, own)]:
        learner = Learner.load(path, device="cpu", precision=asked)
        assert in_use(learner) == in_use(pickle.loads(pickle.dumps(learner))) == used
        learner.rename(learner.classes[0], f"as {asked}")
        learner.save(path)
    assert in_use(Learner.load(path, device="cpu")) == own


@pytest.mark.parametrize("made", ["auto", "float32"])
def test_the_command_remembers_and_overrides_alike(wide, photos, run, made, tmp_path):
    def answers(*words):
        status, printed, _ = run("predict", path, photos / "test", "--device", "cpu", *words)
        assert status == 0
        return printed

    path, other = tmp_path / "model", {"auto": "float32", "float32": "auto"}[made]
    given = ["--precision", made] if made == "float32" else []
    assert run("learn", path, photos / "first", "--backbone", wide, *given)[0] == 0
    assert run("learn", path, photos / "second", "--precision", other)[0] == 0
    assert json.loads(run("info", path, "--json")[1])["precision"] == made
    own, same, overridden = (
        answers("--json", *words) for words in ([], ["--precision", made], ["--precision", other])
    )
    assert own == same != overridden


def test_a_model_of_format_1_stays_in_float32_unless_asked(backbone, monkeypatch, tmp_path):
    monkeypatch.setattr("everlearn.methods.backbone.suits_int8", lambda weights: True)
    path, options = FORMAT_1 / "slda.safetensors", {"backbone": backbone, "device": "cpu"}
    assert in_use(Learner.load(path, precision="auto", **options)) == "int8"
    learner = Learner.load(path, **options)
    learner.undo()
    learner.save(tmp_path / "model")
    assert in_use(learner) == in_use(Learner.load(tmp_path / "model", **options)) == "float32"


def test_taking_up_another_file_leaves_the_earlier_model_its_precision(wide, tmp_path):
    for name in ("float32", "auto"):
        new(wide, precision=name).save(tmp_path / name)
    path = tmp_path / "float32"
    earlier = LoadedModel.of(read_model(path), Runtime.of(), path=path)
    later = earlier.reopened(tmp_path / "auto")
    assert (earlier.runtime.precision, later.runtime.precision) == ("float32", "int8")


# Answering


@pytest.mark.parametrize("method", ["auto", "cps"])
def test_an_answer_is_the_same_alone_in_bulk_and_in_another_order(wide, method):
    learner, images = taught(wide, method), scenes(range(4), 5)[0]
    images[0] = images[0] // 16
    classifier = learner._loaded.method.classifier
    assert (in_use(learner), classifier.plan(len(images), 0).lanes) == ("int8", 2)
    for ask in (learner.embed, learner.scores):
        assert_array_equal(bulk := ask(images), np.concatenate([ask(at) for at in images]))
        assert_array_equal(ask(images[::-1])[::-1], bulk)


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


@pytest.mark.parametrize("method", ["auto", "cps"])
def test_a_model_taught_in_int8_answers_alike_in_float32_and_exported(wide, method, run, tmp_path):
    (learner := taught(wide, method)).save(path := tmp_path / "model")
    exact = Learner.load(path, device="cpu", precision="float32")
    assert learner.evaluate(TEST).accuracy == exact.evaluate(TEST).accuracy == 1
    assert_allclose(learner.scores(TEST[0]), exact.scores(TEST[0]), atol=0.05)
    out = tmp_path / "model.onnx"
    assert run("export", path, out)[0] == 0
    assert_allclose(Predictor(out).scores(TEST[0]), exact.scores(TEST[0]), atol=1e-3)


def test_the_default_backbone_keeps_a_line_drawing():
    pen = ImageDraw.Draw(image := Image.new("RGB", (224, 224), "white"))
    pen.line([(60, 190), (60, 100), (112, 40), (164, 100), (164, 190), (60, 190)], "black", 3)
    weights = load_weights("facebook/dinov2-small")
    narrow, exact = (
        OnnxEncoder.open(weights, Runtime.of(precision=name), 0).attend(np.asarray(image))[0]
        for name in ("int8", "float32")
    )
    assert least_cosine(narrow, exact) > 0.99
    assert precision.suits_int8(weights)


class Steady(Device):
    """Whatever else the tests have left in memory."""

    def used_bytes(self):
        return 100 * MIB

    peak_bytes = used_bytes


@pytest.mark.parametrize(
    ("name", "images", "room", "lanes"),
    [
        ("int8", 2 * FEWEST_FOR_LANES, None, 2),
        ("int8", 2 * FEWEST_FOR_LANES - 1, None, 1),
        ("float32", 100, None, 1),
        ("int8", 100, 20 * MIB, 2),
        ("int8", 100, MIB, 1),
    ],
)
def test_lanes_are_taken_only_where_they_pay_and_fit(wide, name, images, room, lanes):
    runtime = Runtime.of(Steady(), room and 100 * MIB + SPARE + room, name)
    assert OnnxEncoder.open(load_weights(str(wide)), runtime, 0).plan(images, 0).lanes == lanes


def test_lanes_keep_prefixes_and_count_every_pass(wide):
    encoder = OnnxEncoder.open(load_weights(str(wide)), Runtime.of(precision="int8"), 2)
    encoder, found = encoder.with_prefixes(normal(2, 4, 128).numpy()), []
    for plan in (Plan(1), Plan(1, lanes=2)):
        with encoder.counting_multiply_adds() as total:
            found.append((np.concatenate(list(encoder.encode(plan, TEST[0]))).tobytes(), total()))
    assert found[0] == found[1]


# Training's blocks on ONNX Runtime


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
    first, second = taught(wide, method), taught(wide, method)
    assert calls
    assert first.evaluate(TEST).accuracy == 1
    assert_array_equal(first.scores(TEST[0]), second.scores(TEST[0]))
