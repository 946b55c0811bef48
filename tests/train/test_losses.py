"""What has no published numbers, against its equations worked through one image at a time."""

import numpy as np
import pytest
import torch
from helpers import textbook
from helpers.models import task_of
from helpers.textbook import cos, cross_entropy
from helpers.training import encoder_of
from torch.testing import assert_close

from everlearn.recipes.parts import AllPatches, Consistency, QueryPool
from everlearn.train.losses import Examples, build_objective, query_distance, smoothing

LABELS = [4, 5, 5, 4]
TASKS = [task_of(1, [0, 1]), task_of(2, [2, 3], known=2), task_of(3, LABELS, known=4)]


@pytest.fixture
def third_task(vit, known):
    """A network in its third task with every weight moved, its loss, and that loss's value."""

    def of(method, settings=None):
        recipe, encoder = encoder_of(method, vit, settings)
        generator = torch.Generator().manual_seed(0)
        for task in TASKS:
            encoder = encoder.grown(task)
            for weight in encoder.network.train_only(("prompts", "head", "backbone")):
                spread = 0.01 if recipe.training.backbone else 0.3
                weight.data = weight + spread * torch.randn(weight.shape, generator=generator)
        objective = build_objective(recipe.loss, encoder, task)
        images = known["images"], torch.tensor(LABELS)
        examples = Examples(*images, 4, AllPatches(), task.key, 0, range(4))
        return encoder, objective, objective(encoder.vit, examples)

    return of


def assert_same_loss(ours, expected, weights):
    assert_close(ours, expected, atol=1e-5, rtol=1e-5)
    gradients = (torch.autograd.grad(loss, weights) for loss in (ours, expected))
    for first, second in zip(*gradients, strict=True):
        assert (first - second).norm() < 1e-4 * second.norm()


def masked_loss(head, feature, label):
    return cross_entropy(head.weight[4:] @ feature + head.bias[4:], label - 4)


def test_the_qr_loss_by_hand():
    query, reference, keys = torch.tensor([[3.0, 0]]), torch.tensor([[0, 2.0]]), 2 * torch.eye(2)

    def loss(**switches):
        return query_distance(QueryPool(**switches), query, reference, keys).item()

    def sigmoid(x):
        return 1 / (1 + np.exp(-x))

    assert loss(cosine=False, softmax=False) == 6**2 + 4**2
    assert loss(softmax=False) == 2
    assert loss(cosine=False) == pytest.approx(2 * (sigmoid(6) - sigmoid(-4)) ** 2)
    assert loss() == pytest.approx(2 * (sigmoid(1) - sigmoid(-1)) ** 2)


@pytest.mark.parametrize("cut", [0, 8])
def test_os_prompt_plus_plus(third_task, torch_weights, known, cut):
    encoder, _, ours = third_task("os-prompt++", {"loss.weight": 50, "loss.reference_blocks": cut})
    pool, expected = encoder.network.prompts, 0
    keys, prompts = pool.joined("keys"), pool.joined("prompts")

    def scores(block, token):
        return torch.stack([cos(token, key) for key in keys[block]])

    def prefix(block, token):
        return (scores(block, token) @ prompts[block]).view(8, -1) if block < 5 else None

    for image, label in zip(known["images"], LABELS, strict=True):
        plain, tokens = (
            textbook.class_tokens(torch_weights, image, *how) for how in ([], [prefix])
        )
        reference = plain[cut] if cut else textbook.norm(torch_weights, "norm", plain[-1])
        for block in range(5):
            apart = scores(block, tokens[block]).softmax(0) - scores(block, reference).softmax(0)
            expected += 50 * apart.square().sum() / 4
        feature = textbook.norm(torch_weights, "norm", tokens[-1])
        expected += masked_loss(encoder.network.head, feature, label) / 4
    assert_same_loss(ours, expected, pool.trained())


@pytest.mark.parametrize(("method", "over"), [("deep-l2p", "mean"), ("os-l2p", "sum")])
def test_l2p_pulls_each_images_own_keys(third_task, torch_weights, known, method, over):
    encoder, _, ours = third_task(method, {"prompts.over_blocks": over})
    pool, terms = encoder.network.prompts, []
    for image, label in zip(known["images"], LABELS, strict=True):
        plain = textbook.feature(torch_weights, image)

        def prefix(block, token, plain=plain):
            if block >= 5:
                return None
            query = token.detach() if method == "os-l2p" else plain
            scores = [cos(query, key) for key in pool.keys[block]]
            best = sorted(range(30), key=lambda each: -scores[each])[:5]
            terms.extend((1 - scores[each]) / (5 if over == "mean" else 1) for each in best)
            chosen = pool.prompts[block, best]
            return torch.cat([*chosen[:, :10], *chosen[:, 10:]])

        feature = textbook.feature(torch_weights, image, prefix=prefix)
        terms.append(masked_loss(encoder.network.head, feature, label) / 4)
    assert_same_loss(ours / 100, sum(terms) / 100, pool.trained())


@pytest.mark.parametrize("method", ["dual-prompt", "os-dual"])
def test_dual_prompt_trains_the_current_expert(third_task, torch_weights, known, method):
    encoder, _, ours = third_task(method)
    pool, terms = encoder.network.prompts, []
    for image, label in zip(known["images"], LABELS, strict=True):
        plain = textbook.feature(torch_weights, image)

        def prefix(block, token, plain=plain):
            if block not in (2, 3, 4):
                return pool.shared[block] if block < 2 else None
            query = token.detach() if method == "os-dual" else plain
            terms.append((1 - cos(query, pool.keys[block - 2, 2])) / 3)
            return pool.prompts[block - 2, 2]

        feature = textbook.feature(torch_weights, image, prefix=prefix)
        terms.append(masked_loss(encoder.network.head, feature, label) / 4)
    assert_same_loss(ours, sum(terms), pool.trained())


def test_c_prompts_smoothing_by_hand():
    earlier = torch.tensor([[np.log(9), 0]] * 2, dtype=torch.float32)
    # The first image's current head wins by more than the margin, and the second's does not.
    best = earlier[:, 0] + torch.tensor([0.2, 0.05])
    expected = [-(share * np.log(0.9) + (1 - share) * np.log(0.1)) for share in (0.9, 0.75)]
    ours = smoothing(Consistency(temperature=2, margin=0.1), earlier, best)
    assert ours.item() == pytest.approx(np.mean(expected))


def test_c_prompts_four_losses_and_its_inference(third_task, torch_weights, known):
    settings = {"prompts.length": 3, "loss.weight": 0.7, "loss.temperature": 1.5}
    encoder, objective, ours = third_task("c-prompt", settings)
    network, expected, drawn, inferred = encoder.network, 0, set(), []
    head, keys = network.head, network.prompts.routes.keys
    tokens = [*network.prompts.tokens[:2].detach(), network.prompts.tokens[2]]

    def under(task, image):
        return textbook.class_tokens(
            torch_weights, image, joining=dict(zip((0, 5), tokens[task], strict=True))
        )[-1]

    for number, (image, label) in enumerate(zip(known["images"], LABELS, strict=True)):
        query, feature = textbook.class_tokens(torch_weights, image)[-1], under(2, image)
        expected += masked_loss(objective.head, feature, label)

        *earlier, current = (head.weight.detach() @ feature + head.bias.detach()).chunk(3)
        for logits in earlier:
            temperature = 1 if current.max() > logits.max() + 0.1 else 1.5
            target = (logits.detach() / temperature).softmax(0)
            expected -= 0.7 / 2 * target @ logits.softmax(0).log()

        scores = torch.stack([cos(query, key) for key in [*keys[:4].detach(), *keys[4:]]])
        expected += cross_entropy(scores, label)

        drawn.add(task := TASKS[2].key.rng("task", 0, number).integers(3))
        expected += masked_loss(head, under(task, image), label)
        inferred.append(under(scores.argmax() // 2, image))

    assert len(drawn) > 1
    trained = network.prompts.trained() + head.trained() + objective.weights
    assert_same_loss(ours, expected / 4, trained)
    assert_close(
        encoder.tokens(known["images"])[:, 0],
        torch.stack(inferred),
        atol=1e-4,
        rtol=1e-4,
    )


def test_lwf_distils_the_model_from_before_the_task(third_task, known):
    def logits(encoder):
        return encoder.network.head(encoder.tokens(known["images"])[:, 0])

    encoder, _, ours = third_task("lwf")
    expected = 0
    for now, before, label in zip(logits(encoder), logits(encoder.previous), LABELS, strict=True):
        assert len(before) == 4
        assert not torch.allclose(now[:4], before)
        target, shares = (before.detach() / 2).exp(), (now[:4] / 2).exp()
        distilled = -target / target.sum() @ (shares / shares.sum()).log()
        expected += cross_entropy(now[4:], label - 4) + distilled
    assert_same_loss(ours, expected / 4, [encoder.vit.embed.positions])


def test_tome_merges_in_every_block_of_the_prompted_pass(third_task, torch_weights, known):
    encoder, _, _ = third_task("coda-tome", {"tokens.drop": 0.6})
    pool, expected = encoder.network.prompts, []
    keys, attention, prompts = map(pool.joined, ("keys", "attention", "prompts"))
    for image in known["images"]:
        query = textbook.feature(torch_weights, image)

        def prefix(block, token, query=query):
            if block >= 5:
                return None
            parts = zip(attention[block], keys[block], prompts[block], strict=True)
            return sum(cos(query * a, k) * p for a, k, p in parts).view(8, -1)

        expected.append(textbook.feature(torch_weights, image, prefix=prefix, pairs=2))
    ours = encoder.tokens(known["images"])[:, 0]
    assert_close(ours, torch.stack(expected), atol=1e-5, rtol=1e-5)


def test_features_without_prompts_are_read_as_those_with_them_are(vit, torch_weights, known):
    def unprompted(method):
        return encoder_of(method, vit)[1].with_prefixes(None).tokens(known["images"])[0, 0]

    image = known["images"][0]
    assert_close(
        unprompted("c-prompt"),
        textbook.class_tokens(torch_weights, image)[-1],
        atol=1e-4,
        rtol=1e-4,
    )
    assert_close(unprompted("coda-tome"), textbook.feature(torch_weights, image, pairs=1))
