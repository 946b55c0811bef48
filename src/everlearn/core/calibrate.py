"""Setting a model's scores and its "unknown" from field images."""

import math
from collections.abc import Iterable
from dataclasses import replace
from numbers import Real
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from everlearn.core.loaded_model import LoadedModel
from everlearn.core.predict import class_numbers
from everlearn.errors import EverlearnError, require
from everlearn.images.checking import check_images, exact_duplicates, near_duplicates
from everlearn.images.sources import LabelledImages, Pixels
from everlearn.methods.base import Classifier
from everlearn.results import CalibrationReport, OnProgress, no_progress
from everlearn.runtime.runtime import Plan, computing
from everlearn.stats.calibration import HeldOutScores
from everlearn.stats.cross_validation import fitting_bytes
from everlearn.stats.head import StatisticsHead
from everlearn.stats.moments import Integers
from everlearn.stats.unknown import UNKNOWN_RATE
from everlearn.video.clips import with_frames

UNTAUGHT = -1


class _FieldImages(NamedTuple):
    images: LabelledImages
    labels: Integers
    """Each image's class number, or `UNTAUGHT`."""
    left_out: int
    """How many were left out, because the model has learned them."""

    @property
    def known(self) -> NDArray[np.bool_]:
        return self.labels != UNTAUGHT


class _Outcome(NamedTuple):
    """A calibrated head, and whether each image was and is called unknown."""

    head: StatisticsHead
    unknown_before: NDArray[np.bool_]
    unknown_after: NDArray[np.bool_]


@computing()
def calibrate(
    loaded: LoadedModel,
    given: LabelledImages,
    *,
    rate: float = UNKNOWN_RATE,
    strict: bool = False,
    progress: OnProgress = no_progress,
) -> tuple[LoadedModel, CalibrationReport]:
    """The calibrated model. Images of classes that it does not know are only counted."""
    require(
        isinstance(rate, Real) and 0 < rate < 1,
        f"The rate must be a share between 0 and 1, such as 0.05, not {rate!r}.",
    )
    classifiers = loaded.method.calibrated
    if not classifiers:
        raise EverlearnError(
            f"This {loaded.card.method} model cannot be calibrated: its head has no class "
            "means to compare with. Make a model with auto, or with --set head=statistics."
        )
    numbers = class_numbers(loaded, given.labels)
    given = with_frames(given, loaded.reader, progress, every_class=False)
    plan = _plan(loaded, given)
    field = _field_images(loaded, given, numbers, rate, strict, progress)

    # Every head is calibrated, as a later task may hand over from one to another.
    arrays = dict(loaded.model.arrays)
    outcomes = []
    for name, classifier in classifiers.items():
        views = loaded.reader.plain_views(field.images.images)
        outcome = _calibrate_head(classifier, plan, views, field, float(rate), progress)
        arrays |= outcome.head.arrays(name)
        outcomes.append(outcome)

    known = field.known
    answering = outcomes[0]
    model = loaded.model.calibrated(arrays, rate=float(rate), images=int(known.sum()))
    return loaded.changed_to(model), CalibrationReport(
        rate=float(rate),
        images=int(known.sum()),
        taught=field.left_out,
        unknown_before=float(answering.unknown_before[known].mean()),
        unknown_after=float(answering.unknown_after[known].mean()),
        untaught_unknown=None if known.all() else float(answering.unknown_after[~known].mean()),
        skipped=field.images.skipped,
    )


def _plan(loaded: LoadedModel, given: LabelledImages) -> Plan:
    """Raises, before any image is read, if the memory is too little."""
    classifier = next(iter(loaded.method.calibrated.values()))
    refitting_bytes = fitting_bytes(
        classes=len(loaded.classes), features=classifier.head.count, images=0, views=1
    )
    reading_bytes = loaded.reader.memory(given.images, training=False)
    return classifier.encoder.plan(len(given.images), reading_bytes + refitting_bytes)


def _field_images(
    loaded: LoadedModel,
    given: LabelledImages,
    numbers: dict[str, int],
    rate: float,
    strict: bool,
    progress: OnProgress,
) -> _FieldImages:
    """The readable images that the model has not learned. Raises if too few for the rate."""
    checked = check_images(given, loaded.reader, progress, strict=strict, every_class=False)
    labels = [numbers.get(label, UNTAUGHT) for label in checked.readable.labels]
    # A taught photo lies far nearer to its class than any new one will.
    taught = exact_duplicates(checked.hashes, labels, loaded.model.hashes)
    taught |= near_duplicates(checked.hashes, labels, loaded.model.hashes)
    field = _FieldImages(
        checked.only(~taught).readable, np.array(labels)[~taught], left_out=int(taught.sum())
    )
    needed = math.ceil(1 / rate)
    if field.known.sum() < needed:
        others = f", apart from {field.left_out} that were taught or are copies"
        raise EverlearnError(
            f"A rate of {rate:g} needs {needed} images of known classes, and there are "
            f"{field.known.sum()}{others if field.left_out else ''}. Add images that the model has "
            "not learned, or raise the rate."
        )
    return field


def _calibrate_head(
    classifier: Classifier[StatisticsHead],
    plan: Plan,
    views: Iterable[Pixels],
    field: _FieldImages,
    rate: float,
    progress: OnProgress,
) -> _Outcome:
    head = classifier.head
    batches: list[HeldOutScores] = []
    unknown_before: list[bool] = []
    for tokens in classifier.encoder.encode(plan, views):
        done = len(unknown_before)
        labels = field.labels[done : done + len(tokens)].clip(min=0)
        batches.append(head.score_held_out(head.read(tokens), labels))
        unknown_before += head.answer(tokens).unknown.tolist()
        progress("calibrating", len(unknown_before), len(field.labels))
    scores = HeldOutScores.joined(batches)._replace(known=field.known)
    head = replace(head, calibration=head.calibration.to_field(scores, rate))
    assert head.limits is not None
    return _Outcome(head, np.array(unknown_before), scores.to_answer > head.limits[scores.answers])
