"""The training loop, and that the way a batch is run never changes its result."""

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
from everlearn.recipes.catalogue import METHODS
from everlearn.recipes.recipe import Training
from everlearn.runtime.random import Key
from everlearn.runtime.runtime import Plan
from everlearn.train.loop import Batch, Trainer, batches_of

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
