"""Finding the tasks that make a merge fail its check, by trying it without them."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from everlearn.core.check import Baseline, Comparison, loss_of
from everlearn.core.loaded_model import LoadedModel
from everlearn.errors import EverlearnError
from everlearn.model import changes
from everlearn.model.history import Cell, ForgetEntry, RelabelEntry, TaskEntry, UnlearnEntry, id_of
from everlearn.results import CheckReport
from everlearn.stats.assessment import odd_parts
from everlearn.stats.evidence import Evidence

# Each try fits the head again.
MOST_TRIES = 40


class Novelty(NamedTuple):
    """The versions of the entries that a merge brings."""

    unshared: set[str]
    """Some model lacked them."""
    unsettled: set[str]
    """No earlier merge has accepted them."""


class _Remedy(NamedTuple):
    cells: list[Cell]
    restores: bool
    """Whether to bring the cells back, and not to take them out."""


class _Suspicion(NamedTuple):
    """The greater, the sooner a remedy is tried."""

    is_new: bool
    looks_odd: bool
    harm: int


def without_faults(
    merged: LoadedModel, comparison: Comparison, baseline: Baseline, novelty: Novelty
) -> tuple[LoadedModel, CheckReport] | None:
    """The merge with as little taken back as makes it pass, if that can be found."""

    def tried(remedies: list[_Remedy]) -> tuple[LoadedModel, CheckReport]:
        model = merged.model
        if cells := [cell for each in remedies if each.restores for cell in each.cells]:
            model = changes.with_cells_restored(model, cells)
        if cells := [cell for each in remedies if not each.restores for cell in each.cells]:
            model = changes.with_cells_unlearned(model, cells)
        loaded = merged.changed_to(model)
        return loaded, comparison.report(baseline, loaded)

    chosen: list[_Remedy] = []
    best, report = merged, comparison.report(baseline, merged)
    remedies = _remedies(merged, comparison.harmed_classes(baseline, merged), novelty)
    for remedy, _ in zip(remedies, range(MOST_TRIES), strict=False):
        if any(remedy.cells[0] in each.cells for each in chosen):
            continue
        with suppress(EverlearnError):  # as when its parts are pooled
            loaded, own = tried([*chosen, remedy])
            # One that changes nothing stays for now, as two devices may have made the same slip.
            if loss_of(own) <= loss_of(report):
                chosen.append(remedy)
                best, report = loaded, own
        if report.passed:
            break
    if not report.passed:
        return None

    for remedy in chosen[-2::-1]:
        others = [each for each in chosen if each is not remedy]
        loaded, own = tried(others)
        if own.passed:
            chosen, best, report = others, loaded, own
    at_fault = dict.fromkeys(id_of(task) for each in chosen for task, _ in each.cells)
    return best, replace(report, at_fault=list(at_fault))


def _remedies(merged: LoadedModel, harmed: Counter[str], novelty: Novelty) -> Iterator[_Remedy]:
    """The likeliest first. `harmed` counts the check images that each class has a part in."""
    model = merged.model
    assignment = model.assignment

    def harm_of(cells: list[Cell]) -> int:
        return sum(harmed[str(assignment.name_of(at))] * assignment.images_in(at) for at in cells)

    odd: set[Cell] = set()
    if merged.classes:
        name, classifier = next(iter(merged.method.calibrated.items()))
        evidence = Evidence(model, name, classifier.head.count)
        odd = {each.part.cells[0] for each in odd_parts(classifier.head, evidence)}
    held = model.held_cells
    ranked = []
    for entry in model.card.history:
        is_new = entry.version in novelty.unsettled
        if isinstance(entry, ForgetEntry | UnlearnEntry) and is_new:
            # Any other removal is most likely a repair, and must stay.
            cells = [
                cell
                for cell in entry.cells
                if cell in held and assignment.name_of(cell) not in model.card.images
            ]
            ranked.append((_Suspicion(True, True, harm_of(cells)), _Remedy(cells, restores=True)))
        elif isinstance(entry, TaskEntry | RelabelEntry) and entry.version in novelty.unshared:
            cells = list(filter(assignment.stands, entry.cells))
            suspicion = _Suspicion(is_new, not odd.isdisjoint(cells), harm_of(cells))
            ranked.append((suspicion, _Remedy(cells, restores=False)))

    for _, remedy in sorted(ranked, key=lambda pair: pair[0], reverse=True):
        if harm_of(remedy.cells):
            yield remedy
            # The rest of a task may do more good than its wrong part does harm.
            wrong = [cell for cell in remedy.cells if cell in odd]
            if 0 < len(wrong) < len(remedy.cells):
                yield _Remedy(wrong, restores=False)
