"""Measuring the memory that a task's stages will take, for the engine to plan them by."""

import os
import weakref
from collections.abc import Callable, Iterable
from itertools import accumulate

import torch
from torch import Tensor

from everlearn.recipes.parts import AllPatches
from everlearn.recipes.recipe import Stage
from everlearn.runtime.runtime import FLOAT, Plan
from everlearn.train.engine import Workload
from everlearn.train.loop import Trainer
from everlearn.train.vit import ViT

FEATURES_PASS = Stage("features", range(1), AllPatches(), ())
"""The pass that a head which is worked out, not trained, gets its features from."""


def plan_task(
    trainer: Trainer, *, host_bytes: int, views: int = 0, tensor_bytes: int = 0
) -> dict[Stage, Plan]:
    """How each stage will run, and then a pass over so many views. Raises if one cannot."""
    encoder = trainer.encoder
    replay = trainer.network.replay
    if replay is not None:
        host_bytes += replay.bytes_with(len(trainer.task.labels))
    workloads = {stage: _workload(trainer, stage) for stage in trainer.stages}
    if views:
        workloads[FEATURES_PASS] = encoder.workload(views)

    def warm_up(vit: ViT) -> None:
        if trainer.stages:
            _warm_up(trainer, trainer.stages[0], vit)
        if views:
            encoder.warm_up()

    plans = trainer.engine.plan(
        trainer.vit,
        list(workloads.values()),
        warm_up=warm_up,
        tensor_bytes=_reserved_bytes(trainer) + tensor_bytes,
        host_bytes=host_bytes,
    )
    return dict(zip(workloads, plans, strict=True))


def _workload(trainer: Trainer, stage: Stage) -> Workload:
    new = min(trainer.recipe.training.batch, len(trainer.task.labels))
    batch = 2 * new if trainer.stored else new
    plain = trainer.encoder.workload(batch)
    # First, as what a pass saves depends on what is frozen.
    trained = sum(weight.nbytes for weight in trainer.train_only(stage))
    return Workload(
        batch=batch,
        saved_bytes=_saved_bytes(trainer, lambda: trainer.blank_loss(trainer.vit, stage)),
        # Temporaries of the parts, and gradients: growing, and waiting to be summed.
        lane_bytes=plain.lane_bytes + 2 * trained,
        stretch=plain.stretch * trainer.recipe.loss.prompted_passes,
        other_bytes=max(plain.other_bytes, trainer.objective.other_bytes),
    )


def _reserved_bytes(trainer: Trainer) -> int:
    """What every plan must leave: for the penalty, the optimiser, and features that are reused."""
    network, stages = trainer.network, trainer.stages
    trained = sum(weight.nbytes for weight in trainer.train_only(stages[0])) if stages else 0
    penalty = _saved_bytes(trainer, network.prompts.penalty)
    copies = (2 + trainer.recipe.optimiser.moments) * trained + network.nbytes
    # A head trains alone only if it is linear, and then it reads the class token.
    reused = sum(stage.reused_views for stage in stages) * len(trainer.labels)
    return 4 * penalty + copies + reused * trainer.vit.shape.width * FLOAT


def _warm_up(trainer: Trainer, stage: Stage, vit: ViT) -> None:
    weights = trainer.train_only(stage)
    # Gradients of a whole backbone would break the very cap that is being planned for.
    if trainer.network.backbone is not None:
        trainer.network.backbone.blocks.requires_grad_(False)
    wanted = [weight for weight in weights if weight.requires_grad]
    torch.autograd.grad(trainer.blank_loss(vit, stage), wanted, allow_unused=True)


def _saved_bytes(trainer: Trainer, forward: Callable[[], object]) -> int:
    return saved_bytes(forward, [*trainer.vit.parameters(), *trainer.network.parameters()])


def saved_bytes(forward: Callable[[], object], weights: Iterable[Tensor]) -> int:
    """What a forward pass would keep for its backward, weights aside. It keeps none of it."""
    counted = weakref.WeakSet(weight.untyped_storage() for weight in weights)
    total = 0

    def count(tensor: Tensor) -> None:
        nonlocal total
        storage = tensor.untyped_storage()
        if storage not in counted:
            counted.add(storage)
            total += storage.nbytes()

    with torch.autograd.graph.saved_tensors_hooks(count, lambda _: torch.empty(0)):
        forward()
    return total


def live_peak_bytes(work: Callable[[], object], device: str) -> int:
    """The most that tensors made during `work` take at one time, by the allocator's own record."""
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler otherwise writes to stderr
    with torch.autograd.profiler.profile(profile_memory=True) as record:
        work()
    assert record.kineto_results is not None
    events = [event for event in record.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(accumulate((event.nbytes() for event in events), initial=0))
