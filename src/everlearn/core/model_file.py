"""A model file that is locked, changed, written and followed.

The command, the service, `watch` and `Learner` all go through here. `model/file_format.py` knows
the bytes, and this file knows how several writers and readers share them.
"""

from __future__ import annotations

import logging
import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Generic, TypeVar

from everlearn.core.draft import Draft, UnloadedModel, merge_and_check
from everlearn.core.load_options import LoadOptions
from everlearn.errors import EverlearnError
from everlearn.model.epoch_file import drop_epoch
from everlearn.model.file_format import checksum_of, format_of, read_model, write_model
from everlearn.model.merge import MergeInput
from everlearn.model.model import Model
from everlearn.results import CheckReport, OnProgress
from everlearn.runtime.device import release_freed_memory
from everlearn.runtime.files import Stamp, holds_nothing, locked, locked_by_main, stamp_of
from everlearn.runtime.processes import is_main

if TYPE_CHECKING:
    from everlearn.core.check import FieldCheck
    from everlearn.core.loaded_model import LoadedModel
    from everlearn.images.views import RegionLike

Checksums = dict[str, str | None]
"""What one writer has seen of each model file, by its real path."""
AnyModel = TypeVar("AnyModel")
RETRY_SECONDS = 5
"""How often a process that runs for long tries a file that it could not open."""

log = logging.getLogger(__name__)


class UnusableFile(EverlearnError):
    """The model's file is there but cannot be read, so nothing may be saved until it is mended."""


class ModelFile:
    """One writer's view of a file. It never writes over anything that the writer has not seen."""

    def __init__(self, path: Path, checksums: Checksums | None = None) -> None:
        """A writer that has used files before gives its `checksums`, which are kept up to date."""
        self.path = path
        self._real_path = os.path.realpath(path)
        self.stamp: Stamp = ()
        """The file's stamp when it was last read or written here."""
        self.checksums = {} if checksums is None else checksums
        self._version_read: str | None = None

    def read(self) -> Model:
        self.mark_seen()  # first, so that a change during the read is noticed later
        model = read_model(self.path)
        self._version_read = model.card.version
        return model

    def mark_seen(self) -> None:
        """Allow the file, as it is now, to be written over."""
        self.stamp = stamp_of(self.path)
        self.checksums[self._real_path] = checksum_of(self.path)

    def write(self, model: Model, *, overwrite: bool = False) -> None:
        with locked(self.path):
            if not overwrite:
                self._require_seen()
            self.checksums[self._real_path] = write_model(self.path, model)
            self.stamp = stamp_of(self.path)
            drop_epoch(self.path)

    @contextmanager
    def editing(
        self,
        open_model: Callable[[], LoadedModel | UnloadedModel],
        *,
        patience: float = -1,
        on_saved: Callable[[Draft], None] | None = None,
    ) -> Iterator[Draft]:
        """Lock the file, give a draft of its model, and write the draft unless the block raises.

        `open_model` and `on_saved` are called under the lock, so a second writer builds on the
        first. After `patience` seconds of waiting for the lock, it raises `Busy`.
        """
        with locked_by_main(self.path, patience):
            draft = Draft(open_model())
            if is_main():
                self._require_seen()  # now, and not only after a long task
            yield draft
            if is_main() and draft.model.card.version != self._version_read:
                self.write(draft.model)
            if on_saved:
                on_saved(draft)

    def _require_seen(self) -> None:
        """Raise unless the file is absent or empty, or is as this writer last saw it."""
        if holds_nothing(self.path):
            return
        if self._real_path not in self.checksums:
            raise EverlearnError(
                f"{self.path} exists, and this learner did not come from it. Use Learner.load to "
                "teach it more, or replace it with save(path, overwrite=True)."
            )
        seen = self.checksums[self._real_path]
        if seen is None or seen != checksum_of(self.path):
            raise EverlearnError(
                f"Another writer has changed {self.path} since this learner read or wrote it, and "
                "its work would be lost. Load the file again and repeat the change, or save "
                "elsewhere."
            )


@contextmanager
def edit_file(path: Path, options: LoadOptions) -> Iterator[Draft]:
    """Change the model that a file holds. Its backbone is loaded only if the change needs it."""
    format_of(path)  # a wrong path must not be left with a lock file
    file = ModelFile(path)
    with file.editing(lambda: UnloadedModel.of(file.read(), path, options)) as draft:
        yield draft


def merge_into(
    path: Path,
    models: Sequence[MergeInput],
    bases: Sequence[MergeInput],
    *,
    options: LoadOptions,
    check: FieldCheck | None,
    region: RegionLike | None,
    progress: OnProgress,
) -> tuple[Model, CheckReport | None]:
    """Merge models, and write the result unless its check fails."""
    with locked(path):
        merged, report = merge_and_check(
            models,
            bases,
            replacing=None if holds_nothing(path) else MergeInput.of(path),
            open_model=lambda model: UnloadedModel.of(model, path, options).fitted(),
            check=check,
            region=region,
            progress=progress,
        )
        if report is None or report.passed:
            ModelFile(path).write(merged.model, overwrite=True)
    return merged.model, report


class FollowedFile(Generic[AnyModel]):
    """The last usable model that a file has held, for a process that outlives changes to it."""

    def __init__(
        self,
        path: Path,
        model: AnyModel,
        stamp: Stamp,
        *,
        reopen: Callable[[AnyModel], AnyModel],
        warning: str,
    ) -> None:
        """`stamp` is the file's from before `model` was read, so that no change goes unseen.

        `reopen` gives the file's model, given the last one. `warning` is logged if it fails.
        """
        self.path = path
        self.model = model
        self.problem: str | None = None
        """Why the file, as it is now, is not the one that `model` came from."""
        self._stamp = stamp
        self._last_tried = 0.0
        self._reopen = reopen
        self._warning = warning
        self._lock = threading.RLock()

    def refresh(self, *, retry_after: float = math.inf) -> bool:
        """Take up the file if it has changed, and say whether that gave a new model.

        A file that failed, and has not changed since, is tried again after so many seconds. The
        cause may have passed, as a lack of memory does.
        """
        with self._lock:
            stamp = stamp_of(self.path)
            retry = self.problem and time.monotonic() - self._last_tried >= retry_after
            if stamp == self._stamp and not retry:
                return False
            try:
                self.model = self._reopen(self.model)
                self.problem = None
            except Exception as error:  # whatever it is, the last model still answers
                if self.problem != (problem := str(error) or type(error).__name__):
                    log.warning("%s %s", self._warning, problem)
                self.problem = problem
            self._stamp = stamp
            self._last_tried = time.monotonic()
            release_freed_memory()
            return self.problem is None

    def take_over(self, model: AnyModel, saved: Stamp) -> None:
        """Go on from the program's own newer model. Its own last save is no change to follow."""
        with self._lock:
            self.model = model
            if saved == stamp_of(self.path):
                self._stamp = saved

    def editable(self) -> AnyModel:
        """The latest model, unless saving it would write over a file that could not be read."""
        with self._lock:
            self.refresh(retry_after=0)
            if self.problem and self.path.exists():
                raise UnusableFile(self.problem)
            return self.model

    @contextmanager
    def editing(self: FollowedFile[LoadedModel], patience: float) -> Iterator[Draft]:
        """As `ModelFile.editing`. The change reaches `model` as any other does, by being saved."""
        file = ModelFile(self.path)

        def open_model() -> LoadedModel:
            file.mark_seen()
            return self.editable()

        with file.editing(open_model, patience=patience) as draft:
            yield draft
            self.editable()  # the file may have been damaged meanwhile
