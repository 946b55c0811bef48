"""Setting a model's scores and its "unknown" from field images."""

import math
from collections.abc import Iterable
from dataclasses import replace
from numbers import Real
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from everlearn.core.loaded_model import LoadedModel
from everlearn.core.predict import class_numbers, require_taught
from everlearn.errors import EverlearnError, require
from everlearn.images.checking import check_images, exact_duplicates, near_duplicates
from everlearn.images.sources import LabelledImages, Pixels
from everlearn.methods.base import Classifier
from everlearn.model import changes
from everlearn.model.card import Calibration, HeadCalibration
from everlearn.model.model import Model
from everlearn.model.trial import head_names
from everlearn.results import CalibrationReport, OnProgress, no_progress
from everlearn.runtime.runtime import Plan, computing
from everlearn.stats.calibration import FACTORS, UNKNOWN_RATE, HeldOutScores, best_factor
from everlearn.stats.cross_validation import fitting_bytes
from everlearn.stats.head import StatisticsHead
from everlearn.stats.moments import Integers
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
    """A head's calibration, and whether each image was and is called unknown."""

    calibration: HeadCalibration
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
    _require_calibratable(loaded.model, rate)
    classifiers = loaded.method.calibrated
    numbers = class_numbers(loaded.classes, given.labels)
    given = with_frames(given, loaded.reader, progress, every_class=False)
    plan = _plan(loaded, given)
    field = _field_images(loaded, given, numbers, rate, strict, progress)

    # Every head is calibrated, as a later task may hand over from one to another.
    outcomes = {}
    for name, classifier in classifiers.items():
        views = loaded.reader.plain_views(field.images.images)
        outcomes[name] = _calibrate_head(classifier, plan, views, field, float(rate), progress)

    known = field.known
    answering = next(iter(outcomes.values()))
    heads = {name: outcome.calibration for name, outcome in outcomes.items()}
    model = changes.calibrated(
        loaded.model, Calibration(float(rate), heads), images=int(known.sum())
    )
    return loaded.changed_to(model), CalibrationReport(
        rate=float(rate),
        images=int(known.sum()),
        taught=field.left_out,
        unknown_before=float(answering.unknown_before[known].mean()),
        unknown_after=float(answering.unknown_after[known].mean()),
        untaught_unknown=None if known.all() else float(answering.unknown_after[~known].mean()),
        skipped=field.images.skipped,
    )


def never_unknown(model: Model, rate: float) -> tuple[Model, CalibrationReport]:
    """The model calibrated on no images, which only a rate of 0 can be. Its scores stay."""
    _require_calibratable(model, rate)
    require(
        rate == 0,
        f"A rate of {rate:g} is measured on images of the known classes. Give some, or a rate of 0 "
        "to call nothing unknown.",
    )
    earlier = model.card.calibration.heads if model.card.calibration else {}
    heads = {
        name: HeadCalibration(earlier[name].score_factor if name in earlier else None, limit=None)
        for name in head_names(model)
    }
    return changes.calibrated(model, Calibration(0.0, heads), images=0), CalibrationReport(
        rate=0.0,
        images=0,
        taught=0,
        unknown_before=None,
        unknown_after=0.0,
        untaught_unknown=None,
        skipped=[],
    )


def _require_calibratable(model: Model, rate: float) -> None:
    require(
        isinstance(rate, Real) and not isinstance(rate, bool) and 0 <= rate < 1,
        f"The rate must be a share from 0 to under 1, such as 0.05, not {rate!r}.",
    )
    if not model.card.has_statistics:
        raise EverlearnError(
            f"This {model.card.method} model cannot be calibrated: its head has no class "
            "means to compare with. Make a model with auto, or with --set head=statistics."
        )
    require_taught(model.card.classes)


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
    needed = math.ceil(1 / rate) if rate else 1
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
        batches.append(
            head.score_held_out(head.read(tokens), labels, head.design.places_in(tokens))
        )
        unknown_before += head.answer(tokens).unknown.tolist()
        progress("calibrating", len(unknown_before), len(field.labels))
    scores = HeldOutScores.joined(batches)._replace(known=field.known)
    factor = float(FACTORS[best_factor(scores.summed_losses)])
    before = np.array(unknown_before)
    if not rate:
        return _Outcome(HeadCalibration(factor, limit=None), before, np.zeros_like(before))
    is_relative = bool(head.tuning.typical.any())
    ratios = scores.to_answer / (head.tuning.typical[scores.answers] if is_relative else 1)
    # The next image is as likely to take any of n + 1 places among these.
    limit = float(np.quantile(ratios[field.known], 1 - rate, method="weibull"))
    limit *= 1 + 1e-4  # so that equal images are not split by rounding
    calibration = HeadCalibration(factor, limit, is_relative)
    limits = replace(head, calibration=calibration).limits
    assert limits is not None
    return _Outcome(calibration, before, scores.to_answer > limits[scores.answers])
