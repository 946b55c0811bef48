"""The public object that learns."""

import copy
import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from everlearn.core.check import MAX_DROP, FieldCheck
from everlearn.core.check_report import require_passed
from everlearn.core.draft import Draft
from everlearn.core.info import info_of
from everlearn.core.learn import TaskOptions
from everlearn.core.load_options import LoadOptions
from everlearn.core.loaded_model import LoadedModel
from everlearn.core.model_file import Checksums, ModelFile
from everlearn.encoders.locate import DEFAULT_BACKBONE
from everlearn.errors import SettingError, require
from everlearn.images.find import Data, Labels, find_labelled
from everlearn.images.views import RegionLike
from everlearn.model.merge import MergeInput, inputs_in
from everlearn.predictor import BasePredictor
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
from everlearn.runtime.files import Stamp, locked
from everlearn.runtime.processes import is_main
from everlearn.stats.calibration import UNKNOWN_RATE


class Learner(BasePredictor):
    """An image classifier that learns new classes task by task, by default keeping no images.

    `backbone` is a Hugging Face name or a local folder or file. It, `method`, `size` and
    `settings` are fixed for the model's life and saved with it. So is `region`, the part of each
    frame to look at, which any call may override. `device`, `memory` (a cap on the whole process,
    such as "900MB") and `precision` say how to run. Of those, a new model remembers only whether
    its precision is "float32" or, by default, "auto".

    Threads may share one. Changes take turns, and predictions come from the last whole model.
    """

    _loaded: LoadedModel

    def __init__(
        self,
        backbone: str | os.PathLike[str] = DEFAULT_BACKBONE,
        *,
        method: str = DEFAULT_METHOD,
        size: int | None = None,
        settings: Mapping[str, Value] | None = None,
        region: RegionLike | None = None,
        device: str = "auto",
        memory: int | str | None = None,
        precision: str | None = None,
    ) -> None:
        options = LoadOptions(os.fspath(backbone), device, memory, precision)
        self._start(options.new(method=method, size=size, settings=settings, region=region), {})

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
        moved = None if backbone is None else os.fspath(backbone)
        options = LoadOptions(moved, device, memory, precision)
        file = ModelFile(Path(path))
        loaded = options.load(file.path, file.read())
        learner = cls.__new__(cls)
        learner._start(loaded, file.checksums, file.path, file.stamp)
        return learner

    def learn(
        self,
        data: Data,
        labels: Labels | None = None,
        *,
        epochs: int | None = None,
        seed: int = 0,
        region: RegionLike | None = None,
        strict: bool = False,
        check: Data | None = None,
        max_drop: float = MAX_DROP,
        save_to: str | os.PathLike[str] | None = None,
        progress: OnProgress = no_progress,
    ) -> TaskReport:
        """Learn one task from a folder of class folders, a list file, or images and labels.

        A clip gives some of its frames. One label serves all the images given. Those that cannot
        be read are skipped or, if `strict`, an error. If the task fails or is interrupted, the
        learner stays as it was.

        With `check`, labelled field images, it raises `CheckFailed` if the task costs the known
        classes more than `max_drop` of accuracy, or adds as much to their unknown share.
        With `save_to`, the model is saved there, and the same call resumes an interrupted task.
        Under `torchrun` every process must make the call, and they share the work.
        """
        images = find_labelled(data, labels)
        path = None if save_to is None else Path(save_to)
        options = TaskOptions(
            epochs=epochs,
            seed=seed,
            region=region,
            strict=strict,
            check=_field_check(check, max_drop),
            resume_beside=path,
        )
        with self._editing(save_to=path) as draft:
            report = draft.learn(images, options, progress)
            require_passed(report.check)
        return report

    def calibrate(
        self,
        data: Data | None = None,
        labels: Labels | None = None,
        *,
        rate: float = UNKNOWN_RATE,
        region: RegionLike | None = None,
        strict: bool = False,
        progress: OnProgress = no_progress,
    ) -> CalibrationReport:
        """Reset `unknown` and `score` from labelled images that the model has not learned.

        A share `rate` of images like those of the known classes will then be called unknown.
        With a rate of 0 nothing is unknown any more, and no images are needed.
        """
        images = None if data is None else find_labelled(data, labels)
        with self._editing() as draft:
            return draft.calibrate(
                images, rate=rate, region=region, strict=strict, progress=progress
            )

    def forget(self, classes: Labels = (), *, purge: bool = False) -> None:
        """Remove a class, or several.

        `purge` erases them, so that nothing brings them back. With no class, it erases all that
        was forgotten, unlearned or undone.
        """
        with self._editing() as draft:
            draft.forget(classes, purge=purge)

    def unlearn(
        self, id: str | Iterable[str], label: str | int | None = None, *, purge: bool = False
    ) -> None:
        """Take back a task, or several. With `label`, only what they taught that class goes.

        `purge` erases it, so that nothing brings it back.
        """
        with self._editing() as draft:
            draft.unlearn(_ids_in(id), label, purge=purge)

    def relabel(self, id: str, new: str | int, label: str | int | None = None) -> None:
        """Move what a task taught, or only what it taught `label`, into the class `new`."""
        with self._editing() as draft:
            draft.relabel(id, new, label)

    def restore(self, id: str | Iterable[str]) -> None:
        """Bring back a task, or several, that was undone, unlearned or forgotten."""
        with self._editing() as draft:
            draft.restore(_ids_in(id))

    def rename(self, old: str | int, new: str | int, *, merge: bool = False) -> None:
        """Give a class another name. With `merge`, `new` is a class too, and `old` joins it."""
        with self._editing() as draft:
            draft.rename(old, new, merge=merge)

    def merge(
        self,
        other: "Mergeable | Iterable[Mergeable]",
        base: "Mergeable | Iterable[Mergeable] | None" = None,
        *,
        check: Data | None = None,
        max_drop: float = MAX_DROP,
        skip_faulty: bool = False,
        progress: OnProgress = no_progress,
    ) -> CheckReport | None:
        """Take in what other learners or model files have learned. It cannot be undone.

        `check` and `max_drop` are as for `learn`. With `skip_faulty`, a merge that would fail the
        check goes on without the tasks at fault. `base` is an earlier model that they share, which
        is needed only for models of version 0.2.0 or earlier, and only where an error asks for it.
        """
        others, bases = _merge_inputs(other), _merge_inputs(base)
        require(check is not None or not skip_faulty, "`skip_faulty` needs a `check`. Give both.")
        field_check = _field_check(check, max_drop, skip_faulty)
        require(bool(others), "Give at least one learner or model file to merge.")
        with self._editing() as draft:
            return draft.merge(others, bases, check=field_check, progress=progress)

    def info(self) -> ModelInfo:
        """Its version, its classes with their images and estimated accuracy, and its history."""
        return info_of(self._loaded.model)

    def undo(self) -> str:
        """Take back this device's last change since its last merge, and say what it was."""
        with self._editing() as draft:
            return draft.undo()

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the model, without a frozen backbone. The old file stays until the new is whole.

        Without `overwrite`, a file is replaced only if it is as this learner last read or wrote it.
        """
        if not is_main():
            return
        file = ModelFile(Path(path), self._checksums)
        with locked(file.path):  # before the model is taken, since a task may be about to save
            file.write(self._loaded.model, overwrite=overwrite)
            self._note_saved(file)

    def _start(
        self,
        loaded: LoadedModel,
        checksums: Checksums,
        path: Path | None = None,
        stamp: Stamp = (),
    ) -> None:
        """What every way of making a learner ends with."""
        super().__init__(loaded, path, stamp)
        self._checksums = checksums
        self._turn = threading.RLock()
        self._is_changing = False

    @contextmanager
    def _editing(self, save_to: Path | None = None) -> Iterator[Draft]:
        """A draft that takes the model's place, and is saved if asked, unless the block raises."""
        with self._taking_turn():
            if save_to is None:
                draft = Draft(self._loaded)
                yield draft
                self._loaded = draft.loaded()
                return
            file = ModelFile(save_to, self._checksums)

            # Under the file's lock, or another thread's `save` could put the old model back.
            def adopt(draft: Draft) -> None:
                self._note_saved(file)
                self._loaded = draft.loaded()

            with file.editing(lambda: self._loaded, on_saved=adopt) as draft:
                yield draft

    @contextmanager
    def _taking_turn(self) -> Iterator[None]:
        """Changes wait for each other, as each builds on the model that the last one left."""
        with self._turn:
            require(not self._is_changing, "A `progress` function cannot change its own learner.")
            self._is_changing = True
            try:
                yield
            finally:
                self._is_changing = False

    def _note_saved(self, file: ModelFile) -> None:
        """So that a watch does not take the learner's own save for another writer's change."""
        if self._path and file.path.resolve() == self._path.resolve():
            self._stamp = file.stamp

    def __copy__(self) -> "Learner":
        """It shares the loaded model, which never changes, and its changes are its own."""
        other = type(self).__new__(type(self))
        vars(other).update(vars(self))
        other._start(self._loaded, dict(self._checksums), self._path, self._stamp)
        return other

    def __deepcopy__(self, memo: object) -> "Learner":
        return copy.copy(self)

    def __getstate__(self) -> tuple[Any, ...]:
        """A session cannot be pickled. Like a model file, a pickle only names a frozen backbone."""
        loaded = self._loaded
        runtime = loaded.runtime
        options = LoadOptions(
            None, runtime.device.name, runtime.memory.cap, runtime.asked_precision
        )
        return loaded.model, options, self._checksums

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        model, options, checksums = state
        self._start(options.load(Path("<pickle>"), model), checksums)


Mergeable = Learner | str | os.PathLike[str]


def _field_check(
    data: Data | None, max_drop: float, skip_faulty: bool = False
) -> FieldCheck | None:
    return None if data is None else FieldCheck(find_labelled(data), max_drop, skip_faulty)


def _ids_in(given: str | Iterable[str]) -> Iterable[str]:
    return given if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def _merge_inputs(given: object, name: str = "the other learner") -> list[MergeInput]:
    """From a learner, a model file, a folder of them, or any iterable of those."""
    if given is None:
        return []
    if isinstance(given, Learner):
        return [MergeInput.in_memory(name, given._loaded.model)]
    if isinstance(given, str | os.PathLike):
        return inputs_in([Path(given)])
    if not isinstance(given, Iterable):
        raise SettingError(f"Give a learner or a model file, not a {type(given).__name__}.")
    inputs = []
    for place, each in enumerate(given, 1):
        inputs += _merge_inputs(each, f"learner {place}")
    return inputs
