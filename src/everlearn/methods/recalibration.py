"""Replacing a statistics head's calibration with that of images from the field."""

import logging
import math
from collections.abc import Iterable, Sequence

import torch

from everlearn.engine.plans import Plan
from everlearn.heads.calibration import Scored
from everlearn.heads.statistics import StatisticsHead
from everlearn.images.decode import Pixels
from everlearn.network.classifier import Classifier
from everlearn.results import CalibrationReport, OnProgress
from everlearn.streams import chunks

CHUNK = 16

log = logging.getLogger(__name__)


def recalibrate(
    classifier: Classifier,
    plan: Plan,
    views: Iterable[Pixels],
    labels: Sequence[int | None],
    rate: float,
    progress: OnProgress,
) -> CalibrationReport:
    """Images labelled None are of untaught classes. They set nothing, and are only counted."""
    head, fallback = classifier.network.head, classifier.network.fallback
    assert isinstance(head, StatisticsHead)
    parts, done = [], 0
    for chunk in chunks(zip(classifier.features(plan, views), labels, strict=True), CHUNK):
        features = torch.stack([each for each, _ in chunk])
        numbers = torch.tensor([label or 0 for _, label in chunk], device=features.device)
        known = torch.tensor([label is not None for _, label in chunk], device=features.device)
        parts.append(head.scored(features, numbers)._replace(known=known))
        progress("calibrating", done := done + len(chunk), len(labels))
    scored = Scored.joined(parts)
    taught, untaught = scored.similarities[scored.known], scored.similarities[~scored.known]

    def unknown(similarities: torch.Tensor) -> float:
        return float((similarities < head.calibration.threshold()).double().mean())

    before = unknown(taught)
    head.calibration.add(scored, old_weight=0)
    head.calibration.unknown_rate = head.calibration.unknown_rate.new_tensor(rate)
    if fallback is not None:
        fallback.calibration.unknown_rate = head.calibration.unknown_rate
    if len(taught) < (needed := math.ceil(1 / rate)):
        log.warning("A rate of %g needs %d images or more, so it will be lower.", rate, needed)
    rejected = unknown(untaught) if len(untaught) else None
    return CalibrationReport(rate, len(taught), before, unknown(taught), rejected, [])
