"""Pooling the patches of a block into features."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from everlearn.encoders.encoder import OnnxEncoder
from everlearn.encoders.weights import load_weights
from everlearn.model.card import Pool
from everlearn.runtime.runtime import Runtime


def test_the_pools_are_weighted_means_and_deviations_of_the_patches(backbone):
    torch = pytest.importorskip("torch")
    from everlearn.train.vit import ViT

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
        OnnxEncoder.open(weights, Runtime.of(), 0).attend(image)[0][0, 1:], expected, atol=1e-4
    )
