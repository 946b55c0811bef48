"""Against the numbers that the authors' programs give."""

import pytest
from helpers.models import task_of
from helpers.training import encoder_of
from torch.testing import assert_close

from everlearn.recipes.parts import AllPatches
from everlearn.train.blocks import recomputing
from everlearn.train.losses import Examples, build_objective
from everlearn.train.vit import TokenMerger

TASK = task_of(2, [3, 4, 5], known=3)


def close(ours, theirs):
    assert_close(ours, theirs, atol=1e-5, rtol=1e-5)


def pool(known, name, tensors):
    halves = {each: known[f"{name}.{each}"].flatten(2).chunk(2, dim=1) for each in tensors}
    return {
        f"{half}.{each}": halves[each][place]
        for place, half in enumerate(["earlier", "current"])
        for each in tensors
    }


def filled(known, vit, method, prompts, settings=None):
    recipe, encoder = encoder_of(method, vit, settings)
    arrays = {name: known[name].numpy() for name in ("head.weight", "head.bias")}
    arrays |= {f"prompts.{name}": tensor.numpy() for name, tensor in prompts.items()}
    encoder.network.restore(arrays, classes=6)
    encoder.network.train_only(("prompts", "head"))
    return encoder.network, build_objective(recipe.loss, encoder, TASK)


def examples(known, sampler):
    return Examples(known["images"], known["labels"], 4, sampler, TASK.key, 0, range(4))


def assert_gradients(known, name, network):
    for each, weight in network.prompts.current.named_parameters():
        frozen, theirs = known[f"{name}.grad_{each}"].flatten(2).chunk(2, dim=1)
        assert (weight.grad - theirs).norm() / theirs.norm() < 1e-5
        assert not frozen.any()
        assert getattr(network.prompts.earlier, each).grad is None


def test_query_and_patch_scores(known, vit):
    query = vit(vit.embed(known["images"]))
    close(query.class_token, known["query"])
    close(query.patch_scores, known["cps.scores"])


@pytest.mark.parametrize("run", [lambda vit: vit, recomputing], ids=["plain", "recomputed"])
def test_coda_and_cps(known, vit, run):
    class Given(AllPatches):
        def kept(self, query, noise):
            return known["cps.kept"]

    network, loss = filled(known, vit, "cps", pool(known, "coda", ["keys", "attention", "prompts"]))
    close(network.encode(vit, known["images"]).class_token, known["coda.features"])
    sparse = examples(known, Given())
    close(loss.run(vit, loss.input(vit, sparse)).features, known["cps.features"])
    close(ours := loss(run(vit), sparse), known["cps.loss"])
    ours.backward()
    assert_gradients(known, "cps", network)


@pytest.mark.parametrize("run", [lambda vit: vit, recomputing], ids=["plain", "recomputed"])
def test_os_prompt(known, vit, run):
    network, loss = filled(known, vit, "os-prompt", pool(known, "os", ["keys", "prompts"]))
    close(network.encode(vit, known["images"]).class_token, known["os.features"])
    close(ours := loss(run(vit), examples(known, AllPatches())), known["os.loss"])
    ours.backward()
    assert_gradients(known, "os", network)


def test_the_released_form_of_the_qr_loss(known, vit):
    settings = {"loss.form": "program", "loss.weight": 1}
    _, loss = filled(known, vit, "os-prompt++", pool(known, "os", ["keys", "prompts"]), settings)
    close(loss(vit, examples(known, AllPatches())), known["os.loss"] + known["os.feature_mse"])


def test_dual_prompt(known, vit):
    prompts = {name: known[f"dual.{name}"] for name in ("shared", "keys", "prompts")}
    lengths = {"prompts.shared_length": 6, "prompts.length": 20}
    network, _ = filled(known, vit, "dual-prompt", prompts, lengths)
    close(network.encode(vit, known["images"]).class_token, known["dual.features"])


@pytest.mark.parametrize(
    ("method", "blocks", "answer"), [("l2p", 1, "features"), ("deep-l2p", 5, "features_deep")]
)
def test_l2p(known, vit, method, blocks, answer):
    prompts = {name: known[f"l2p.{name}"][:blocks] for name in ("keys", "prompts")}
    network, _ = filled(known, vit, method, prompts, {"prompts.size": 10, "prompts.length": 4})
    close(network.encode(vit, known["images"]).class_token, known[f"l2p.{answer}"])


def test_one_merge(known):
    merge = TokenMerger(5, known["tome.sizes"].flatten(1))
    merge.match(known["tome.keys"][:, None])
    close(merge(known["tome.tokens"]), known["tome.merged_tokens"])
    close(merge.following().sizes, known["tome.merged_sizes"].flatten(1))
