"""Learning a task from end to end. It gives a new model and a report."""

import hashlib
import logging
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from everlearn.core.check import Gate
from everlearn.core.loaded_model import LoadedModel
from everlearn.errors import EverlearnError, whole_number
from everlearn.images.checking import Hashes, check_images, exact_duplicates, near_duplicates
from everlearn.images.decode import require_contrast
from everlearn.images.reader import Reader
from everlearn.images.sources import LabelledImages
from everlearn.images.views import WHOLE_FRAME
from everlearn.methods.base import FitResult
from everlearn.model.epoch_file import EpochFile
from everlearn.model.model import HASHES
from everlearn.names import new_among, require_no_twins
from everlearn.recipes.parts import Merged
from everlearn.recipes.settings import configured, settings_of
from everlearn.recipes.task import DUPLICATE, Task, Work
from everlearn.results import (
    ADVICE,
    CHECKING,
    Confusion,
    OnProgress,
    Relabelled,
    Skipped,
    TaskReport,
    confusions,
    no_progress,
)
from everlearn.runtime.energy import measuring
from everlearn.runtime.random import LARGEST_SEED, Key
from everlearn.runtime.runtime import computing
from everlearn.video.clips import with_frames

CONFUSABLE_SHARE = 0.25
MOST_WARNINGS = 5

log = logging.getLogger(__name__)


@computing()
def learn_task(
    loaded: LoadedModel,
    given: LabelledImages,
    *,
    epochs: int | None = None,
    seed: int = 0,
    strict: bool = False,
    gate: Gate | None = None,
    file: Path | None = None,
    epochs_apart: float = 0,
    progress: OnProgress = no_progress,
) -> tuple[LoadedModel, TaskReport]:
    """Finished epochs are kept beside `file`, at least so many seconds apart, to resume from.

    If nothing is new, or the report's check has failed, the model that comes back is the old one.
    """
    card, runtime = loaded.card, loaded.runtime
    key = Key(whole_number("The seed", seed, 0, LARGEST_SEED), task=card.tasks + 1)
    recipe = configured(loaded.recipe, {} if epochs is None else {"training.epochs": epochs})
    if recipe.training.single_task and card.tasks:
        raise EverlearnError(
            "This model learns all its classes in one task, and has had it. Learn all the images "
            "into a new file, or use the method ft."
        )
    given = with_frames(given, loaded.reader, progress, every_class=True)
    new_classes = new_among(given.labels, card.classes)
    require_no_twins(new_classes, card.classes)
    numbers = {name: number for number, name in enumerate(card.classes + new_classes)}

    with measuring(runtime.device) as energy:
        start = time.perf_counter()
        reading_bytes = loaded.reader.memory(given.images, training=True)

        def task_of(labels: Sequence[str]) -> Task:
            return Task(key, labels=[numbers[name] for name in labels], known=len(card.classes))

        # Before any image is decoded, which must fit the cap too.
        loaded.method.plan(recipe.for_task(key.task), task_of(given.labels), reading_bytes)
        reader = _with_range(loaded.reader, given)
        region = card.preprocessing.region or (None if card.tasks else reader.region)
        region = None if region == WHOLE_FRAME else region
        card = replace(
            card, preprocessing=replace(card.preprocessing, range=reader.levels, region=region)
        )
        checked = check_images(given, reader, progress, strict=strict, every_class=True)
        readable, hashes = len(checked.hashes), loaded.model.hashes
        if counts_once := bool(loaded.method.calibrated):
            checked = checked.only(
                ~exact_duplicates(checked.hashes, task_of(checked.readable.labels).labels, hashes)
            )
        images, task = checked.readable, task_of(checked.readable.labels)
        if not images.labels:
            return replace(loaded, region=None), _nothing_new(
                loaded, readable, images.skipped, time.perf_counter() - start
            )
        relabelled = _relabelled(checked.hashes, task.labels, hashes, list(numbers))
        slight = near_duplicates(checked.hashes, task.labels, hashes) | checked.blank_outliers
        originals = np.where(slight, DUPLICATE, checked.originals)
        task = replace(task, originals=originals.tolist(), digests=checked.hashes[:, 0].tolist())
        hashes = np.concatenate([hashes, np.column_stack([task.labels, checked.hashes])])
        if gate and not card.classes:
            log.warning("There is nothing to check yet, as the model knows no classes.")
        comparison = gate and card.classes and gate.prepared(loaded, reader, hashes, progress)
        fit = loaded.method.plan(recipe.for_task(key.task), task, reading_bytes)
        # Once more, as `bench` counts from here, and planning passes blanks through the backbone.
        progress(CHECKING, len(given.images), len(given.images))
        deciding = (
            card.version,
            card.preprocessing,
            settings_of(recipe),
            key.seed,
            runtime.precision,
            images.labels,
            task.digests,
        )
        fingerprint = hashlib.sha256(msgspec.json.encode(deciding)).hexdigest()
        runtime.group.require_same(fingerprint)
        last_epoch = None if file is None else EpochFile(file, fingerprint, apart=epochs_apart)
        result = fit(Work(images.images, reader, runtime.group, progress, last_epoch))
        del fit
        seconds = time.perf_counter() - start

    right = sum(truth == answer for truth, answer in result.held_out)
    held_out_accuracy = right / len(result.held_out) if result.held_out else None
    model = loaded.model.taught(
        card,
        {**result.arrays, HASHES: hashes} if counts_once else result.arrays,
        Counter(images.labels),
        epochs=result.epochs,
        seed=key.seed,
        seconds=seconds,
        held_out_accuracy=held_out_accuracy,
        prompts=result.prompts,
    )
    card = runtime.group.broadcast(model.card)
    learned = loaded.changed_to(replace(model, card=card))
    verdict = comparison.report([loaded], learned) if comparison else None
    unfamiliar = [card.classes[at] for at in result.unfamiliar_classes]
    confusable, tokens = _confusable(result, card.classes), recipe.tokens
    if verdict and not verdict.passed:
        learned = replace(loaded, region=None)
    else:  # its advice to undo would otherwise hit the task before
        _advise(confusable, unfamiliar, relabelled)
    return learned, TaskReport(
        task=key.task,
        images=len(task.labels),
        repeats=readable - len(task.labels),
        new_classes=new_classes,
        skipped=images.skipped,
        seconds=seconds,
        peak_memory_bytes=runtime.device.peak_bytes(),
        energy_joules=energy.joules,
        energy_meter=energy.meter,
        held_out_accuracy=held_out_accuracy,
        held_out_images=len(result.held_out),
        confusions=confusable,
        unfamiliar=unfamiliar,
        prompts=result.prompts,
        tokens_merged=loaded.backbone.merged_share(tokens) if isinstance(tokens, Merged) else None,
        check=verdict,
        relabelled=relabelled,
    )


def _with_range(reader: Reader, given: LabelledImages) -> Reader:
    """The first task that has 16-bit images sets their range, unless the user has."""
    if reader.views.range != "auto":
        return reader
    own = reader.range_of(given.images)
    if reader.levels:
        require_contrast(reader.levels, own)
    return replace(reader, levels=reader.levels or own)


def _nothing_new(
    loaded: LoadedModel, images: int, skipped: list[Skipped], seconds: float
) -> TaskReport:
    """There is no task, so the model stays as it is, with its undo copy."""
    return TaskReport(
        task=loaded.card.tasks,
        images=0,
        repeats=images,
        new_classes=[],
        skipped=skipped,
        seconds=seconds,
        peak_memory_bytes=loaded.runtime.device.peak_bytes(),
        energy_joules=None,
        energy_meter=None,
        held_out_accuracy=None,
        held_out_images=0,
        confusions=[],
        unfamiliar=[],
        prompts=None,
        tokens_merged=None,
    )


def _relabelled(
    given: Hashes, labels: Sequence[int], taught: NDArray[np.int64], names: Sequence[str]
) -> list[Relabelled]:
    """What a photo has added to a class cannot be taken out again, so both classes will have it."""
    earlier = dict(taught[np.isin(taught[:, 1], given[:, 0])][:, [1, 0]].tolist())
    pairs = zip(given[:, 0].tolist(), labels, strict=True)
    again = Counter((earlier[exact], label) for exact, label in pairs if exact in earlier)
    return [Relabelled(names[now], names[was], count) for (was, now), count in again.most_common()]


def _confusable(result: FitResult, names: Sequence[str]) -> list[Confusion]:
    """Mistakes too common to be chance, and then classes that lie very near each other."""
    mistakes = confusions([(names[truth], names[answer]) for truth, answer in result.held_out])
    measured = {(each.label, each.taken_for): each for each in mistakes}
    found = [each for each in mistakes if each.images > 1 and each.share >= CONFUSABLE_SHARE]
    listed = {frozenset((each.label, each.taken_for)) for each in found}
    for own, other in result.lookalikes:
        if frozenset(pair := (names[own], names[other])) not in listed:
            listed.add(frozenset(pair))
            found.append(measured.get(pair) or Confusion(*pair, images=0, share=0))
    return found


def _advise(
    confusable: Sequence[Confusion], unfamiliar: Sequence[str], relabelled: Sequence[Relabelled]
) -> None:
    warn = partial(log.warning, extra=ADVICE)
    for again in relabelled[:MOST_WARNINGS]:
        warn(
            "%d image(s) of %r were taught as %r before, and now count for both. If those are one "
            "class, `undo` and use that name. If the earlier label was wrong, `forget` that class "
            "and teach it again.",
            *(again.images, again.label, again.was),
        )
    for each in confusable[:MOST_WARNINGS]:
        warn(
            "%r is hard to tell from %r. Add photos of both that show the difference.",
            each.label,
            each.taken_for,
        )
    if (more := len(confusable) - MOST_WARNINGS) > 0:
        warn("So are %d more pairs, listed in the report.", more)
    if unfamiliar:
        warn(
            "The new photos of %s look unlike the earlier ones. If their label is wrong, `undo`. "
            "If the camera has moved, teach new photos of the other classes too, or they may be "
            "taken for this one.",
            ", ".join(map(repr, unfamiliar[:MOST_WARNINGS])),
        )
