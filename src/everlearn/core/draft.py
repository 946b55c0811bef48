"""Every change that can be made to a model, for the command, the service and `Learner` alike.

What reads images is imported only by the changes that do, so the others start quickly.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from everlearn.core.check_report import require_passed
from everlearn.core.load_options import LoadOptions
from everlearn.errors import require
from everlearn.model import changes
from everlearn.model.history import Cell
from everlearn.model.merge import MergeInput, merge
from everlearn.model.model import Model
from everlearn.model.notices import Repeats, announce_purge, announce_repeats, announce_twins
from everlearn.model.tensor_file import damaged
from everlearn.names import known_names
from everlearn.results import CalibrationReport, CheckReport, OnProgress, TaskReport
from everlearn.stats.fitting import with_fitted_heads

if TYPE_CHECKING:
    from everlearn.core.check import FieldCheck
    from everlearn.core.learn import TaskOptions
    from everlearn.core.loaded_model import LoadedModel
    from everlearn.images.sources import LabelledImages
    from everlearn.images.views import Region, RegionLike


@dataclass(frozen=True)
class UnloadedModel:
    """A model whose backbone has not been needed yet. It changes as a `LoadedModel` does."""

    model: Model
    path: Path
    options: LoadOptions

    @classmethod
    def of(cls, model: Model, path: Path, options: LoadOptions) -> UnloadedModel:
        return cls(options.relocated(model), path, options)

    def loaded(self) -> LoadedModel:
        return self.options.load(self.path, self.model)

    def changed_to(self, model: Model) -> UnloadedModel:
        try:
            return replace(self, model=with_fitted_heads(model))
        except (ValueError, KeyError) as error:
            raise damaged(self.path, error) from error

    def fitted(self) -> UnloadedModel:
        return self.changed_to(self.model)

    def forgetting(self, classes: object) -> UnloadedModel | LoadedModel:
        if not self.model.card.is_frozen:
            # Only the trained parts themselves know what is theirs to forget.
            return self.loaded().forgetting(classes)
        return self.changed_to(changes.forgotten(self.model, classes, keep=None))

    def undone(self) -> UnloadedModel:
        return self.changed_to(changes.undone(self.model))


class Draft:
    """A model that is being changed. Whoever opened the draft keeps the result, or drops it."""

    def __init__(self, start: LoadedModel | UnloadedModel) -> None:
        self._current = start

    @property
    def model(self) -> Model:
        return self._current.model

    def loaded(self) -> LoadedModel:
        self._current = self._current.loaded()
        return self._current

    def learn(
        self, images: LabelledImages, options: TaskOptions, progress: OnProgress
    ) -> TaskReport:
        """If nothing is new, or the report's check has failed, the model stays as it is."""
        from everlearn.core.learn import learn_task

        self._current, report = learn_task(self.loaded(), images, options, progress=progress)
        return report

    def calibrate(
        self,
        images: LabelledImages | None,
        *,
        rate: float,
        region: RegionLike | None,
        strict: bool,
        progress: OnProgress,
    ) -> CalibrationReport:
        from everlearn.core.calibrate import calibrate, never_unknown

        if images is None:
            model, report = never_unknown(self.model, rate)
            self._current = self._current.changed_to(model)
            return report
        self._current, report = calibrate(
            self.loaded().within(region), images, rate=rate, strict=strict, progress=progress
        )
        return report

    def forget(self, classes: object, *, purge: bool) -> None:
        if names := known_names(classes, self.model.card.classes):
            self._current = self._current.forgetting(names)
        else:
            require(purge, "Name at least one class to forget.")
        if purge:
            self._purge(self.model, classes=names)

    def unlearn(self, ids: Iterable[str], label: str | int | None, *, purge: bool) -> None:
        before = self.model
        after = changes.unlearned(before, ids, label)
        announce_twins(before, after)
        if purge:
            self._purge(after, cells=after.assignment.removed - before.assignment.removed)
        else:
            self._change(after)

    def relabel(self, id: str, new: str | int, label: str | int | None) -> None:
        self._regroup(changes.relabelled(self.model, id, new, label))

    def restore(self, ids: Iterable[str]) -> None:
        self._regroup(changes.restored(self.model, ids))

    def revert(self, version: str) -> None:
        """Restore what the `forget` or `unlearn` that led to this version took back."""
        self._regroup(changes.reverted(self.model, version))

    def set_region(self, region: Region | None) -> None:
        self._change(changes.with_region(self.model, region))

    def rename(self, old: str | int, new: str | int, *, merge: bool) -> None:
        self._regroup(changes.renamed(self.model, old, new, merge=merge))

    def undo(self) -> str:
        """Take back the last change, and say what it was."""
        change = self.model.last_change
        self._current = self._current.undone()
        return str(change)

    def merge(
        self,
        others: Sequence[MergeInput],
        bases: Sequence[MergeInput],
        *,
        check: FieldCheck | None,
        progress: OnProgress,
    ) -> CheckReport | None:
        """Take in other models. Raises `CheckFailed` if the result does worse on the check."""
        own = MergeInput.in_memory("this learner", self.model)
        merged, report = merge_and_check(
            [own, *others],
            bases,
            replacing=own,
            open_model=self._current.changed_to,
            check=check,
            progress=progress,
        )
        require_passed(report, merged.model)
        self._current = merged
        return report

    def _change(self, model: Model) -> None:
        self._current = self._current.changed_to(model)

    def _purge(
        self, model: Model, *, classes: Collection[str] = (), cells: Iterable[Cell] = ()
    ) -> None:
        self._change(changes.purged(model, classes=classes, cells=cells))
        announce_purge(model, self.model)

    def _regroup(self, model: Model) -> None:
        """A change after which a photo may count twice."""
        repeats = Repeats.of(self.model)
        self._change(model)
        announce_repeats(self.model, repeats)


def merge_and_check(
    models: Sequence[MergeInput],
    bases: Sequence[MergeInput],
    *,
    replacing: MergeInput | None,
    open_model: Callable[[Model], LoadedModel | UnloadedModel],
    check: FieldCheck | None,
    region: RegionLike | None = None,
    progress: OnProgress,
) -> tuple[LoadedModel | UnloadedModel, CheckReport | None]:
    """The merged model and, with a check, how it compares with the models that it stands for."""
    merged = open_model(merge(models, bases, replacing=replacing))
    if check is None:
        return merged, None
    from everlearn.core.checked_merge import check_merge

    checked, report = check_merge(
        merged.loaded().within(region), models, replacing, check, progress
    )
    return replace(checked, region=None), report
