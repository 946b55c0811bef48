"""`bench --dry-run`: how long runs would take here.

A run's work is counted in *passes*: plain forward passes of one image through the backbone. One
batch of those is timed.
"""

from functools import cache
from itertools import accumulate, repeat
from pathlib import Path
from typing import NamedTuple

import numpy as np

from everlearn.bench.datasets import HELD_OUT_SHARE, PUBLIC_SETS, read_data
from everlearn.bench.experiment import Experiment
from everlearn.bench.records import DataProtocol, RunFolder
from everlearn.bench.tasks import split_into_tasks, task_count
from everlearn.core.load_options import LoadOptions
from everlearn.encoders.locate import DEFAULT_BACKBONE, PAPER_BACKBONES
from everlearn.encoders.weights import RANDOM_SHAPES
from everlearn.recipes.parts import OWN, Distillation, Linear, Merged, QueryPool, Reservoir, Shared
from everlearn.recipes.recipe import Recipe, Stage
from everlearn.results import no_progress
from everlearn.runtime.machine import median_seconds

START_SECONDS = 5
# By what a stage trains. A backward pass costs one forward pass, or two if it reaches the weights.
STAGE_PASSES = {"head": 1, "prompts": 2, "backbone": 3}


class RunEstimate(NamedTuple):
    label: str
    seconds: int
    finished: bool


class TaskSize(NamedTuple):
    """A task's numbers of images. For a public set they are averages."""

    train: float
    test: float


def estimate_runs(experiment: Experiment, out: Path) -> list[RunEstimate]:
    """Downloads no data, and a backbone only if its shape is not well known."""
    task_sizes = cache(_task_sizes)
    seconds_a_pass = cache(_seconds_a_pass)
    estimates = []
    for run_id, run in experiment.runs.items():
        recipe = run.recipe
        backbone = run.backbone or DEFAULT_BACKBONE
        pace = seconds_a_pass(backbone, run.size, run.device, run.precision, recipe.is_frozen)
        passes = count_passes(recipe, task_sizes(run.protocol), final_only=run.protocol.final_only)
        seconds = round(START_SECONDS + pace * passes)
        finished = RunFolder.of(out, run).has_finished()
        estimates.append(RunEstimate(experiment.labels[run_id], seconds, finished))
    return estimates


def count_passes(recipe: Recipe, sizes: list[TaskSize], *, final_only: bool = False) -> float:
    """The passes of a whole run: learning each task, and testing on all the tasks so far."""
    if recipe.training.single_task:
        sizes = [TaskSize(sum(size.train for size in sizes), sum(size.test for size in sizes))]
    learning = sum(_learning_passes(recipe, task, size.train) for task, size in enumerate(sizes, 1))
    tested_after_task = list(accumulate(size.test for size in sizes))
    tested = tested_after_task[-1] if final_only else sum(tested_after_task)
    return learning + tested * _predicting_passes(recipe)


def _predicting_passes(recipe: Recipe) -> float:
    """The passes that it takes to predict one image."""
    query = 1 if _has_query_pass(recipe) else 0
    merged_away = recipe.tokens.drop if isinstance(recipe.tokens, Merged) else 0
    return query + 1 - merged_away


def _learning_passes(recipe: Recipe, task: int, images: float) -> float:
    """The passes that it takes to learn the task with this number."""
    total = images * _statistics_views(recipe) * _predicting_passes(recipe)
    recipe = recipe.for_task(task)
    epoch_images = min(images, recipe.training.epoch_images or images)
    if task > 1 and isinstance(recipe.replay, Reservoir):
        epoch_images *= 2  # every batch is joined by as many stored images
    for stage in recipe.stages():
        if _is_trained(recipe, stage, task):
            epochs = stage.reused_views or len(stage.epochs)
            total += epochs * epoch_images * _step_passes(recipe, stage)
    return total


def _statistics_views(recipe: Recipe) -> int:
    """How many times each image is encoded for a head that is worked out and not trained."""
    if isinstance(recipe.head, Linear):
        return 0
    if recipe.is_frozen and isinstance(recipe.prompts, Shared):
        return 2  # once with the prompts on trial, and once without
    return max(recipe.head.views, 1)


def _is_trained(recipe: Recipe, stage: Stage, task: int) -> bool:
    """Whether the stage runs in this task. Without a linear head, some have nothing to train."""
    if isinstance(recipe.head, Linear):
        return True
    if stage.name == "prompts" and isinstance(recipe.prompts, Shared):
        return task == 1 or recipe.prompts.later_share > 0
    return stage.name != "head"


def _step_passes(recipe: Recipe, stage: Stage) -> float:
    """The passes that one image takes in one epoch of the stage."""
    query = 1 if _has_query_pass(recipe) or stage.tokens.needs_query else 0
    teacher = 1 if isinstance(recipe.loss, Distillation | QueryPool) else 0
    prompted = (1 - stage.tokens.drop) * STAGE_PASSES[stage.name]
    return query + teacher + recipe.loss.prompted_passes * prompted


def _has_query_pass(recipe: Recipe) -> bool:
    return recipe.query not in (None, OWN)


def _task_sizes(protocol: DataProtocol) -> list[TaskSize]:
    """Counted for the user's own data, and worked out from a public set's published counts."""
    if protocol.data not in PUBLIC_SETS:
        tasks = split_into_tasks(read_data(protocol, no_progress), protocol, seed=0)
        return [TaskSize(len(task.train), len(task.test)) for task in tasks]

    public = PUBLIC_SETS[protocol.data]
    # First for one class in one domain, which is what the limits apply to.
    train = public.train / public.classes / public.domains
    test = public.test / public.classes / public.domains
    if protocol.validation:
        test = HELD_OUT_SHARE * train
        train -= test
    train = min(train, protocol.images or train)
    test = min(test, protocol.test_images or test)
    classes = min(public.classes, protocol.classes or public.classes)
    count = task_count(protocol, public.domains if protocol.by == "domain" else classes)
    groups_per_task = classes * public.domains / count
    sizes = [TaskSize(groups_per_task * train, groups_per_task * test)] * count
    return sizes[: protocol.stop_after]


def _seconds_a_pass(
    backbone: str, size: int | None, device: str, precision: str, is_frozen: bool
) -> float:
    """Time a batch of plain passes, on the runtime that the run will use."""
    # timm's weights of one shape differ only in the tag after the dot.
    shapes = {full.partition(".")[0]: short for short, full in PAPER_BACKBONES.items()}
    backbone = shapes.get(backbone.partition(".")[0], backbone)
    # Both methods make one plain pass, but only `ncm` may make it on ONNX Runtime.
    loaded = LoadOptions(backbone, device, precision=precision).new(
        method="ncm" if is_frozen else "ranpac", size=size, random=backbone in RANDOM_SHAPES
    )
    encoder = loaded.method.classifier.encoder
    images = 64 if loaded.runtime.on_gpu else 8
    plan = encoder.plan(images, 0)
    view = np.zeros((loaded.reader.size, loaded.reader.size, 3), np.uint8)

    def encode_batch() -> None:
        list(encoder.encode(plan, repeat(view, images)))

    return median_seconds(encode_batch, loaded.runtime.device, repeats=3) / images
