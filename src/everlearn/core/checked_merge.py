"""Checking a merge against the models that it stands for."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from everlearn.core.blame import Novelty, without_faults
from everlearn.core.check import FieldCheck, todays_names
from everlearn.core.loaded_model import LoadedModel
from everlearn.model.history import ForgetEntry, HistoryEntry, MergeEntry, UnlearnEntry
from everlearn.model.merge import MergeInput, sealed
from everlearn.model.model import Model
from everlearn.model.records import summary_of
from everlearn.results import ADVICE, CheckReport, OnProgress

log = logging.getLogger(__name__)


def check_merge(
    merged: LoadedModel,
    models: Sequence[MergeInput],
    replacing: MergeInput | None,
    check: FieldCheck,
    progress: OnProgress,
) -> tuple[LoadedModel, CheckReport]:
    """The merged model, which lacks the tasks at fault if the check says to skip them."""
    earlier = [*models, replacing] if replacing and replacing not in models else models
    novelty, forgotten = _survey(merged.model, earlier, replacing)
    comparison = check.prepare(merged, merged.reader, merged.model.hashes, progress, also=forgotten)

    def as_here(model: Model) -> LoadedModel:
        """Each device's own calibration would move its share of unknown images."""
        card = replace(model.card, calibration=merged.card.calibration)
        return merged.changed_to(replace(model, card=card))

    baseline = comparison.baseline((as_here(each.read()) for each in earlier), merged.model)
    report = comparison.report(baseline, merged)
    if report.passed or not merged.card.has_fixed_features:
        return merged, report
    if (found := without_faults(merged, comparison, baseline, novelty)) is None:
        return merged, report
    mended, mended_report = found
    if not check.skip_faulty:
        return merged, replace(report, at_fault=mended_report.at_fault)
    for entry in mended.card.history[len(merged.card.history) :]:
        done = summary_of(entry, mended.model.assignment)
        log.warning("To pass the check, the merge has %s.", done, extra=ADVICE)
    return mended.changed_to(sealed(mended.model)), mended_report


def _survey(
    merged: Model, earlier: Sequence[MergeInput], replacing: MergeInput | None
) -> tuple[Novelty, list[str]]:
    """What is new in the merge, and the classes that it newly forgets."""
    everything = {entry.version for entry in merged.card.history}
    shared, unsettled = set(everything), set(everything)
    gone: dict[str, set[str]] = {}  # the keys of each class that some model has and the merge lacks
    for source in earlier:
        model = source.read()
        shared &= {entry.version for entry in model.card.history}
        if replacing in (None, source):
            unsettled -= _up_to_last_merge(model.card.history)
        for name, today in zip(model.card.images, todays_names(model, merged), strict=True):
            if today not in merged.card.images:
                gone.setdefault(today, set()).update(model.assignment.classes[name])

    # The old file of a device that is away still has what earlier rounds agreed to forget.
    assignment = merged.assignment
    newly_removed = {
        assignment.leader(assignment.key_of(cell))
        for entry in merged.card.history
        if isinstance(entry, ForgetEntry | UnlearnEntry) and entry.version in unsettled
        for cell in entry.cells
    }
    forgotten = [
        name for name, keys in gone.items() if newly_removed & set(map(assignment.leader, keys))
    ]
    return Novelty(everything - shared, unsettled), forgotten


def _up_to_last_merge(history: Sequence[HistoryEntry]) -> set[str]:
    merges = [place for place, entry in enumerate(history) if isinstance(entry, MergeEntry)]
    return {entry.version for entry in history[: merges[-1] + 1]} if merges else set()
