"""Setting a model's scores and its "unknown" from field images."""

import math
from dataclasses import replace
from numbers import Real

import numpy as np

from everlearn.core.loaded_model import LoadedModel
from everlearn.core.predict import class_numbers
from everlearn.errors import EverlearnError, require
from everlearn.images.checking import check_images, exact_duplicates, near_duplicates
from everlearn.images.sources import LabelledImages
from everlearn.results import CalibrationReport, OnProgress, no_progress
from everlearn.runtime.runtime import computing
from everlearn.stats.calibration import HeldOutScores
from everlearn.stats.cross_validation import fitting_bytes
from everlearn.stats.unknown import UNKNOWN_RATE
from everlearn.video.clips import with_frames

UNTAUGHT = -1


@computing()
def calibrate(
    loaded: LoadedModel,
    given: LabelledImages,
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
    given = with_frames(given, reader, progress, every_class=False)
    (name, answering), *_ = classifiers.items()
    refitting = fitting_bytes(
        classes=len(numbers), features=answering.head.count, images=0, views=1
    )
    reading_bytes = reader.memory(given.images, training=False)
    plan = answering.encoder.plan(len(given.images), reading_bytes + refitting)

    checked = check_images(given, reader, progress, strict=strict, every_class=False)
    classes = [numbers.get(label, UNTAUGHT) for label in checked.readable.labels]
    # A taught photo lies far nearer to its class than any new one will.
    repeated = exact_duplicates(checked.hashes, classes, loaded.model.hashes)
    new = ~(repeated | near_duplicates(checked.hashes, classes, loaded.model.hashes))
    field, labels = checked.only(new).readable, np.array(classes)[new]
    known, left_out = labels != UNTAUGHT, int((~new).sum())
    if known.sum() < (needed := math.ceil(1 / rate)):
        others = f", apart from {left_out} that were taught or are copies" if left_out else ""
        raise EverlearnError(
            f"A rate of {rate:g} needs {needed} images of known classes, and there are "
            f"{known.sum()}{others}. Add images that the model has not learned, or raise the rate."
        )

    # Every head, as a later task may hand over from one to another.
    arrays, rates = dict(loaded.model.arrays), {}
    for each, classifier in classifiers.items():
        head, parts, before = classifier.head, list[HeldOutScores](), list[bool]()
        for tokens in classifier.encoder.encode(plan, reader.plain_views(field.images)):
            rows = slice(len(before), len(before) + len(tokens))
            parts.append(head.score_held_out(head.read(tokens), labels[rows].clip(min=0)))
            before += head.answer(tokens).unknown.tolist()
            progress("calibrating", len(before), len(labels))
        scores = HeldOutScores.joined(parts)._replace(known=known)
        head = replace(head, calibration=head.calibration.to_field(scores, float(rate)))
        assert head.limits is not None
        rates[each] = np.array(before), scores.to_answer > head.limits[scores.answers]
        arrays |= head.arrays(each)
    model = loaded.model.calibrated(arrays, rate=float(rate), images=int(known.sum()))
    was, now = rates[name]
    return loaded.changed_to(model), CalibrationReport(
        rate=float(rate),
        images=int(known.sum()),
        taught=left_out,
        unknown_before=float(was[known].mean()),
        unknown_after=float(now[known].mean()),
        untaught_unknown=None if known.all() else float(now[~known].mean()),
        skipped=field.skipped,
    )
