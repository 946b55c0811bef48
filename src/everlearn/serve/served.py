"""The model being served, which is always what its file last held.

Every change, ours or the command line's, reaches predictions the same way: by being saved.
"""

import logging
import threading
import time
from collections.abc import Callable
from pathlib import Path

from everlearn.core.loaded_model import LoadedModel
from everlearn.errors import EverlearnError
from everlearn.images.views import parse_region
from everlearn.model.file_format import ModelFiles
from everlearn.model.model import Model
from everlearn.runtime.device import release_freed_memory
from everlearn.runtime.files import locked, stamp_of

PATIENCE = 1
RETRY_SECONDS = 5

log = logging.getLogger(__name__)


class UnusableFile(EverlearnError):
    """The model's file is there but cannot be read, so nothing may be saved until it is mended."""


class Served:
    def __init__(
        self, path: Path, loaded: LoadedModel, backbone: str | None, region: object = None
    ) -> None:
        """`loaded` has the settings for a file that does not exist yet."""
        self.path, self._loaded, self._backbone = path, loaded, backbone
        self._files, self._region = ModelFiles(), parse_region(region)
        self._lock, self._seen = threading.RLock(), tuple[int, ...]()
        self._tried = 0.0
        self.problem: str | None = None
        """Why the file as it is now is not the one served."""

    def current(self, *, retry: bool = False) -> LoadedModel:
        """Nothing changes it, so it may be used for as long as a request takes."""
        with self._lock:
            # A failure may have passed, as a lack of memory does.
            retry = retry or time.monotonic() - self._tried > RETRY_SECONDS
            if (stamp := stamp_of(self.path)) != self._seen or (retry and self.problem):
                self._reopen()
                self._seen, self._tried = stamp, time.monotonic()
            return self._loaded.within(self._region)

    def changeable(self) -> LoadedModel:
        """As `current`, unless saving would write over a file that could not be read."""
        with self._lock:
            loaded = self.current(retry=True)
            if self.problem and self.path.exists():
                raise UnusableFile(self.problem)
            return loaded

    def change(
        self, change: Callable[[LoadedModel], LoadedModel], version: str | None = None
    ) -> Model:
        """Save what that makes of the model, which must have this version if one is given.

        Raises `Busy` if another writer has it, and `UnusableFile` if it is damaged.
        """
        with locked(self.path, PATIENCE):
            with self._lock:
                loaded, files = self.changeable(), self._files
            if version not in (None, loaded.version):
                raise EverlearnError(
                    "The model has changed meanwhile, so nothing was done. Look at it again first."
                )
            model = change(loaded).model
            self.changeable()  # it may have been damaged meanwhile
            files.write(self.path, model)
            return self.current().model

    def _reopen(self) -> None:
        try:
            # Afresh, or a change that began from the old file could write over this one.
            model = (files := ModelFiles()).read(self.path)
            self._loaded = self._loaded.reread(model, path=self.path, backbone=self._backbone)
            self._files, self.problem = files, None
        except EverlearnError as error:
            if self.problem != str(error):
                log.warning("Serving the model as it was. %s", error)
            self.problem = str(error)
        release_freed_memory()
