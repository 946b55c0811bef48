"""An unfinished task's last epoch, kept beside the model file so that the task can resume."""

import logging
import shutil
import time
from contextlib import suppress
from pathlib import Path

from everlearn.errors import EverlearnError
from everlearn.model.arrays import Arrays
from everlearn.model.tensor_file import read_checked, write_checked
from everlearn.runtime.files import beside

TASK_KEY = "everlearn.task"
SUFFIX = "epoch"

log = logging.getLogger(__name__)


class EpochFile:
    """`task` is a hash of all that decides the result, so that no other task takes this up."""

    def __init__(self, model: Path, task: str, *, apart: float = 0) -> None:
        """An epoch is kept only if it ends so many seconds `apart` from the last that was."""
        self.path, self.task, self.writable = beside(model, SUFFIX), task, True
        self._apart, self._last = apart, time.monotonic()

    def read(self) -> Arrays | None:
        if not self.path.exists():
            return None
        with suppress(EverlearnError):
            metadata, arrays = read_checked(self.path)
            if metadata.get(TASK_KEY) == self.task:
                return arrays
        log.info("Starting afresh: the task that was interrupted here was not this one.")
        return None

    def write(self, arrays: Arrays) -> None:
        try:
            if self.writable and time.monotonic() - self._last >= self._apart:
                write_checked(self.path, {TASK_KEY: self.task}, arrays)
                self._last = time.monotonic()
        except EverlearnError as error:  # the model itself is smaller, and may still fit
            self.writable = False
            log.warning("This task could not resume if interrupted. %s", error)


def drop_epoch(model: Path) -> None:
    with suppress(OSError):
        path = beside(model, SUFFIX)
        shutil.rmtree(beside(path, "tmp"), ignore_errors=True)
        path.unlink()
