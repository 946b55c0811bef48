"""The training loop, and that the way a batch is run never changes its result."""

import math
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers.models import QUICK, task_of
from helpers.pictures import tinted
from helpers.training import encoder_of
from torch.testing import assert_close

from everlearn import Learner
from everlearn.images import reader
from everlearn.images.decode import decode
from everlearn.recipes.catalogue import METHODS, recipe_of
from everlearn.recipes.parts import Adam, Sgd
from everlearn.recipes.recipe import Training
from everlearn.runtime.random import Key
from everlearn.runtime.runtime import Plan
from everlearn.train.engine import in_lanes
from everlearn.train.linear import on_onednn, onednn_is_faster
from everlearn.train.loop import Batch, Trainer, batches_of
from everlearn.train.optimisers import Optimiser

VIEWS = np.random.default_rng(0).integers(256, size=(7, 32, 32, 3), dtype=np.uint8)
DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]
TRAINED = [(name, {}) for name in METHODS if name not in ("auto", "ncm", "slda", "ranpac")] + [
    ("cps", {"prompts.blocks": 12}),
    ("os-prompt++", {"tokens": "merged", "loss.weight": 1, "prompts.blocks": 12}),
    ("ranpac", {"prompts": "shared", "head.width": 8}),
]


def second_task(vit, method, settings=None, device="cpu"):
    recipe, encoder = encoder_of(method, vit, settings, device)
    task = task_of(1 if method == "ranpac" else 2, [2, 3, 2, 3, 2, 3, 3], known=2)
    return Trainer(recipe, encoder.grown(task_of(1)).grown(task), task)


def gradients(trainer, stage, plan):
    trainer.network.zero_grad()
    trainer.accumulate(stage, plan, Batch(0, range(7)), iter(VIEWS))
    if trainer.network.backbone is None:
        assert all(weight.grad is None for weight in trainer.vit.parameters())
    weights = trainer.network.named_parameters()
    return {name: weight.grad.cpu() for name, weight in weights if weight.grad is not None}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("method", "settings"), TRAINED, ids=str)
def test_every_plan_gives_the_whole_batchs_gradient(vit, method, settings, device):
    on_cpu, trainer = (second_task(vit, method, settings, each) for each in ("cpu", device))
    assert trainer.stages
    for stage in trainer.stages:
        whole = gradients(on_cpu, stage, Plan(7))
        # A key's bias shifts all logits alike, so its gradient is rounding alone.
        real = {name: each for name, each in whole.items() if "key.bias" not in name}
        assert all(each.any() for each in real.values())
        for plan in (Plan(3, lanes=2), Plan(2, lanes=3, recompute=True)):
            split = gradients(trainer, stage, plan)
            assert split.keys() == whole.keys()
            for name, gradient in real.items():
                assert (split[name] - gradient).norm() < 1e-4 * gradient.norm() + 1e-8, name


def test_the_penalty_counts_once_a_batch_and_only_while_prompts_train(vit):
    # More rows than dimensions, so that the penalty is not zero from the start.
    plain, penalised = (
        second_task(vit, "cps", {"prompts.components": 20, "prompts.orthogonality": weight})
        for weight in (0, 100)
    )
    (first, second), network = plain.stages, penalised.network
    [expected, *_] = torch.autograd.grad(
        inputs=network.train_only(("prompts",)), outputs=network.prompts.penalty()
    )
    without, with_it = (gradients(each, first, Plan(2, lanes=2)) for each in (plain, penalised))
    assert expected.norm() > 0.1
    assert_close(with_it["prompts.current.keys"] - without["prompts.current.keys"], expected)
    assert gradients(penalised, second, Plan(7)).keys() == {"head.weight", "head.bias"}


def test_each_stage_trains_only_its_own_weights(vit):
    trainer = second_task(vit, "cps")
    first, second = (gradients(trainer, stage, Plan(7)) for stage in trainer.stages)
    current = {f"prompts.current.{name}" for name in ("keys", "attention", "prompts")}
    assert second.keys() == {"head.weight", "head.bias"}
    assert first.keys() == second.keys() | current
    assert not first["head.weight"][:2].any()


@pytest.mark.skipif(not onednn_is_faster(), reason="the fused blocks need AVX-512")
def test_fused_blocks_match_the_plain_ones(vit, known):
    tokens, prefix = vit.embed(known["images"]), known["coda.prompts"][0, :4]
    ours, plain = (each(tokens, lambda *_: prefix) for each in (on_onednn(deepcopy(vit)), vit))
    assert_close(ours.class_token, plain.class_token)
    assert_close(ours.patch_scores, plain.patch_scores)


def test_a_torch_without_the_private_operator_gets_the_plain_blocks(monkeypatch):
    monkeypatch.setattr(torch.ops, "mkldnn", object())
    assert not onednn_is_faster.__wrapped__()


def test_lanes_keep_order_and_leave_torchs_thread_count_alone():
    def threads(job=None):
        return job, torch.get_num_threads()

    _, before = threads()
    assert list(in_lanes(2, threads, range(9))) == [(job, max(1, before // 2)) for job in range(9)]
    with ThreadPoolExecutor(1) as new_thread:
        assert threads() == new_thread.submit(threads).result() == (None, before)


def test_lanes_flush_subnormal_numbers_and_the_caller_keeps_them():
    def survivors(count):
        return int((torch.full((count,), 1e-30) * 1e-10).view(torch.int32).count_nonzero())

    count, before = 2**18, torch.get_num_threads()
    torch.set_num_threads(4)  # so that each lane shares the product with another thread
    try:
        assert list(in_lanes(2, survivors, [count] * 4)) == [0] * 4
        assert survivors(count) == count
    finally:
        torch.set_num_threads(before)


def test_reused_views_are_the_first_epochs_own(backbone, tensors_of, monkeypatch):
    def run(views):
        settings = QUICK | {"training.reused_views": views}
        learner, passes = Learner(backbone, method="cps", settings=settings), []
        with monkeypatch.context() as patch:
            patch.setattr(reader, "decode", lambda *given: passes.append(1) or decode(*given))
            learner.learn(tinted([0, 1], 6))
        return tensors_of(learner), len(passes) // 12

    (paper, all_passes), (each_once, _), (one, passes) = run(0), run(3), run(1)
    assert_close(each_once, paper)
    assert passes == all_passes - 2
    assert (one["prompts.current.keys"] == paper["prompts.current.keys"]).all()
    assert (one["head.weight"] != paper["head.weight"]).any()


def test_stages():
    def stages(method):
        return [(stage.epochs, stage.tokens.name) for stage in recipe_of(method).stages()]

    assert stages("cps") == [(range(8), "critical"), (range(8, 20), "all")]
    assert stages("coda") == [(range(20), "all")]


def test_the_schedule():
    training = Training(epochs=11)
    rates = [training.rate_in(epoch) for epoch in (0, 5, 10)]
    assert rates == pytest.approx([1e-3, 1e-3 * math.cos(99 * math.pi / 400), 1.5707e-5], rel=1e-4)
    assert replace(training, epochs=1).rate_in(0) == 1e-3
    delayed, half = (replace(training, schedule=each) for each in ("delayed", "half-cosine"))
    assert [delayed.rate_in(epoch) for epoch in (0, 1, 6)] == [1e-3, 1e-3, rates[1]]
    assert replace(half, epochs=6).rate_in(4) == pytest.approx(0.25e-3)


def test_a_batch_is_joined_by_as_many_stored_images():
    first, second = batches_of(20, Training(), 0, Key(0, 1), stored=30)
    assert [image >= 20 for image in second.images] == [False] * 4 + [True] * 4
    assert len({*first.images, *second.images}) == 40


def test_a_partial_batch_is_dropped_only_if_asked_and_there_is_a_full_one():
    def batches(images, **settings):
        return [batch.images for batch in batches_of(images, Training(**settings), 0, Key(0, 1))]

    first, second = batches(20)
    assert (len(first), sorted(first + second)) == (16, list(range(20)))
    assert batches(20, partial_batch="drop") == [first]
    assert [len(batch) for batch in batches(5, partial_batch="drop")] == [5]


def test_draws_differ_by_seed_task_purpose_epoch_and_image():
    def draw(seed=0, task=1, purpose="crop", epoch=0, image=0):
        return Key(seed, task).rng(purpose, epoch, image).random()

    others = [draw(seed=1), draw(task=2), draw(purpose="order"), draw(epoch=1), draw(image=1)]
    assert draw() == draw()
    assert len({draw(), *others}) == 6


@pytest.mark.parametrize(
    ("rule", "kind", "options"),
    [
        (Adam(), torch.optim.Adam, {}),
        (Sgd(decay=0.1), torch.optim.SGD, {"momentum": 0.9, "weight_decay": 0.1}),
    ],
)
def test_optimisers_match_torchs_with_clipping_and_a_weight_that_rests(rule, kind, options):
    generator = torch.Generator().manual_seed(0)
    ours = [torch.randn(4, 3, generator=generator) for _ in range(2)]
    theirs = [weight.clone() for weight in ours]
    optimiser, reference = Optimiser(rule, clip=1.0), kind(theirs, **options)
    for step in range(12):
        for index in range(2 if step % 3 else 1):
            ours[index].grad = torch.randn(4, 3, generator=generator) * (0.05 if step % 2 else 5)
            theirs[index].grad = ours[index].grad.clone()
        reference.param_groups[0]["lr"] = rate = 0.1 / (1 + step)
        torch.nn.utils.clip_grad_norm_(theirs, 1.0)
        reference.step()
        reference.zero_grad()
        optimiser.step(ours, rate)
    assert_close(ours, theirs)
