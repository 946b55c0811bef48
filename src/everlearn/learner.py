"""The public object that learns."""

import copy
import math
import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from numbers import Integral, Real
from pathlib import Path
from typing import cast

from everlearn.backbone.locate import DEFAULT_BACKBONE
from everlearn.engine.engine import Engine, computing
from everlearn.errors import EverlearnError, require, whole_number
from everlearn.heads.calibration import UNKNOWN_RATE
from everlearn.heads.statistics import Statistics
from everlearn.images.checking import check
from everlearn.images.find import Data, Labels, find_labelled
from everlearn.keyed import LARGEST_SEED
from everlearn.lesson import teach
from everlearn.methods.catalogue import DEFAULT_METHOD
from everlearn.methods.recalibration import recalibrate
from everlearn.methods.settings import Value, configured
from everlearn.model import Model
from everlearn.names import class_name, known_name, require_no_twins
from everlearn.predicting import Predicting, class_numbers
from everlearn.ranks import leads
from everlearn.results import CalibrationReport, OnProgress, TaskReport, no_progress
from everlearn.store.atomic import locked
from everlearn.store.model_file import ModelFiles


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
                with computing():
                    yield
            finally:
                self._taken = False

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Turns, ()  # a copy of a learner takes its own turns


class Learner(Predicting):
    """An image classifier that learns new classes task by task, by default keeping no images.

    `backbone` is a Hugging Face name or a local folder or file. It, `method`, `size` and
    `settings` are fixed for the model's life and saved with it. `device`, `memory` (a cap on the
    whole process, such as "900MB") and `precision` say how to run, and are not saved.

    Threads may share one. Changes take turns, and predictions come from the last whole model.
    """

    _model: Model
    _files: ModelFiles
    _turns: _Turns

    @computing()
    def __init__(
        self,
        backbone: str | os.PathLike[str] = DEFAULT_BACKBONE,
        *,
        method: str = DEFAULT_METHOD,
        size: int | None = None,
        settings: Mapping[str, Value] | None = None,
        device: str = "auto",
        memory: int | str | None = None,
        precision: str = "float32",
    ) -> None:
        engine = Engine(device, memory, precision)
        self._model = Model.new(os.fspath(backbone), method, size, settings or {}, engine)
        self._files, self._turns = ModelFiles(), _Turns()

    @classmethod
    @computing()
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        backbone: str | os.PathLike[str] | None = None,
        device: str = "auto",
        memory: int | str | None = None,
        precision: str = "float32",
    ) -> "Learner":
        """Open a saved model. `backbone` says where its weights are, if they have moved."""
        learner, engine = cls.__new__(cls), Engine(device, memory, precision)
        moved = None if backbone is None else os.fspath(backbone)
        learner._files, learner._turns = ModelFiles(), _Turns()
        learner._model = Model.of(learner._files.read(Path(path)), Path(path), moved, engine)
        return learner

    def learn(
        self,
        data: Data,
        labels: Labels | None = None,
        *,
        epochs: int | None = None,
        seed: int = 0,
        strict: bool = False,
        save_to: str | os.PathLike[str] | None = None,
        progress: OnProgress = no_progress,
    ) -> TaskReport:
        """Learn one task from a folder of class folders, a list file, or images and labels.

        One label serves all the images given. Those that cannot be read are skipped or, if
        `strict`, an error. If the task fails or is interrupted, the learner stays as it was.
        With `save_to`, the model is saved there, and the same call resumes an interrupted task.
        Under `torchrun` every process must make the call, and they share the work.
        """
        seed = whole_number("The seed", seed, 0, LARGEST_SEED)
        recipe = configured(
            self._model.recipe, {} if epochs is None else {"training.epochs": epochs}
        )
        given = find_labelled(data, labels)
        file = Path(save_to) if save_to is not None and leads() else None
        with self._turns.taken(), locked(file) if file else nullcontext():
            if file:
                self._files.require_own(file)
            model, report = teach(
                self._model, recipe, given, seed=seed, strict=strict, file=file, progress=progress
            )
            if file:
                self._files.write(file, model.stored())
            self._model = model  # under the file's lock, or a `save` could put the old one back
        return report

    def calibrate(
        self,
        data: Data,
        labels: Labels | None = None,
        *,
        rate: float = UNKNOWN_RATE,
        strict: bool = False,
        progress: OnProgress = no_progress,
    ) -> CalibrationReport:
        """Reset `unknown` and `score` from labelled images that the model has not learned.

        A share `rate` of images like those of the known classes will then be called unknown.
        """
        require(
            isinstance(rate, Real) and 0 < rate < 1,
            f"The rate must be a share between 0 and 1, such as 0.05, not {rate!r}.",
        )
        if not isinstance(self._model.recipe.head, Statistics):
            raise EverlearnError(
                f"This {self._model.card.method} model cannot be calibrated: its head has no class "
                "means to compare with. Make a model with auto, or with --set head=statistics."
            )
        given = find_labelled(data, labels)
        with self._turns.taken():
            model = self._model
            numbers, classifier = class_numbers(model, given.labels), model.classifier.copy()
            reading_bytes = model.reader.memory(given.images, training=False)
            plan = classifier.plan(len(given.images), reading_bytes)
            task, _ = check(given, model.reader, progress, strict=strict, every_class=False)
            classes = [numbers.get(name) for name in task.labels]
            if (taught := len(classes) - classes.count(None)) < (needed := math.ceil(1 / rate)):
                raise EverlearnError(
                    f"A rate of {rate:g} needs {needed} images of known classes, and there are "
                    f"{taught}. Add images, or raise the rate."
                )
            views = partial(model.reader.plain_views, task.images)
            report = recalibrate(classifier, plan, views, classes, float(rate), progress)
            self._model = model.changed("calibrating", model.card, classifier)
        return replace(report, skipped=task.skipped)

    def forget(self, classes: Labels = (), *, purge: bool = False) -> None:
        """Remove a class, or several.

        `purge` also drops the copy that `undo` would go back to, and removes the names of all
        forgotten classes from the history.
        """
        given = [classes] if isinstance(classes, str | Integral) else classes
        require(isinstance(given, Iterable), f"Give a class's name, or a list, not {classes!r}.")
        with self._turns.taken():
            model = self._model
            gone = {known_name(name, model.classes) for name in cast(Iterable[object], given)}
            require(bool(gone) or purge, "Name at least one class to forget.")
            if gone:
                classifier = model.classifier.copy()
                classifier.network.keep([at for at, n in enumerate(model.classes) if n not in gone])
                change = f"forgetting {', '.join(sorted(gone))}"
                model = model.changed(change, model.card.without(gone), classifier)
            self._model = replace(model, card=model.card.purged(), undo=None) if purge else model

    def rename(self, old: str | int, new: str | int) -> None:
        """Give a class another name."""
        with self._turns.taken():
            model = self._model
            old, new = known_name(old, model.classes), class_name(new)
            if new in model.classes:
                raise EverlearnError(f"There is already a class {new!r}. Choose another name.")
            require_no_twins([new], (name for name in model.classes if name != old))
            card = model.card.renamed(old, new)
            self._model = model.changed(f"renaming {old} to {new}", card, model.classifier)

    def undo(self) -> str:
        """Take back the last `learn`, `forget`, `rename` or `calibrate`, and say what it was."""
        with self._turns.taken():
            if (undo := self._model.undo) is None:
                raise EverlearnError(
                    "There is nothing to undo: only the last change is kept, once."
                )
            self._model = self._model.undone(undo)
        return undo.record.change

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the model, without a frozen backbone. The old file stays until the new is whole.

        Without `overwrite`, a file is replaced only if it is as this learner last read or wrote it.
        """
        if leads():
            with locked(Path(path)):
                self._files.write(Path(path), self._model.stored(), overwrite=overwrite)


# For the layers above. They are functions so that they do not become part of the public class.


def model_of(learner: Learner) -> Model:
    return learner._model


def detached(learner: Learner) -> Learner:
    """Another on the same model, whose changes are its own."""
    other = copy.copy(learner)
    other._files, other._turns = learner._files.copy(), _Turns()
    return other


@computing()
def reopened(learner: Learner, path: Path, backbone: str | None) -> Learner:
    """Another, on what the file now holds. It shares the backbone if it can."""
    other = detached(learner)
    other._model = learner._model.reread(other._files.read(path), path, backbone)
    return other
