"""Against the numbers that the authors' programs give."""

import pytest
import torch
from torch.testing import assert_close

from everlearn.engine.recompute import recomputing
from everlearn.methods.network import Network
from everlearn.methods.recipe import METHODS
from everlearn.tokens.sampling import keep_patches

POOL = ("keys", "attention", "prompts")


def close(ours, theirs):
    assert_close(ours, theirs, atol=1e-5, rtol=1e-5)


@pytest.fixture
def network(known, vit):
    arrays = {name: known[name].numpy() for name in ("head.weight", "head.bias")}
    for name in POOL:
        earlier, current = known[f"coda.{name}"].flatten(2).chunk(2, dim=1)
        arrays[f"prompts.earlier.{name}"] = earlier.numpy()
        arrays[f"prompts.current.{name}"] = current.numpy()
    network = Network(METHODS["cps"], vit.shape)
    network.restore(arrays, classes=6)
    return network


def test_query_and_patch_scores(known, vit):
    query = vit(vit.embed(known["images"]))
    close(query.class_token, known["query"])
    close(query.patch_scores, known["cps.scores"])


def test_coda_features(known, vit, network):
    close(network.features(vit, known["images"]), known["coda.features"])


@pytest.mark.parametrize("recompute", [False, True])
def test_cps_features_loss_and_gradients(known, vit, network, recompute):
    network.train_only(("prompts", "head"))
    features = network.features(
        recomputing(vit) if recompute else vit,
        known["images"],
        lambda tokens, query, noise: keep_patches(tokens, 1, known["cps.kept"]),
    )
    loss = network.head.loss(features, known["labels"], torch.tensor([3, 4, 5]))
    loss.backward()

    close(features, known["cps.features"])
    close(loss, known["cps.loss"])
    for name in POOL:
        frozen, theirs = known[f"cps.grad_{name}"].flatten(2).chunk(2, dim=1)
        ours = getattr(network.prompts.current, name).grad
        assert (ours - theirs).norm() / theirs.norm() < 1e-5
        assert not frozen.any()
        assert getattr(network.prompts.earlier, name).grad is None
