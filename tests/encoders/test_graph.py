"""The ONNX graph, against the torch ViT on the same weights."""

from dataclasses import replace
from functools import cache

import pytest

pytest.importorskip("torch")

import numpy as np
import onnx
import timm
import torch
import torch.nn.functional as F
import transformers
from numpy.linalg import norm
from numpy.testing import assert_allclose, assert_array_equal
from timm.models._hub import save_for_hf

from everlearn import EverlearnError
from everlearn.encoders.builder import Graph
from everlearn.encoders.cache import CACHE_VARIABLE
from everlearn.encoders.config import IMAGENET
from everlearn.encoders.encoder import OnnxEncoder
from everlearn.encoders.graph import ViTGraph
from everlearn.encoders.int8 import LEAST_PEAK_AFTER_GELU, ZERO_AFTER_GELU, weight_levels
from everlearn.encoders.session import GRAPH, WEIGHTS, open_session
from everlearn.encoders.weights import load_weights
from everlearn.model.card import Pool
from everlearn.runtime.runtime import Runtime
from everlearn.train.vit import ViT

TIMM = [
    "vit_tiny_patch16_224",
    "deit_tiny_distilled_patch16_224",
    "deit3_small_patch16_224",
    "vit_small_patch14_dinov2",
    "vit_small_patch14_reg4_dinov2",
]
TRANSFORMERS = ["ViTModel", "DeiTModel", "Dinov2Model", "Dinov2WithRegistersModel"]
REGISTERS = TRANSFORMERS[-1]
DEPTH, OWN_SIZE = 3, 48
# Of a token's length. Random weights lose more to rounding than trained ones.
INT8_ERROR = 0.05


@pytest.fixture(scope="module")
def miniature(tmp_path_factory):
    """A layout's weights, as its own library saves them."""

    @cache
    def folder_of(layout, depth, width):
        folder = tmp_path_factory.mktemp("miniature")
        torch.manual_seed(0)
        if layout in TIMM:
            shape = {"embed_dim": width, "depth": depth, "num_heads": 4}
            shape |= {"img_size": OWN_SIZE, "patch_size": 8}
            model = timm.create_model(layout, **shape)
        else:
            kind = getattr(transformers, layout)
            shape = {"hidden_size": width, "num_hidden_layers": depth, "num_attention_heads": 4}
            shape |= {"image_size": OWN_SIZE, "patch_size": 8, "intermediate_size": 3 * width}
            model = kind(kind.config_class(**shape))
        # Fresh models have unit scales and zero biases, which would hide mistakes.
        for weight in model.requires_grad_(False).parameters():
            weight += torch.randn_like(weight) * width**-0.5
        if layout in TIMM:
            save_for_hf(model, folder, model_args=shape, safe_serialization=True)
        else:
            model.save_pretrained(folder)
        return str(folder)

    def of(layout, size=None, depth=DEPTH, width=32):
        return replace(load_weights(folder_of(layout, depth, width), size), normalisation=IMAGENET)

    return of


def images_for(weights, count=2):
    size = weights.shape.size
    return np.random.default_rng(0).integers(256, size=(count, size, size, 3), dtype=np.uint8)


def prefixes_for(weights, blocks, length=6):
    shape = (blocks, length, weights.shape.width)
    return np.random.default_rng(1).standard_normal(shape, np.float32)


def round_to_bytes(vit):
    """The weights that the graph has in int8, and the rows that meet them, take only its values."""

    def by_token(_, given):
        [rows] = given
        peaks = rows.abs().amax(-1, keepdim=True).clamp(min=LEAST_PEAK_AFTER_GELU)
        step = peaks / (255 - ZERO_AFTER_GELU)
        return (rows / step).round() * step

    def by_image(_, given):
        """As ONNX defines DynamicQuantizeLinear."""
        [rows] = given
        low = rows.amin((1, 2), keepdim=True).clamp(max=0)
        step = (rows.amax((1, 2), keepdim=True).clamp(min=0) - low) / 255
        zero = (-low / step).round()
        return (((rows / step).round() + zero).clamp(0, 255) - zero) * step

    def round_weight(layer):
        levels, scales = weight_levels(layer.weight.numpy())
        layer.weight.copy_(torch.from_numpy(levels * scales[:, None]))

    for block in vit.blocks[1:]:
        for name in ("query", "key", "value", "output", "expand", "contract"):
            round_weight(layer := getattr(block, name))
            layer.register_forward_pre_hook(by_token if name == "contract" else by_image)
        block.expand.register_forward_pre_hook(lambda _, given, __: (given, {}), with_kwargs=True)
        block.expand.register_forward_hook(lambda _, __, rows: F.gelu(rows, approximate="tanh"))

    last, unrounded = vit.last_block, []

    def round_normed(_, __, rows):
        """The patch scores norm the patches again, which the graph rounds with the rest."""
        unrounded.append(rows)
        return by_image(_, unrounded[:1])[:, -rows.shape[1] :]

    round_weight(last.key)
    round_weight(last.value)
    last.attention_norm.register_forward_hook(round_normed)
    last.query.register_forward_pre_hook(lambda *_: unrounded[0][:, 0])


def by_torch(weights, images, prefixes=(), int8=False):
    """The pooled tokens with the places, and the patches' scores."""

    def prefix(block, tokens):
        if block >= len(prefixes):
            return None
        return torch.from_numpy(prefixes[block]).expand(len(tokens), -1, -1)

    vit, scaling = ViT.of(weights), weights.normalisation
    if int8:
        round_to_bytes(vit)
    pixels = torch.from_numpy((images / 255 - scaling.mean) / scaling.std).float()
    encoding = vit(vit.embed(pixels.permute(0, 3, 1, 2)), prefix)
    patches = encoding.for_places.numpy()
    places = weights.shape.place_weights() @ (patches / norm(patches, axis=2, keepdims=True))
    return np.concatenate([encoding.pooled.numpy(), places], 1), encoding.patch_scores.numpy()


def by_onnx(encoder, images):
    tokens, scores = zip(*map(encoder.attend, images), strict=True)
    return np.concatenate(tokens), np.stack(scores)


def opened(weights, blocks=0, precision="float32"):
    return OnnxEncoder.open(weights, Runtime.of(precision=precision), blocks)


def assert_alike(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert_allclose(ours, theirs, atol=1e-4, rtol=1e-4, equal_nan=False)


def errors_of(found, expected):
    """Of each pooled token, as a share of its length."""
    return norm(found[0] - expected[0], axis=-1) / norm(expected[0], axis=-1)


@pytest.mark.parametrize("size", [OWN_SIZE, 8, 32, 72])
@pytest.mark.parametrize("layout", TIMM + TRANSFORMERS)
def test_a_plain_pass_is_torchs(miniature, layout, size):
    weights = miniature(layout, size)
    images = images_for(weights)
    assert_alike(by_onnx(opened(weights), images), by_torch(weights, images))


@pytest.mark.parametrize(("blocks", "length"), [(1, 2), (DEPTH, 6)])
@pytest.mark.parametrize("layout", TIMM + TRANSFORMERS)
def test_one_session_serves_with_and_without_prefixes(miniature, layout, blocks, length):
    weights = miniature(layout)
    images, prefixes = images_for(weights), prefixes_for(weights, blocks, length)
    plain = opened(weights, blocks)
    prompted = plain.with_prefixes(prefixes)
    expected, without = by_torch(weights, images, prefixes), by_torch(weights, images)
    assert errors_of(expected, without).max() > 1e-3
    assert prompted.sessions is plain.sessions
    assert_alike(by_onnx(plain, images), without)
    assert_alike(by_onnx(prompted, images), expected)
    assert_alike(by_onnx(prompted.with_prefixes(None), images), without)


@pytest.mark.parametrize("depth", [1, 2])
def test_a_backbone_too_shallow_to_have_thirds(miniature, depth):
    weights = miniature(REGISTERS, depth=depth)
    images, prefixes = images_for(weights), prefixes_for(weights, depth)
    found = by_onnx(opened(weights, depth).with_prefixes(prefixes), images)
    assert_alike(found, by_torch(weights, images, prefixes))


@pytest.mark.parametrize("blocks", [0, 2])
@pytest.mark.parametrize("layout", TIMM + TRANSFORMERS)
def test_int8_rounds_and_stays_close(miniature, layout, blocks):
    weights = miniature(layout)
    images, prefixes = images_for(weights), prefixes_for(weights, blocks)
    found = by_onnx(opened(weights, blocks, "int8").with_prefixes(prefixes), images)
    assert 1e-5 < errors_of(found, by_torch(weights, images, prefixes)).max() < INT8_ERROR


@pytest.mark.parametrize("blocks", [0, 2])
@pytest.mark.parametrize("layout", TIMM + TRANSFORMERS)
def test_int8_loses_nothing_but_by_rounding(miniature, layout, blocks):
    weights = miniature(layout, 16)
    images, prefixes = images_for(weights, 9), prefixes_for(weights, blocks)
    found = by_onnx(opened(weights, blocks, "int8").with_prefixes(prefixes), images)
    errors = errors_of(found, by_torch(weights, images, prefixes, int8=True)).max(axis=1)
    assert np.median(errors) < 1e-5  # now and then a value lies halfway, and goes the other way


def test_int8_weights_cannot_overflow_where_neighbours_are_added_in_16_bits():
    weight = np.random.default_rng(0).uniform(-0.2, 1, (200, 65)).astype(np.float32)
    weight[0] = 0
    levels, scales = weight_levels(weight)
    assert 255 * abs(levels[:, :-1:2].astype(int) + levels[:, 1::2]).max() < 2**15
    assert (abs(levels * scales[:, None] - weight) <= 0.501 * scales[:, None]).all()


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_large_weights_lie_beside_a_valid_graph(miniature, precision, monkeypatch, tmp_path):
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path))
    weights = miniature(REGISTERS, width=160)
    images = images_for(weights)
    found = by_onnx(opened(weights, 2, precision), images)
    [graph] = tmp_path.rglob(GRAPH)
    onnx.checker.check_model(graph, full_check=True)
    assert graph.with_name(WEIGHTS).stat().st_size > 5 * graph.stat().st_size
    bound = INT8_ERROR if precision == "int8" else 1e-5
    assert errors_of(found, by_torch(weights, images)).max() < bound


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("opset", [14, 17, 18])
def test_any_opset_gives_a_batch_what_each_image_gets_alone(miniature, opset, int8, tmp_path):
    weights, graph = miniature(REGISTERS), Graph(opset)
    shape, images, prefixes = weights.shape, images_for(weights, 3), prefixes_for(weights, DEPTH)
    images[0] //= 8
    tokens, scores = ViTGraph(graph, weights, int8=int8)(
        graph.input("images", np.uint8, ["B", shape.size, shape.size, 3]),
        graph.constant(prefixes.reshape(DEPTH, 2, -1, shape.width)),
        DEPTH,
    )
    graph.output("tokens", tokens, np.float32, ["B", 4 + shape.places, shape.width])
    graph.output("scores", scores, np.float32, ["B", shape.patches])
    onnx.checker.check_model(graph.model, full_check=True)
    onnx.save(graph.model, tmp_path / GRAPH)
    session = open_session(tmp_path / GRAPH)
    together = session.run(None, {"images": images})
    alone = [session.run(None, {"images": image[None]}) for image in images]
    assert_alike(together, map(np.concatenate, zip(*alone, strict=True)))
    assert errors_of(together, by_torch(weights, images, prefixes)).max() < (
        INT8_ERROR if int8 else 1e-5
    )


def test_a_view_need_not_be_contiguous(miniature):
    weights = miniature(REGISTERS)
    encoder, mirrored = opened(weights), images_for(weights)[:, :, ::-1]
    assert_array_equal(by_onnx(encoder, mirrored)[0], by_onnx(encoder, mirrored.copy())[0])


@pytest.mark.parametrize("precision", ["float32", "int8"])
@pytest.mark.parametrize(
    "tensor",
    [
        "embed.positions",
        "blocks.0.expand.weight",
        "blocks.1.expand.weight",
        "blocks.1.key.bias",
        "norm.bias",
    ],
)
def test_weights_that_are_not_finite_are_an_error(miniature, tensor, precision):
    sound = miniature(REGISTERS)

    def read(name):
        array = sound.read(name)
        array.flat[0] = np.nan if name == tensor else array.flat[0]
        return array

    broken = replace(sound, read=read, record=replace(sound.record, sha256=tensor))
    with pytest.raises(EverlearnError, match="finite"):
        by_onnx(opened(broken, precision=precision), images_for(sound))


def test_the_pools_are_weighted_means_and_deviations_of_the_patches(backbone):
    weights = load_weights(str(backbone))
    pools = (*weights.shape.pools, Pool(0, "mean", 1), Pool(2, "deviation", 1, attended=True))
    weights = replace(weights, shape=(shape := replace(weights.shape, pools=pools)))
    image = np.random.default_rng(0).integers(256, size=(shape.size, shape.size, 3), dtype=np.uint8)
    vit, entering = ViT.of(weights), []
    for block in (*vit.blocks, vit.last_block):
        block.register_forward_pre_hook(lambda _, given: entering.append(given[0][0].numpy()))
    mean, std = weights.normalisation.mean, weights.normalisation.std
    with torch.no_grad():
        pixels = torch.tensor((image / 255 - mean) / std).float().permute(2, 0, 1)[None]
        encoding = vit(vit.embed(pixels))
    attention, side = encoding.attention.numpy().reshape(shape.heads, -1).mean(axis=0), 4
    rows, columns = (np.indices((side, side)).reshape(2, -1) + 0.5) / side - 0.5

    expected = []
    for pool in pools:
        patches, shares = entering[pool.after][shape.special :], np.ones(side**2)
        if pool.sigma:
            shares *= np.exp(-(rows**2 + columns**2) / (2 * pool.sigma**2))
        if pool.attended:
            shares *= attention
        centre = np.average(patches, axis=0, weights=shares)
        variance = np.average((patches - centre) ** 2, axis=0, weights=shares)
        expected.append(centre if pool.statistic == "mean" else variance**0.5)
    assert_allclose(encoding.pooled[0, 1:], expected, atol=1e-4)
    assert_allclose(
        OnnxEncoder.open(weights, Runtime.of(), 0).attend(image)[0][0, 1:6], expected, atol=1e-4
    )
