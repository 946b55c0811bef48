"""One task from end to end: planning it, checking its images, training, and the report."""

import hashlib
import logging
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path

import msgspec

from everlearn.images.checking import check
from everlearn.images.levels import require_contrast
from everlearn.images.sources import Labelled
from everlearn.keyed import Key
from everlearn.meters.energy import measuring
from everlearn.meters.memory import peak_bytes
from everlearn.methods.recipe import Recipe
from everlearn.methods.settings import settings_of
from everlearn.methods.teachers import Teacher, plans_for, teacher_for
from everlearn.methods.work import Work
from everlearn.model import Model
from everlearn.names import new_among, require_no_twins
from everlearn.results import Confusion, OnProgress, TaskReport
from everlearn.store.card import TaskRecord
from everlearn.store.epochs import EpochFile
from everlearn.task import Task
from everlearn.tokens.merging import Merged

MOST_WARNINGS = 5
# Smaller tasks, such as corrections of one photo, often match by chance.
FEWEST_ALIKE = 10

log = logging.getLogger(__name__)


def teach(
    model: Model,
    recipe: Recipe,
    given: Labelled,
    *,
    seed: int,
    strict: bool,
    file: Path | None,
    progress: OnProgress,
) -> tuple[Model, TaskReport]:
    """The model after the task. Finished epochs are kept beside `file`, and resumed from there."""
    card, engine = model.card, model.classifier.engine
    key = Key(seed, task=len(card.history) + 1)

    def teacher_of(labels: Sequence[str]) -> Teacher:
        names = card.classes + new_among(labels, card.classes)
        numbers = {name: number for number, name in enumerate(names)}
        task = Task(key, [numbers[name] for name in labels], len(card.classes))
        return teacher_for(recipe, model.classifier, task)

    require_no_twins(new_among(given.labels, card.classes), card.classes)
    with measuring(engine.device) as energy:
        start = time.perf_counter()
        # Planned before any image is decoded, as decoding too must stay under the cap.
        reading_bytes = model.reader.memory(given.images, training=True)
        teacher = teacher_of(given.labels)
        plans = plans_for(teacher, reading_bytes)
        reader = model.reader
        if recipe.images.range == "auto":
            own = reader.range_of(given.images)
            if reader.levels:
                require_contrast(reader.levels, own)
            reader = replace(reader, levels=reader.levels or own)
            card = replace(card, preprocessing=replace(card.preprocessing, range=reader.levels))
        task, pixels_sha256 = check(given, reader, progress, strict=strict, every_class=True)
        if len(task.labels) < len(given.labels):
            del teacher
            teacher = teacher_of(task.labels)
        # A backbone's place may differ between machines, and between two tries of a task.
        before = replace(card, backbone=replace(card.backbone, name="", revision=None))
        deciding = (before, settings_of(recipe), seed, engine.precision, task.labels, pixels_sha256)
        fingerprint = hashlib.sha256(msgspec.json.encode(deciding)).hexdigest()
        engine.team.require_same(fingerprint)
        last_epoch = None if file is None else EpochFile(file, fingerprint)
        found = teacher.run(Work(plans, task.images, reader, progress, last_epoch))
        seconds = time.perf_counter() - start

    now = datetime.now(timezone.utc).isoformat(timespec="seconds")
    images, new_classes = dict(Counter(task.labels)), new_among(task.labels, card.classes)
    if card.history and card.history[-1].classes == images and len(task.labels) >= FEWEST_ALIKE:
        log.warning(
            "The task before had the same classes and numbers of images. If this one repeats it, "
            "they now count twice, and `undo` takes that back."
        )
    record = TaskRecord(now, images, found.epochs, seed, seconds, found.accuracy, found.prompts)
    record = engine.team.leaders(record)
    taught = replace(card, classes=card.classes + new_classes, history=[*card.history, record])
    model = model.changed(f"learning task {key.task}", taught, teacher.classifier)

    confusable = found.confusable(taught.classes)
    _warn_of(confusable)
    tokens, shape = recipe.tokens, model.classifier.vit.shape
    return model, TaskReport(
        *(key.task, len(task.images), new_classes, task.skipped, seconds),
        peak_memory_bytes=peak_bytes(engine.device),
        energy_joules=energy.joules,
        energy_meter=energy.meter,
        held_out_accuracy=found.accuracy,
        held_out_images=len(found.held_out),
        confusions=confusable,
        prompts=found.prompts,
        tokens_merged=tokens.removed_share(shape) if isinstance(tokens, Merged) else None,
    )


def _warn_of(confusable: Sequence[Confusion]) -> None:
    for each in confusable[:MOST_WARNINGS]:
        log.warning(
            "%r is hard to tell from %r, which %d of its images (%.0f%%) passed for.",
            *(each.label, each.taken_for, each.images, 100 * each.share),
        )
    if len(confusable) > MOST_WARNINGS:
        log.warning("So are %d more pairs, listed in the report.", len(confusable) - MOST_WARNINGS)
