"""How long runs would take here: their passes counted, and one kind of pass timed."""

from collections.abc import Iterable, Iterator
from functools import cache
from itertools import accumulate, repeat

import numpy as np

from everlearn.bench.datasets import HELD_OUT, PUBLIC_SETS
from everlearn.bench.records import DataProtocol, Run
from everlearn.bench.tasks import read_data, split_into_tasks, task_count
from everlearn.core.loaded_model import LoadedModel
from everlearn.encoders.locate import DEFAULT_BACKBONE, PAPER_BACKBONES
from everlearn.encoders.weights import RANDOM_SHAPES
from everlearn.methods.backbone import choose_device
from everlearn.recipes.recipe import Recipe
from everlearn.results import no_progress
from everlearn.runtime.machine import median_seconds
from everlearn.runtime.runtime import Runtime

START_SECONDS = 5


def estimated_seconds(runs: Iterable[Run]) -> Iterator[float]:
    """Nothing is downloaded but a backbone whose shape is not well known."""
    sizes, pace = cache(_task_sizes), cache(_seconds_a_pass)
    for run in runs:
        recipe, backbone = run.recipe, run.backbone or DEFAULT_BACKBONE
        an_image = pace(backbone, run.size, run.device, run.precision, frozen=recipe.is_frozen)
        count = passes(recipe, sizes(run.protocol), final_only=run.protocol.final_only)
        yield START_SECONDS + an_image * count


def passes(recipe: Recipe, sizes: list[tuple[float, float]], *, final_only: bool = False) -> float:
    """Plain passes of one image, for tasks of so many training and test images."""
    if recipe.training.single_task:
        sizes = [(sum(train for train, _ in sizes), sum(test for _, test in sizes))]
    tasks = enumerate(sizes, 1)
    learning = sum(recipe.learning_passes(task=task, images=train) for task, (train, _) in tasks)
    tested = list(accumulate(test for _, test in sizes))
    return learning + recipe.predicting_passes() * (tested[-1] if final_only else sum(tested))


def _task_sizes(protocol: DataProtocol) -> list[tuple[float, float]]:
    if (named := PUBLIC_SETS.get(protocol.data)) is None:
        tasks = split_into_tasks(read_data(protocol, no_progress), protocol, seed=0)
        return [(len(task.train), len(task.test)) for task in tasks]
    train, test = (count / named.classes / named.domains for count in (named.train, named.test))
    if protocol.validation:
        train, test = (1 - HELD_OUT) * train, HELD_OUT * train
    train, test = min(train, protocol.images or train), min(test, protocol.test_images or test)
    classes = min(named.classes, protocol.classes or named.classes)
    count = task_count(protocol, named.domains if protocol.by == "domain" else classes)
    groups = classes * named.domains / count
    return ([(groups * train, groups * test)] * count)[: protocol.stop_after]


def _seconds_a_pass(
    backbone: str, size: int | None, device: str, precision: str, *, frozen: bool
) -> float:
    """By a method that makes one plain pass, on the runtime that the run will use."""
    # timm's weights for one shape differ only in the tag after the dot.
    shapes = {full.partition(".")[0]: short for short, full in PAPER_BACKBONES.items()}
    backbone = shapes.get(backbone.partition(".")[0], backbone)
    loaded = LoadedModel.new(
        runtime := Runtime.of(choose_device(device), precision=precision),
        backbone=backbone,
        method="ncm" if frozen else "ranpac",
        size=size,
        random=backbone in RANDOM_SHAPES,
    )
    encoder, images, side = (
        loaded.method.classifier.encoder,
        64 if runtime.on_gpu else 8,
        loaded.reader.size,
    )
    plan, view = encoder.plan(images, 0), np.zeros((side, side, 3), np.uint8)

    def batch() -> None:
        list(encoder.encode(plan, repeat(view, images)))

    return median_seconds(batch, runtime.device, repeats=3) / images
