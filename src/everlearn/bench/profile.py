"""The time and memory of a method's training steps and inference, on made-up images."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import repeat

from everlearn.bench.probes import dense_multiply_adds
from everlearn.core.loaded_model import LoadedModel
from everlearn.encoders.encoder import OnnxEncoder
from everlearn.images.sources import Pixels
from everlearn.methods.base import Classifier, Head
from everlearn.recipes.recipe import Stage
from everlearn.recipes.task import Task
from everlearn.runtime.device import release_freed_memory
from everlearn.runtime.energy import measuring
from everlearn.runtime.machine import matmul_gflops, median_seconds
from everlearn.runtime.random import Key
from everlearn.runtime.runtime import Plan, computing
from everlearn.stats.head import StatisticsHead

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


@computing()
def profile_model(loaded: LoadedModel, repeats: int) -> Profile:
    """Measure the very steps that a new model's `learn` and `predict` take, decoding aside."""
    runtime, size, key = loaded.runtime, loaded.backbone.image_size, Key(0, 1)
    device, batch, waiting = (
        runtime.device,
        loaded.recipe.training.batch,
        loaded.reader.waiting_bytes,
    )
    task = Task(key, [image % CLASSES for image in range(batch)], known=0)
    view = key.rng("pixels").integers(256, size=(size, size, 3), dtype="uint8")
    encoder, head = loaded.method.classifier.encoder, loaded.method.classifier.head
    on_onnx, before = isinstance(encoder, OnnxEncoder), device.used_bytes()
    if isinstance(head, StatisticsHead):
        head = head.grown(task.new_classes)
    steps, classifier = (
        ([], Classifier(encoder, head)) if on_onnx else _training(loaded, task, view, head)
    )

    def predict(plan: Plan, images: int) -> None:
        list(classifier.answers(plan, repeat(view, images)))

    for images in dict.fromkeys((batch, 1)):
        steps.append(_Step("predict", images, classifier.plan(images, waiting), predict))

    def timed(step: _Step) -> tuple[float, float | None, int]:
        release_freed_memory()
        with measuring(device) as energy:
            seconds = median_seconds(partial(step.run, step.plan, step.images), device, repeats)
        return seconds, energy.joules and energy.joules / (repeats + 1), device.peak_bytes()

    def working_bytes(step: _Step) -> int:
        """The tracer sees one thread, so one lane is traced, and all are taken to peak at once."""
        if on_onnx:  # which keeps the memory of a pass for the next
            return max(device.used_bytes() - before, 0) + waiting
        from everlearn.train.planning import live_peak_bytes

        size, lanes = step.plan.micro_batch, step.plan.lanes
        images = min(step.images, 2 * size)  # every later micro-batch repeats the second
        live = live_peak_bytes(partial(step.run, replace(step.plan, lanes=1), images), device.name)
        decoded = 0 if runtime.on_gpu else waiting + (lanes + 1) * size * view.nbytes
        return lanes * live + decoded

    timings = [timed(step) for step in steps]  # first, as tracing takes memory of its own
    release_freed_memory()
    costs = [
        StepCost(
            step=step.name,
            images=step.images,
            lanes=step.plan.lanes,
            micro_batch=step.plan.micro_batch,
            recompute=step.plan.recompute,
            seconds=seconds,
            energy_joules=joules,
            working_memory_bytes=working_bytes(step),
            peak_memory_bytes=peak,
        )
        for step, (seconds, joules, peak) in zip(steps, timings, strict=True)
    ]
    own = loaded.backbone.other is None
    return Profile(
        device=device.name,
        precision=runtime.precision,
        threads=runtime.threads,
        size=size,
        steps=costs,
        matmul_gflops=matmul_gflops(device),
        dense_multiply_adds=dense_multiply_adds(classifier.encoder, view) if own else None,
    )


def _training(
    loaded: LoadedModel, task: Task, view: Pixels, head: Head
) -> tuple[list[_Step], Classifier[Head]]:
    """The steps of a model on torch, and the classifier that they train."""
    from everlearn.train.encoder import NetworkHead, TorchEncoder
    from everlearn.train.heads import FixedHead
    from everlearn.train.loop import Batch, Trainer
    from everlearn.train.planning import plan_task

    encoder = loaded.method.classifier.encoder
    assert isinstance(encoder, TorchEncoder)
    encoder = replace(encoder, prompted=True).grown(task)
    if isinstance(head, StatisticsHead) and isinstance(encoder.network.head, FixedHead):
        encoder.network.head.fix_on(head, encoder.engine.upload)
    else:
        head = NetworkHead(encoder)
    trainer, waiting = Trainer(loaded.recipe, encoder, task), loaded.reader.waiting_bytes

    def train(stage: Stage, plan: Plan, images: int) -> None:
        trainer.step(stage, plan, Batch(stage.epochs[0], range(images)), repeat(view))

    plans = plan_task(trainer, host_bytes=waiting) if trainer.stages else {}
    steps = [
        _Step(f"train {stage.name}", len(task.labels), plan, partial(train, stage))
        for stage, plan in plans.items()
    ]
    return steps, Classifier(replace(encoder), head)  # a copy counts as trained, as after a task
