"""The time and memory of a method's training steps and inference, on made-up images."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import repeat

import torch

from everlearn.backbone.config import NONE
from everlearn.backbone.vit import ViT
from everlearn.bench.counting import dense_multiply_adds
from everlearn.engine.engine import Engine
from everlearn.engine.plans import Plan
from everlearn.images.reader import Reader
from everlearn.keyed import Key
from everlearn.meters.energy import measuring
from everlearn.meters.memory import peak_bytes, release_freed_memory
from everlearn.meters.speed import matmul_gflops, median_seconds
from everlearn.meters.tensors import live_peak_bytes
from everlearn.methods.batches import Batch
from everlearn.methods.recipe import Recipe, Stage
from everlearn.methods.teachers import plans_for, untaught
from everlearn.methods.training import Trainer
from everlearn.task import Task

CLASSES = 10


@dataclass(frozen=True)
class StepCost:
    step: str
    images: int
    lanes: int
    micro_batch: int
    recompute: bool
    seconds: float
    """The median for all the step's images."""
    energy_joules: float | None
    working_memory_bytes: int
    """Live tensors at their peak, with the decoded images that wait, weights aside."""
    peak_memory_bytes: int
    """The process's peak once this step, and those listed before it, have run."""


@dataclass(frozen=True)
class Profile:
    device: str
    precision: str
    threads: int
    size: int
    steps: list[StepCost]
    matmul_gflops: float
    dense_multiply_adds: int | None
    """To predict one image, as the papers count. None if another network takes part."""


@dataclass(frozen=True)
class _Step:
    name: str
    images: int
    plan: Plan
    run: Callable[[Plan, int], None]
    """Does the step by a plan, on a number of images."""


def profile(recipe: Recipe, vit: ViT, engine: Engine, repeats: int) -> Profile:
    """Measure the very steps that `learn` and `predict` take, decoding aside."""
    device, size, batch, key = engine.device, vit.shape.size, recipe.training.batch, Key(0, 1)
    task = Task(key, [image % CLASSES for image in range(batch)], known=0)
    classifier = untaught(recipe, vit, NONE, engine).grown(task)
    trainer = Trainer(recipe, classifier, task)
    view = key.rng("pixels").integers(256, size=(size, size, 3), dtype="uint8")
    waiting = Reader(recipe.images, size, engine.decoding_threads).waiting_bytes

    def train(stage: Stage, plan: Plan, images: int) -> None:
        trainer.step(stage, plan, Batch(stage.epochs[0], range(images)), repeat(view))

    def predict(plan: Plan, images: int) -> None:
        list(classifier.best(plan, repeat(view, images)))

    steps = [
        _Step(f"train {stage.name}", batch, plan, partial(train, stage))
        for stage, plan in (plans_for(trainer, waiting) if trainer.stages else {}).items()
    ]
    for images in dict.fromkeys((batch, 1)):
        steps.append(_Step("predict", images, classifier.plan(images, waiting), predict))

    def timed(step: _Step) -> tuple[float, float | None, int]:
        release_freed_memory()
        with measuring(device) as energy:
            seconds = median_seconds(partial(step.run, step.plan, step.images), device, repeats)
        return seconds, energy.joules and energy.joules / (repeats + 1), peak_bytes(device)

    def traced(step: _Step) -> int:
        """The tracer sees one thread, so one lane is traced, and all are taken to peak at once."""
        size, lanes = step.plan.micro_batch, step.plan.lanes
        images = min(step.images, 2 * size)  # every later micro-batch repeats the second
        live = live_peak_bytes(partial(step.run, replace(step.plan, lanes=1), images), device)
        decoded = waiting + (lanes + 1) * size * view.nbytes if device.type == "cpu" else 0
        return lanes * live + decoded

    timings = [timed(step) for step in steps]  # first, as tracing takes memory of its own
    release_freed_memory()
    costs = [
        StepCost(
            *(step.name, step.images, step.plan.lanes, step.plan.micro_batch, step.plan.recompute),
            *(seconds, joules, traced(step), peak),
        )
        for step, (seconds, joules, peak) in zip(steps, timings, strict=True)
    ]
    dense = None
    if classifier.network.other is None:
        # Not `predict`, which may replay a CUDA graph, and that runs no hooks.
        dense = dense_multiply_adds(classifier.vit, partial(classifier.attending, view))
    return Profile(
        str(device),
        engine.precision,
        torch.get_num_threads(),
        size,
        costs,
        matmul_gflops(device),
        dense,
    )
