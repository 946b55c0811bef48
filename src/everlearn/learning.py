"""Learning a task, and calibrating, from end to end. Each gives a new model and a report."""

import hashlib
import logging
import math
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timezone
from numbers import Real
from pathlib import Path

import msgspec
import numpy as np

from everlearn.card import TaskRecord
from everlearn.errors import EverlearnError, require, whole_number
from everlearn.images.checking import check
from everlearn.images.levels import require_contrast
from everlearn.images.reader import Reader
from everlearn.images.sources import Labelled
from everlearn.keyed import LARGEST_SEED, Key
from everlearn.loaded import LoadedModel
from everlearn.methods.base import Classifier, Fit, FitResult
from everlearn.names import new_among, require_no_twins
from everlearn.predicting import class_numbers
from everlearn.recipes.parts import Merged
from everlearn.recipes.settings import configured, settings_of
from everlearn.results import (
    ADVICE,
    CalibrationReport,
    Confusion,
    OnProgress,
    TaskReport,
    confusions,
    no_progress,
)
from everlearn.runtime.energy import measuring
from everlearn.runtime.runtime import computing
from everlearn.stats.calibration import UNKNOWN_RATE, Calibration, HeldOutScores
from everlearn.stats.cross_validation import fitting_bytes
from everlearn.stats.head import SCORED_AT_A_TIME, StatisticsHead
from everlearn.store.epochs import EpochFile
from everlearn.streams import stacked
from everlearn.task import Task, Work

CONFUSABLE_SHARE = 0.25
MOST_WARNINGS = 5
# Smaller tasks, such as corrections of one photo, often match by chance.
FEWEST_ALIKE = 10

log = logging.getLogger(__name__)


@computing()
def learn_task(
    loaded: LoadedModel,
    given: Labelled,
    *,
    epochs: int | None = None,
    seed: int = 0,
    strict: bool = False,
    file: Path | None = None,
    progress: OnProgress = no_progress,
) -> tuple[LoadedModel, TaskReport]:
    """Finished epochs are kept beside `file`, and resumed from there."""
    card, runtime = loaded.card, loaded.runtime
    key = Key(whole_number("The seed", seed, 0, LARGEST_SEED), task=len(card.history) + 1)
    recipe = configured(loaded.recipe, {} if epochs is None else {"training.epochs": epochs})
    if recipe.training.single_task and card.history:
        raise EverlearnError(
            "This model learns all its classes in one task, and has had it. Learn all the images "
            "into a new file, or use the method ft."
        )
    new_classes = new_among(given.labels, card.classes)
    require_no_twins(new_classes, card.classes)
    numbers = {name: number for number, name in enumerate(card.classes + new_classes)}

    with measuring(runtime.device) as energy:
        start = time.perf_counter()
        reading_bytes = loaded.reader.memory(given.images, training=True)

        def planned(labels: Sequence[str]) -> Fit:
            task = Task(key, labels=[numbers[name] for name in labels], known=len(card.classes))
            return loaded.method.plan(recipe.for_task(key.task), task, reading_bytes)

        fit = planned(given.labels)  # before any image is decoded, which must fit the cap too
        reader = _with_range(loaded.reader, given)
        card = replace(card, preprocessing=replace(card.preprocessing, range=reader.levels))
        task, pixels_sha256 = check(given, reader, progress, strict=strict, every_class=True)
        if len(task.labels) < len(given.labels):
            del fit
            fit = planned(task.labels)
        # A backbone's place may differ between machines, and between two tries of a task.
        before = replace(card, backbone=replace(card.backbone, name="", revision=None))
        deciding = (
            before,
            settings_of(recipe),
            key.seed,
            runtime.precision,
            task.labels,
            pixels_sha256,
        )
        fingerprint = hashlib.sha256(msgspec.json.encode(deciding)).hexdigest()
        runtime.group.require_same(fingerprint)
        last_epoch = None if file is None else EpochFile(file, fingerprint)
        result = fit(Work(task.images, reader, runtime.group, progress, last_epoch))
        del fit
        seconds = time.perf_counter() - start

    right = sum(truth == answer for truth, answer in result.held_out)
    record = TaskRecord(
        time=datetime.now(timezone.utc).isoformat(timespec="seconds"),
        classes=dict(Counter(task.labels)),
        epochs=result.epochs,
        seed=key.seed,
        seconds=seconds,
        held_out_accuracy=right / len(result.held_out) if result.held_out else None,
        prompts=result.prompts,
    )
    history = [*card.history, runtime.group.broadcast(record)]
    card = replace(card, classes=list(numbers), history=history)
    learned = loaded.changed_to(
        loaded.model.changed(f"learning task {key.task}", card, result.arrays)
    )
    confusable, tokens = _confusable(result, card.classes), recipe.tokens
    _advise(history, confusable)
    return learned, TaskReport(
        task=key.task,
        images=len(task.images),
        new_classes=new_classes,
        skipped=task.skipped,
        seconds=seconds,
        peak_memory_bytes=runtime.device.peak_bytes(),
        energy_joules=energy.joules,
        energy_meter=energy.meter,
        held_out_accuracy=record.held_out_accuracy,
        held_out_images=len(result.held_out),
        confusions=confusable,
        prompts=result.prompts,
        tokens_merged=tokens.removed_share(loaded.backbone.shape)
        if isinstance(tokens, Merged)
        else None,
    )


@computing()
def calibrate(
    loaded: LoadedModel,
    given: Labelled,
    *,
    rate: float = UNKNOWN_RATE,
    strict: bool = False,
    progress: OnProgress = no_progress,
) -> tuple[LoadedModel, CalibrationReport]:
    """Images of untaught classes set nothing, and are only counted."""
    require(
        isinstance(rate, Real) and 0 < rate < 1,
        f"The rate must be a share between 0 and 1, such as 0.05, not {rate!r}.",
    )
    if not (classifiers := loaded.method.calibrated):
        raise EverlearnError(
            f"This {loaded.card.method} model cannot be calibrated: its head has no class "
            "means to compare with. Make a model with auto, or with --set head=statistics."
        )
    numbers, reader = class_numbers(loaded, given.labels), loaded.reader
    (name, answering), *_ = classifiers.items()
    refitting = fitting_bytes(
        classes=len(numbers), features=answering.head.count, images=0, views=1
    )
    reading_bytes = reader.memory(given.images, training=False)
    plan = answering.encoder.plan(len(given.images), reading_bytes + refitting)
    task, _ = check(given, reader, progress, strict=strict, every_class=False)
    known = np.array([label in numbers for label in task.labels])
    labels = np.array([numbers.get(label, 0) for label in task.labels], np.int64)
    if (taught := int(known.sum())) < (needed := math.ceil(1 / rate)):
        raise EverlearnError(
            f"A rate of {rate:g} needs {needed} images of known classes, and there are "
            f"{taught}. Add images, or raise the rate."
        )

    def score(classifier: Classifier[StatisticsHead]) -> HeldOutScores:
        head, parts = classifier.head, []
        batches = classifier.encoder.encode(plan, reader.plain_views(task.images))
        rows = (row for tokens in batches for row in head.read(tokens))
        for start in range(0, len(labels), SCORED_AT_A_TIME):
            some = labels[start : start + SCORED_AT_A_TIME]
            parts.append(head.score_held_out(stacked(rows, len(some)), some))
            progress("calibrating", start + len(some), len(labels))
        return HeldOutScores.joined(parts)._replace(known=known)

    # Every head, as a later task may hand over from one to another.
    scores, arrays = (
        {name: score(each) for name, each in classifiers.items()},
        dict(loaded.model.arrays),
    )
    for each, classifier in classifiers.items():
        fresh = Calibration(unknown_rate=float(rate)).added(scores[each], old_weight=0)
        arrays |= replace(classifier.head, calibration=fresh).arrays(each)
    calibrated = loaded.changed_to(loaded.model.changed("calibrating", loaded.card, arrays))
    before, after = (
        scores[name].similarities < each.method.calibrated[name].head.calibration.threshold()
        for each in (loaded, calibrated)
    )
    return calibrated, CalibrationReport(
        rate=float(rate),
        images=taught,
        unknown_before=float(before[known].mean()),
        unknown_after=float(after[known].mean()),
        untaught_unknown=None if known.all() else float(after[~known].mean()),
        skipped=task.skipped,
    )


def _with_range(reader: Reader, given: Labelled) -> Reader:
    """The first task that has 16-bit images sets their range, unless the user has."""
    if reader.views.range != "auto":
        return reader
    own = reader.range_of(given.images)
    if reader.levels:
        require_contrast(reader.levels, own)
    return replace(reader, levels=reader.levels or own)


def _confusable(result: FitResult, names: Sequence[str]) -> list[Confusion]:
    """Mistakes too common to be chance."""
    mistakes = confusions([(names[truth], names[answer]) for truth, answer in result.held_out])
    common = [each for each in mistakes if each.images > 1 and each.share >= CONFUSABLE_SHARE]
    return common + [Confusion(names[new], names[old], 1, 1.0) for new, old in result.lookalikes]


def _advise(history: Sequence[TaskRecord], confusable: Sequence[Confusion]) -> None:
    images = history[-1].classes
    if len(history) > 1 and history[-2].kept == images and sum(images.values()) >= FEWEST_ALIKE:
        log.warning(
            "The task before had the same classes and numbers of images. If this one repeats it, "
            "they now count twice, and `undo` takes that back.",
            extra=ADVICE,
        )
    for each in confusable[:MOST_WARNINGS]:
        log.warning(
            "%r is hard to tell from %r, which %d of its images (%.0f%%) passed for.",
            *(each.label, each.taken_for, each.images, 100 * each.share),
            extra=ADVICE,
        )
    if (more := len(confusable) - MOST_WARNINGS) > 0:
        log.warning("So are %d more pairs, listed in the report.", more, extra=ADVICE)
