"""The public object that learns."""

import copy
import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from everlearn.core.calibrate import calibrate
from everlearn.core.check import MAX_DROP, Gate, require_passed
from everlearn.core.learn import learn_task
from everlearn.core.loaded_model import LoadedModel
from everlearn.core.predict import Predicting
from everlearn.encoders.locate import DEFAULT_BACKBONE
from everlearn.errors import SettingError, require
from everlearn.images.find import Data, Labels, find_labelled
from everlearn.images.views import Region
from everlearn.merging import merge as merging
from everlearn.merging.joining import renamed
from everlearn.methods.backbone import choose_device
from everlearn.model.file_format import ModelFiles
from everlearn.recipes.catalogue import DEFAULT_METHOD
from everlearn.recipes.settings import Value
from everlearn.results import (
    CalibrationReport,
    CheckReport,
    ModelInfo,
    OnProgress,
    TaskReport,
    no_progress,
)
from everlearn.runtime.files import locked, stamp_of
from everlearn.runtime.processes import is_main
from everlearn.runtime.runtime import Runtime
from everlearn.stats.unknown import UNKNOWN_RATE


class _Turns:
    """Changes wait for each other, as each builds on the model that the last one left."""

    def __init__(self) -> None:
        self._lock, self._taken = threading.RLock(), False

    @contextmanager
    def taken(self) -> Iterator[None]:
        with self._lock:
            require(not self._taken, "A `progress` function cannot change its own learner.")
            self._taken = True
            try:
                yield
            finally:
                self._taken = False


class Learner(Predicting):
    """An image classifier that learns new classes task by task, by default keeping no images.

    `backbone` is a Hugging Face name or a local folder or file. It, `method`, `size` and
    `settings` are fixed for the model's life and saved with it. So is `region`, the part of each
    frame to look at, which any call may override. `device`, `memory` (a cap on the whole process,
    such as "900MB") and `precision` say how to run. Of those, a new model remembers only whether
    its precision is "float32" or, by default, "auto".

    Threads may share one. Changes take turns, and predictions come from the last whole model.
    """

    _loaded: LoadedModel
    _files: ModelFiles
    _turns: _Turns

    def __init__(
        self,
        backbone: str | os.PathLike[str] = DEFAULT_BACKBONE,
        *,
        method: str = DEFAULT_METHOD,
        size: int | None = None,
        settings: Mapping[str, Value] | None = None,
        region: Region | None = None,
        device: str = "auto",
        memory: int | str | None = None,
        precision: str | None = None,
    ) -> None:
        self._loaded = LoadedModel.new(
            Runtime.of(choose_device(device), memory, precision),
            backbone=os.fspath(backbone),
            method=method,
            size=size,
            settings=settings,
            region=region,
        )
        self._files, self._turns = ModelFiles(), _Turns()

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        backbone: str | os.PathLike[str] | None = None,
        device: str = "auto",
        memory: int | str | None = None,
        precision: str | None = None,
    ) -> "Learner":
        """Open a saved model. `backbone` says where its weights are, if they have moved."""
        learner, runtime = cls.__new__(cls), Runtime.of(choose_device(device), memory, precision)
        moved = None if backbone is None else os.fspath(backbone)
        learner._files, learner._turns = ModelFiles(), _Turns()
        learner._path, learner._stamp = Path(path).absolute(), stamp_of(Path(path))
        model = learner._files.read(Path(path))
        learner._loaded = LoadedModel.of(model, runtime, path=Path(path), backbone=moved)
        return learner

    def learn(
        self,
        data: Data,
        labels: Labels | None = None,
        *,
        epochs: int | None = None,
        seed: int = 0,
        region: Region | None = None,
        strict: bool = False,
        check: Data | None = None,
        max_drop: float = MAX_DROP,
        save_to: str | os.PathLike[str] | None = None,
        progress: OnProgress = no_progress,
    ) -> TaskReport:
        """Learn one task from a folder of class folders, a list file, or images and labels.

        A clip gives some of its frames. One label serves all the images given.
        Those that cannot be read are skipped or, if
        `strict`, an error. If the task fails or is interrupted, the learner stays as it was.
        With `check`, labelled field images, it raises `CheckFailed` if the task costs the known
        classes more than `max_drop` of accuracy, or adds as much to their unknown share.
        With `save_to`, the model is saved there, and the same call resumes an interrupted task.
        Under `torchrun` every process must make the call, and they share the work.
        """
        given, gate = find_labelled(data, labels), _gate(check, max_drop)
        file = Path(save_to) if save_to is not None and is_main() else None
        with self._turns.taken(), locked(file) if file else nullcontext():
            if file:
                self._files.require_own(file)
            loaded, report = learn_task(
                self._loaded.within(region),
                given,
                epochs=epochs,
                seed=seed,
                strict=strict,
                gate=gate,
                file=file,
                progress=progress,
            )
            require_passed(report.check)
            if file:
                self._write(file, loaded)
            self._loaded = loaded  # under the file's lock, or a `save` could put the old one back
        return report

    def calibrate(
        self,
        data: Data,
        labels: Labels | None = None,
        *,
        rate: float = UNKNOWN_RATE,
        region: Region | None = None,
        strict: bool = False,
        progress: OnProgress = no_progress,
    ) -> CalibrationReport:
        """Reset `unknown` and `score` from labelled images that the model has not learned.

        A share `rate` of images like those of the known classes will then be called unknown.
        """
        given = find_labelled(data, labels)
        with self._turns.taken():
            self._loaded, report = calibrate(
                self._loaded.within(region), given, rate=rate, strict=strict, progress=progress
            )
        return report

    def forget(self, classes: Labels = (), *, purge: bool = False) -> None:
        """Remove a class, or several.

        `purge` also drops the copy that `undo` would go back to, and removes the names of all
        forgotten classes from the history.
        """
        with self._turns.taken():
            self._loaded = self._loaded.without(classes, purge=purge)

    def rename(self, old: str | int, new: str | int, *, merge: bool = False) -> None:
        """Give a class another name. With `merge`, `new` is a class too, and `old` joins it."""
        with self._turns.taken():
            model = renamed(self._loaded.model, old, new, merge=merge)
            self._loaded = self._loaded.changed_to(model)

    def merge(
        self,
        other: "Mergeable | Iterable[Mergeable]",
        base: "Mergeable | Iterable[Mergeable] | None" = None,
        *,
        check: Data | None = None,
        max_drop: float = MAX_DROP,
        progress: OnProgress = no_progress,
    ) -> CheckReport | None:
        """Take in what other learners or model files have learned. It cannot be undone.

        `base` is an earlier model that they share. It is needed only where an error asks for it.
        `check` and `max_drop` are as for `learn`.
        """
        others, bases, gate = _sources(other), _sources(base), _gate(check, max_drop)
        require(bool(others), "Give at least one learner or model file to merge.")
        with self._turns.taken():
            [own] = _sources(self, "this learner")
            merged = self._loaded.changed_to(merging.merge([own, *others], bases, replacing=own))
            report = gate.after_merge(merged, [own, *others], progress) if gate else None
            require_passed(report)
            self._loaded = merged
        return report

    def info(self) -> ModelInfo:
        """Its version, its classes with their images, and its history."""
        return self._loaded.model.info()

    def undo(self) -> str:
        """Take back the last `learn`, `forget`, `rename` or `calibrate`, and say what it was."""
        with self._turns.taken():
            change, self._loaded = self._loaded.model.last_change, self._loaded.undone()
        return str(change)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the model, without a frozen backbone. The old file stays until the new is whole.

        Without `overwrite`, a file is replaced only if it is as this learner last read or wrote it.
        """
        if is_main():
            with locked(Path(path)):
                self._write(Path(path), self._loaded, overwrite=overwrite)

    def _write(self, path: Path, loaded: LoadedModel, *, overwrite: bool = False) -> None:
        """The caller holds the file's lock."""
        self._files.write(path, loaded.model, overwrite=overwrite)
        if self._path and path.resolve() == self._path.resolve():
            self._stamp = stamp_of(path)

    def __copy__(self) -> "Learner":
        """It shares the loaded model, which never changes, and its changes are its own."""
        other = type(self).__new__(type(self))
        vars(other).update(vars(self), _files=copy.deepcopy(self._files), _turns=_Turns())
        return other

    def __deepcopy__(self, memo: object) -> "Learner":
        return copy.copy(self)

    def __getstate__(self) -> tuple[Any, ...]:
        """A session cannot be pickled. Like a model file, a pickle only names a frozen backbone."""
        model, runtime = self._loaded.model, self._loaded.runtime
        return model, self._files, runtime.device.name, runtime.memory.cap, runtime.asked_precision

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        model, self._files, device, memory, precision = state
        runtime, self._turns = Runtime.of(choose_device(device), memory, precision), _Turns()
        self._loaded = LoadedModel.of(model, runtime, path=Path("<pickle>"))


Mergeable = Learner | str | os.PathLike[str]


def _gate(check: Data | None, max_drop: float) -> Gate | None:
    return None if check is None else Gate(find_labelled(check), max_drop)


def _sources(given: object, name: str = "the other learner") -> list[merging.Source]:
    if isinstance(given, Learner):
        model = given._loaded.model
        return [merging.Source(name, lambda: model)]
    if isinstance(given, str | os.PathLike):
        return merging.sources_in([Path(given)])
    if given is None:
        return []
    if not isinstance(given, Iterable):
        raise SettingError(f"Give a learner or a model file, not a {type(given).__name__}.")
    return [at for place, each in enumerate(given, 1) for at in _sources(each, f"learner {place}")]
