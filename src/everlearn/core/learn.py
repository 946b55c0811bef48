"""Learning one task: prepare its images, fit the model to them, and report."""

import hashlib
import logging
import time
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from everlearn.core.advice import confusable_classes, log_advice, relabelled_images
from everlearn.core.check import Comparison, FieldCheck
from everlearn.core.loaded_model import LoadedModel
from everlearn.errors import EverlearnError, whole_number
from everlearn.images.checking import check_images, exact_duplicates, near_duplicates
from everlearn.images.decode import require_contrast
from everlearn.images.reader import Reader
from everlearn.images.sources import LabelledImages
from everlearn.images.views import WHOLE_FRAME, RegionLike
from everlearn.methods.base import FitResult
from everlearn.model import changes
from everlearn.model.card import Card
from everlearn.model.epoch_file import EpochFile
from everlearn.model.history import id_of
from everlearn.names import new_among, require_no_twins
from everlearn.recipes.parts import Merged
from everlearn.recipes.recipe import Recipe
from everlearn.recipes.settings import configured, settings_of
from everlearn.recipes.task import DUPLICATE, Task, Work
from everlearn.results import CHECKING, OnProgress, Relabelled, TaskReport, no_progress
from everlearn.runtime.energy import measuring
from everlearn.runtime.processes import is_main
from everlearn.runtime.random import LARGEST_SEED, Key
from everlearn.runtime.runtime import computing
from everlearn.video.clips import with_frames

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TaskOptions:
    epochs: int | None = None
    seed: int = 0
    region: RegionLike | None = None
    """The part of each frame to look at, in place of the model's own."""
    strict: bool = False
    """Whether an image that cannot be read is an error, and not skipped."""
    check: FieldCheck | None = None
    resume_beside: Path | None = None
    """The model's file. The last epoch is kept beside it, so an interrupted task can resume."""
    seconds_between_saves: float = 0
    """The least time from one kept epoch to the next."""


@dataclass(frozen=True)
class _PreparedTask:
    """A task whose images have all been checked, and what it settles in the model's card."""

    task: Task
    images: LabelledImages
    """Those that can be read and that the model does not have yet."""
    repeats: int
    """How many were left out because it has them."""
    classes: list[str]
    """By the numbers that the task gives them. A change may put the model's in another order."""
    new_classes: list[str]
    relabelled: list[Relabelled]
    hashes: NDArray[np.int64]
    """[images, 3], as the model's own."""
    reader: Reader
    reading_bytes: int
    """The memory that decoding takes."""
    card: Card


@computing()
def learn_task(
    loaded: LoadedModel,
    images: LabelledImages,
    options: TaskOptions,
    *,
    progress: OnProgress = no_progress,
) -> tuple[LoadedModel, TaskReport]:
    """The model after the task. It is the old one if nothing is new, or if the check fails."""
    before = loaded.within(options.region)
    key = Key(whole_number("The seed", options.seed, 0, LARGEST_SEED), task=before.card.tasks + 1)
    recipe = _recipe_for(before, options)
    images = with_frames(images, before.reader, progress, every_class=True)

    with measuring(before.runtime.device) as energy:
        start = time.perf_counter()
        prepared = _prepare(before, images, recipe, key, options.strict, progress)
        if not prepared.task.labels:
            return loaded, _report_nothing_new(before, prepared, time.perf_counter() - start)
        comparison = _prepare_check(before, prepared, options.check, progress)
        result = _fit(before, prepared, recipe, options, progress, given=len(images.images))
        seconds = time.perf_counter() - start

    after = _taught(before, prepared, result, seconds)
    check = None
    if comparison:
        check = comparison.report(comparison.baseline([before], after.model), after)
    report = replace(
        _report(after, prepared, result, seconds),
        energy_joules=energy.joules,
        energy_meter=energy.meter,
        check=check,
    )
    if check and not check.passed:
        # A rejected task changed nothing, so advising "undo" would remove the previous one.
        return loaded, report
    report = replace(report, id=id_of(after.version))
    log_advice(report, can_unlearn=after.card.has_fixed_features)
    return after, report


def _recipe_for(loaded: LoadedModel, options: TaskOptions) -> Recipe:
    settings = {} if options.epochs is None else {"training.epochs": options.epochs}
    recipe = configured(loaded.recipe, settings)
    if recipe.training.single_task and loaded.card.tasks:
        raise EverlearnError(
            "This model learns all its classes in one task, and has had it. Learn all the images "
            "into a new file, or use the method ft."
        )
    return recipe


def _prepare(
    loaded: LoadedModel,
    images: LabelledImages,
    recipe: Recipe,
    key: Key,
    strict: bool,
    progress: OnProgress,
) -> _PreparedTask:
    """Number the classes, decode each image once, and set aside the unreadable and the repeated."""
    new_classes = new_among(images.labels, loaded.classes)
    require_no_twins(new_classes, loaded.classes)
    classes = loaded.classes + new_classes
    numbers = {name: number for number, name in enumerate(classes)}
    task = Task(key, [numbers[name] for name in images.labels], known=len(loaded.classes))

    # Decoding must fit the memory too, so a task that cannot be done is refused before it. The
    # plan that is run comes later, when it is known which images remain.
    reading_bytes = loaded.reader.memory(images.images, training=True)
    loaded.method.plan(recipe.for_task(key.task), task, reading_bytes)

    reader = _with_range(loaded.reader, images)
    checked = check_images(images, reader, progress, strict=strict, every_class=True)
    labels = np.array([numbers[name] for name in checked.readable.labels], np.int64)
    taught = loaded.model.hashes
    repeated = np.zeros(len(labels), bool)
    if _counts_images_once(loaded):
        repeated = exact_duplicates(checked.hashes, labels.tolist(), taught)
    checked, labels = checked.only(~repeated), labels[~repeated]

    adds_little = near_duplicates(checked.hashes, labels.tolist(), taught) | checked.blank_outliers
    return _PreparedTask(
        task=replace(
            task,
            labels=labels.tolist(),
            originals=np.where(adds_little, DUPLICATE, checked.originals).tolist(),
            digests=checked.hashes[:, 0].tolist(),
        ),
        images=checked.readable,
        repeats=int(repeated.sum()),
        classes=classes,
        new_classes=new_classes,
        relabelled=relabelled_images(checked.hashes, checked.readable.labels, loaded.model),
        hashes=np.column_stack([labels, checked.hashes]),
        reader=reader,
        reading_bytes=reading_bytes,
        card=_with_preprocessing(loaded.card, reader),
    )


def _counts_images_once(loaded: LoadedModel) -> bool:
    """Class statistics do, and so remember their images' hashes. A trained head sees them again."""
    return loaded.card.has_statistics


def _with_range(reader: Reader, images: LabelledImages) -> Reader:
    """The first task that has 16-bit images sets their range, unless the user has."""
    if reader.views.range != "auto":
        return reader
    own = reader.range_of(images.images)
    if reader.levels:
        require_contrast(reader.levels, own)
    return replace(reader, levels=reader.levels or own)


def _with_preprocessing(card: Card, reader: Reader) -> Card:
    """The model remembers the range of 16-bit values, and the region of its first task."""
    region = card.preprocessing.region
    if region is None and not card.tasks:
        region = reader.region
    preprocessing = replace(
        card.preprocessing, range=reader.levels, region=None if region == WHOLE_FRAME else region
    )
    return replace(card, preprocessing=preprocessing)


def _prepare_check(
    loaded: LoadedModel, prepared: _PreparedTask, check: FieldCheck | None, progress: OnProgress
) -> Comparison | None:
    """Before the fit, so that check images that are of no use are refused before a long task."""
    if check is None:
        return None
    if not loaded.classes:
        log.warning("There is nothing to check yet, as the model knows no classes.")
        return None
    taught = np.concatenate([loaded.model.hashes, prepared.hashes])
    return check.prepare(loaded, prepared.reader, taught, progress)


def _fit(
    loaded: LoadedModel,
    prepared: _PreparedTask,
    recipe: Recipe,
    options: TaskOptions,
    progress: OnProgress,
    *,
    given: int,
) -> FitResult:
    """Have the model's method plan the task and learn it. `given` counts the skipped images too."""
    task = prepared.task
    fit = loaded.method.plan(recipe.for_task(task.key.task), task, prepared.reading_bytes)
    # `bench` counts passes from the end of checking, and planning has passed some blank images.
    progress(CHECKING, given, given)

    group = loaded.runtime.group
    fingerprint = _fingerprint(prepared, recipe, loaded.runtime.precision)
    group.require_same(fingerprint)
    last_epoch = None
    if options.resume_beside and is_main():
        last_epoch = EpochFile(
            options.resume_beside, fingerprint, apart=options.seconds_between_saves
        )
    return fit(Work(prepared.images.images, prepared.reader, group, progress, last_epoch))


def _fingerprint(prepared: _PreparedTask, recipe: Recipe, precision: str) -> str:
    """A hash of all that decides the result."""
    deciding = (
        prepared.card.version,
        prepared.card.preprocessing,
        settings_of(recipe),
        prepared.task.key.seed,
        precision,
        prepared.images.labels,
        prepared.task.digests,
    )
    return hashlib.sha256(msgspec.json.encode(deciding)).hexdigest()


def _taught(
    loaded: LoadedModel, prepared: _PreparedTask, result: FitResult, seconds: float
) -> LoadedModel:
    """The model with the fitted arrays, and with the task in its history."""
    classes = prepared.classes
    labels, hashes = prepared.hashes[:, 0], prepared.hashes[:, 1:]
    order = labels.argsort(kind="stable")
    numbers, starts = np.unique(labels[order], return_index=True)
    by_class = dict(zip(numbers.tolist(), np.split(hashes[order], starts[1:]), strict=True))
    statistics = {
        classes[number]: (own, {head: each[number] for head, each in result.summaries.items()})
        for number, own in by_class.items()
        if result.summaries
    }
    model = changes.taught(
        loaded.model,
        {classes[number]: len(own) for number, own in by_class.items()},
        preprocessing=prepared.card.preprocessing,
        arrays=result.arrays,
        statistics=statistics,
        places={classes[number]: own for number, own in result.places.items()},
        drift=result.drift,
        lead=result.lead,
        epochs=result.epochs,
        seed=prepared.task.key.seed,
        seconds=seconds,
        held_out_accuracy=result.held_out_accuracy,
        prompts=result.prompts,
    )
    card = loaded.runtime.group.broadcast(model.card)  # so all processes record the same times
    return loaded.changed_to(replace(model, card=card))


def _report(
    after: LoadedModel, prepared: _PreparedTask, result: FitResult, seconds: float
) -> TaskReport:
    tokens = after.recipe.tokens
    merged = after.backbone.merged_share(tokens) if isinstance(tokens, Merged) else None
    return TaskReport(
        task=after.card.tasks,
        images=len(prepared.task.labels),
        repeats=prepared.repeats,
        new_classes=prepared.new_classes,
        skipped=prepared.images.skipped,
        seconds=seconds,
        peak_memory_bytes=after.runtime.device.peak_bytes(),
        energy_joules=None,
        energy_meter=None,
        held_out_accuracy=result.held_out_accuracy,
        held_out_images=len(result.held_out),
        confusions=confusable_classes(after, prepared.task.classes, prepared.classes, result),
        unfamiliar=[prepared.classes[number] for number in result.unfamiliar_classes],
        prompts=result.prompts,
        tokens_merged=merged,
        relabelled=prepared.relabelled,
    )


def _report_nothing_new(loaded: LoadedModel, prepared: _PreparedTask, seconds: float) -> TaskReport:
    report = _report(loaded, prepared, FitResult(), seconds)
    return replace(report, new_classes=[], tokens_merged=None)
