"""`everlearn profile`: the time and memory of a method's steps, on made-up images."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import repeat
from typing import NamedTuple

from everlearn.bench.probes import dense_multiply_adds
from everlearn.core.loaded_model import LoadedModel
from everlearn.encoders.encoder import OnnxEncoder
from everlearn.images.sources import Pixels
from everlearn.methods.base import Classifier, Head
from everlearn.recipes.recipe import Stage
from everlearn.recipes.task import Task
from everlearn.runtime.device import Device, release_freed_memory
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
    """The median time of the whole step, with all its images."""
    energy_joules: float | None
    working_memory_bytes: int
    """The peak of live tensors and waiting decoded images, without the weights."""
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
    """For predicting one image, as the papers count. None if another network takes part."""


@dataclass(frozen=True)
class _Step:
    name: str
    images: int
    plan: Plan
    run: Callable[[Plan, int], None]
    """Carries out the step with a given plan and number of images."""


class _Timing(NamedTuple):
    seconds: float
    joules: float | None
    process_peak_bytes: int


@computing()
def profile_model(loaded: LoadedModel, repeats: int) -> Profile:
    """Measure the very steps that a new model's `learn` and `predict` take, without decoding."""
    runtime = loaded.runtime
    device = runtime.device
    size = loaded.backbone.image_size
    key = Key(0, 1)
    task = Task(key, [image % CLASSES for image in range(loaded.recipe.training.batch)], known=0)
    view = key.rng("pixels").integers(256, size=(size, size, 3), dtype="uint8")
    encoder = loaded.method.classifier.encoder
    used_before = device.used_bytes()

    head = loaded.method.classifier.head
    if isinstance(head, StatisticsHead):
        head = head.design.blank(task.new_classes)
    if isinstance(encoder, OnnxEncoder):
        steps: list[_Step] = []
        classifier = Classifier(encoder, head)
    else:
        steps, classifier = _training_steps(loaded, task, view, head)
    steps += _predicting_steps(loaded, classifier, view)

    def working_bytes(step: _Step) -> int:
        if isinstance(encoder, OnnxEncoder):  # ONNX Runtime keeps a pass's memory for the next
            return max(device.used_bytes() - used_before, 0) + loaded.reader.waiting_bytes
        return _traced_bytes(loaded, step, view)

    # Every step is timed before any is traced, as tracing takes memory of its own.
    timings = [_time(step, device, repeats) for step in steps]
    release_freed_memory()
    costs = [
        StepCost(
            step=step.name,
            images=step.images,
            lanes=step.plan.lanes,
            micro_batch=step.plan.micro_batch,
            recompute=step.plan.recompute,
            seconds=timing.seconds,
            energy_joules=timing.joules,
            working_memory_bytes=working_bytes(step),
            peak_memory_bytes=timing.process_peak_bytes,
        )
        for step, timing in zip(steps, timings, strict=True)
    ]
    countable = loaded.backbone.other is None
    return Profile(
        device=device.name,
        precision=runtime.precision,
        threads=runtime.threads,
        size=size,
        steps=costs,
        matmul_gflops=matmul_gflops(device),
        dense_multiply_adds=dense_multiply_adds(classifier.encoder, view) if countable else None,
    )


def _time(step: _Step, device: Device, repeats: int) -> _Timing:
    release_freed_memory()
    with measuring(device) as energy:
        seconds = median_seconds(partial(step.run, step.plan, step.images), device, repeats)
    runs = repeats + 1  # the meter also sees the untimed first run
    joules = None if energy.joules is None else energy.joules / runs
    return _Timing(seconds, joules, device.peak_bytes())


def _traced_bytes(loaded: LoadedModel, step: _Step, view: Pixels) -> int:
    """A step's working memory on torch."""
    from everlearn.train.planning import live_peak_bytes

    plan = step.plan
    images = min(step.images, 2 * plan.micro_batch)  # every later micro-batch repeats the second
    # The tracer sees one thread, so one lane is traced, and all are taken to peak at once.
    one_lane = partial(step.run, replace(plan, lanes=1), images)
    tensors = plan.lanes * live_peak_bytes(one_lane, loaded.runtime.device.name)
    if loaded.runtime.on_gpu:  # decoded images are not in its memory
        return tensors
    return tensors + loaded.reader.waiting_bytes + (plan.lanes + 1) * plan.micro_batch * view.nbytes


def _predicting_steps(
    loaded: LoadedModel, classifier: Classifier[Head], view: Pixels
) -> list[_Step]:
    """Predicting a batch, and a single image."""

    def predict(plan: Plan, images: int) -> None:
        list(classifier.answers(plan, repeat(view, images)))

    return [
        _Step("predict", images, classifier.plan(images, loaded.reader.waiting_bytes), predict)
        for images in dict.fromkeys([loaded.recipe.training.batch, 1])
    ]


def _training_steps(
    loaded: LoadedModel, task: Task, view: Pixels, head: Head
) -> tuple[list[_Step], Classifier[Head]]:
    """A step of each stage of a model on torch, and the classifier that they train."""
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
    trainer = Trainer(loaded.recipe, encoder, task)

    def train(stage: Stage, plan: Plan, images: int) -> None:
        trainer.step(stage, plan, Batch(stage.epochs[0], range(images)), repeat(view))

    plans = plan_task(trainer, host_bytes=loaded.reader.waiting_bytes) if trainer.stages else {}
    steps = [
        _Step(f"train {stage.name}", len(task.labels), plan, partial(train, stage))
        for stage, plan in plans.items()
    ]
    return steps, Classifier(replace(encoder), head)  # a copy counts as trained, as after a task
