"""Replacing a statistics head's calibration with that of images from the field."""

from collections.abc import Callable, Iterable, Sequence

import torch

from everlearn.engine.plans import Plan
from everlearn.heads.calibration import Scored
from everlearn.heads.statistics import StatisticsHead
from everlearn.images.sources import Pixels
from everlearn.network.classifier import Classifier
from everlearn.results import CalibrationReport, OnProgress
from everlearn.streams import chunks

CHUNK = 16


def recalibrate(
    classifier: Classifier,
    plan: Plan,
    views: Callable[[], Iterable[Pixels]],
    labels: Sequence[int | None],
    rate: float,
    progress: OnProgress,
) -> CalibrationReport:
    """Images labelled None are of untaught classes. They set nothing, and are only counted."""
    network, head = classifier.network, classifier.network.answering
    assert isinstance(head, StatisticsHead)

    def score(head: StatisticsHead) -> Scored:
        parts, done = [], 0
        found = classifier.features(plan, views(), prompted=head is network.head)
        for chunk in chunks(zip(found, labels, strict=True), CHUNK):
            features = torch.stack([each for each, _ in chunk])
            numbers = torch.tensor([label or 0 for _, label in chunk], device=features.device)
            known = torch.tensor([label is not None for _, label in chunk], device=features.device)
            parts.append(head.scored(features, numbers)._replace(known=known))
            progress("calibrating", done := done + len(chunk), len(labels))
        return Scored.joined(parts)

    def reset(head: StatisticsHead, scored: Scored) -> None:
        head.calibration.add(scored, old_weight=0)
        head.calibration.unknown_rate = head.calibration.unknown_rate.new_tensor(rate)

    scored = score(head)
    taught, untaught = scored.similarities[scored.known], scored.similarities[~scored.known]

    def unknown(similarities: torch.Tensor) -> float:
        return float((similarities < head.calibration.threshold()).double().mean())

    before = unknown(taught)
    reset(head, scored)
    for other in (network.head, network.fallback):  # which a later task may hand over to
        if isinstance(other, StatisticsHead) and other is not head:
            reset(other, score(other))
    rejected = unknown(untaught) if len(untaught) else None
    return CalibrationReport(rate, len(taught), before, unknown(taught), rejected, [])
