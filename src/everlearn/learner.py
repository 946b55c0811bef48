"""The one public object."""

import logging
import math
import os
import time
from collections import Counter, deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timezone
from difflib import get_close_matches
from functools import partial
from numbers import Integral, Real
from pathlib import Path
from typing import cast

from everlearn.backbone.locate import DEFAULT_BACKBONE
from everlearn.engine.engine import Engine, computing
from everlearn.errors import EverlearnError, require, whole_number
from everlearn.heads.calibration import UNKNOWN_RATE
from everlearn.heads.statistics import Statistics
from everlearn.images.decode import ImageLike, Source, path_of
from everlearn.images.find import Data, Labelled, Labels, class_name, find_images, find_labelled
from everlearn.images.reader import Reader
from everlearn.keyed import Key
from everlearn.meters.memory import peak_bytes
from everlearn.methods.catalogue import DEFAULT_METHOD
from everlearn.methods.recalibration import recalibrate
from everlearn.methods.recipe import Recipe
from everlearn.methods.settings import Value, configured
from everlearn.methods.teachers import Teacher, teacher_for
from everlearn.model import Model
from everlearn.network.classifier import Answer
from everlearn.results import (
    CalibrationReport,
    Confusion,
    Evaluation,
    OnProgress,
    Prediction,
    Skipped,
    TaskReport,
    no_progress,
)
from everlearn.store.card import TaskRecord
from everlearn.task import Task
from everlearn.tokens.merging import Merged

MOST_WARNINGS = 5

log = logging.getLogger(__name__)


class Learner:
    """An image classifier that learns new classes task by task, by default keeping no images.

    `backbone` is a Hugging Face name or a local folder or file. It, `method`, `size` and
    `settings` are fixed for the model's life and saved with it. `device`, `memory` (a cap on the
    whole process, such as "900MB") and `precision` say how to run, and are not saved.
    """

    _model: Model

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
        learner._model = Model.read(Path(path), moved, engine)
        return learner

    @property
    def classes(self) -> list[str]:
        """The known classes, in the order that they were first taught."""
        return list(self._model.card.classes)

    @computing()
    def learn(
        self,
        data: Data | Iterable[ImageLike],
        labels: Labels | None = None,
        *,
        epochs: int | None = None,
        seed: int = 0,
        progress: OnProgress = no_progress,
    ) -> TaskReport:
        """Learn one task from a folder of class folders, a list file, or images and labels.

        If it fails or is interrupted, the learner stays as it was.
        """
        seed = whole_number("The seed", seed, 0, 2**32 - 1)
        recipe = configured(
            self._model.recipe, {} if epochs is None else {"training.epochs": epochs}
        )
        given = find_labelled(data, labels)
        key = Key(seed, task=len(self._model.card.history) + 1)

        start = time.perf_counter()
        # Planned before any image is decoded, as decoding too must stay under the cap.
        reading_bytes = self._reader.memory(given.images, training=True)
        trainer = self._trainer(recipe, given.labels, key)
        plans = trainer.plan(reading_bytes)
        task, skipped = self._readable(given, progress)
        if skipped:  # a whole class may have gone with them
            del trainer
            trainer = self._trainer(recipe, task.labels, key)
        found = trainer.run(plans, task.images, self._reader, progress)
        seconds = time.perf_counter() - start

        now = datetime.now(timezone.utc).isoformat(timespec="seconds")
        images = dict(Counter(task.labels))
        record = TaskRecord(now, images, found.epochs, seed, seconds, found.accuracy, found.prompts)
        card, new_classes = self._model.card, self._new_among(task.labels)
        card = replace(card, classes=card.classes + new_classes, history=[*card.history, record])
        self._model = self._model.changed(f"learning task {key.task}", card, trainer.classifier)

        confusable = found.confusable(card.classes)
        _warn_of(confusable)
        tokens, shape = recipe.tokens, trainer.classifier.vit.shape
        return TaskReport(
            *(key.task, len(task.images), new_classes, skipped, seconds),
            peak_memory_bytes=peak_bytes(self._model.classifier.engine.device),
            held_out_accuracy=found.accuracy,
            held_out_images=len(found.held_out),
            confusable=confusable,
            prompts=found.prompts,
            tokens_merged=tokens.removed_share(shape) if isinstance(tokens, Merged) else None,
        )

    def predict(
        self, images: ImageLike | Iterable[ImageLike], *, progress: OnProgress = no_progress
    ) -> list[Prediction]:
        """A prediction for each path, PIL image or RGB array, and each file in a folder.

        An image that cannot be read keeps its place, with `error` set and no label.
        """
        self._require_taught()
        return self._predict(find_images(images), progress)

    def evaluate(
        self,
        data: Data | Iterable[ImageLike],
        labels: Labels | None = None,
        *,
        progress: OnProgress = no_progress,
    ) -> Evaluation:
        """Accuracy on labelled images, given as to `learn`. Classes are matched by name."""
        given = find_labelled(data, labels)
        known = self._require_any_known(given.labels)
        taught = [pair for pair in zip(*given, strict=True) if pair[1] in known]
        predictions = self._predict([image for image, _ in taught], progress)
        pairs = zip(taught, predictions, strict=True)
        answers = [(truth, each.label) for (_, truth), each in pairs if each.label is not None]
        skipped = [Skipped(each.path, each.error) for each in predictions if each.error]
        if not answers:
            raise _nothing_readable(skipped)
        return Evaluation.of(answers, sorted(set(given.labels) - known.keys()), skipped)

    @computing()
    def calibrate(
        self,
        data: Data | Iterable[ImageLike],
        labels: Labels | None = None,
        *,
        rate: float = UNKNOWN_RATE,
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
        numbers = self._require_any_known(given.labels)
        classifier = self._model.classifier.copy()
        plan = classifier.plan(len(given.images), self._reader.memory(given.images, training=False))
        task, skipped = self._readable(given, progress)
        classes = [numbers.get(name) for name in task.labels]
        if (taught := len(classes) - classes.count(None)) < (needed := math.ceil(1 / rate)):
            raise EverlearnError(
                f"A rate of {rate:g} needs {needed} images of known classes, and there are "
                f"{taught}. Add images, or raise the rate."
            )
        views = partial(self._reader.plain_views, task.images)
        report = recalibrate(classifier, plan, views, classes, float(rate), progress)
        self._model = self._model.changed("calibrating", self._model.card, classifier)
        return replace(report, skipped=skipped)

    @computing()
    def forget(self, classes: str | int | Labels = (), *, purge: bool = False) -> None:
        """Remove a class, or several. `purge` also drops the copy that `undo` would go back to."""
        given = [classes] if isinstance(classes, str | Integral) else classes
        require(isinstance(given, Iterable), f"Give a class's name, or a list, not {classes!r}.")
        gone = {self._known_name(name) for name in cast(Labels, given)}
        require(bool(gone) or purge, "Name at least one class to forget.")
        if gone:
            kept = {
                name: at for at, name in enumerate(self._model.card.classes) if name not in gone
            }
            classifier = self._model.classifier.copy()
            classifier.network.keep(list(kept.values()))
            card = self._model.card.with_names({name: name for name in kept})
            self._model = self._model.changed(
                f"forgetting {', '.join(sorted(gone))}", card, classifier
            )
        if purge:
            self._model = replace(self._model, undo=None)

    def rename(self, old: str | int, new: str | int) -> None:
        """Give a class another name."""
        old, new = self._known_name(old), class_name(new)
        if new in self._model.card.classes:
            raise EverlearnError(f"There is already a class {new!r}. Choose another name.")
        card = self._model.card.with_names(
            {name: name for name in self._model.card.classes} | {old: new}
        )
        self._model = self._model.changed(f"renaming {old} to {new}", card, self._model.classifier)

    @computing()
    def undo(self) -> str:
        """Take back the last `learn`, `forget`, `rename` or `calibrate`, and say what it was."""
        if (undo := self._model.undo) is None:
            raise EverlearnError("There is nothing to undo: only the last change is kept, once.")
        self._model = self._model.undone(undo)
        return undo.record.change

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model, without a frozen backbone. The old file stays until the new is whole."""
        self._model.write(Path(path))

    @property
    def _reader(self) -> Reader:
        model = self._model
        threads = model.classifier.engine.decoding_threads
        return Reader(model.recipe.images, model.card.preprocessing.size, threads)

    def _new_among(self, labels: Sequence[str]) -> list[str]:
        known = set(self._model.card.classes)
        return [name for name in dict.fromkeys(labels) if name not in known]

    def _trainer(self, recipe: Recipe, labels: Sequence[str], key: Key) -> Teacher:
        known = self._model.card.classes
        numbers = {name: number for number, name in enumerate(known + self._new_among(labels))}
        task = Task(key, [numbers[name] for name in labels], len(known))
        return teacher_for(recipe, self._model.classifier, task)

    def _readable(self, given: Labelled, progress: OnProgress) -> tuple[Labelled, list[Skipped]]:
        """Decode everything once: only that shows which files are whole."""
        skipped: dict[int, Skipped] = {}
        for done, _ in enumerate(self._reader.test_views(given.images, skipped), 1):
            progress("checking images", done + len(skipped), len(given.images))
        if len(skipped) == len(given.images):
            raise _nothing_readable(list(skipped.values()))
        for each in skipped.values():
            log.warning("Skipped %s: %s.", each.path or "an image", each.reason)
        kept = [place for place in range(len(given.images)) if place not in skipped]
        task = Labelled([given.images[at] for at in kept], [given.labels[at] for at in kept])
        return task, list(skipped.values())

    @computing()
    def _predict(self, images: Sequence[Source], progress: OnProgress) -> list[Prediction]:
        if not images:
            return []
        plan = self._model.classifier.plan(len(images), self._reader.memory(images, training=False))
        skipped: dict[int, Skipped] = {}
        answers: deque[Answer] = deque()
        for answer in self._model.classifier.best(plan, self._reader.test_views(images, skipped)):
            answers.append(answer)
            progress("predicting", len(answers) + len(skipped), len(images))

        def prediction(place: int, path: str | None) -> Prediction:
            if place in skipped:
                return Prediction(path, None, None, error=skipped[place].reason)
            number, score, unknown = answers.popleft()
            return Prediction(path, self._model.card.classes[number], score, unknown)

        return [prediction(place, path_of(image)) for place, image in enumerate(images)]

    def _require_taught(self) -> None:
        if not self._model.card.classes:
            raise EverlearnError("This model knows no classes yet. Call `learn` first.")

    def _require_any_known(self, labels: Sequence[str]) -> dict[str, int]:
        """The numbers of the known classes, which must include one of these."""
        self._require_taught()
        numbers = {name: number for number, name in enumerate(self._model.card.classes)}
        if numbers.keys().isdisjoint(labels):
            raise EverlearnError(
                f"The model knows none of these classes: it has {self.classes[0]!r} and the like, "
                f"and the data has {labels[0]!r}. Use the names that it was taught."
            )
        return numbers

    def _known_name(self, label: object) -> str:
        name = class_name(label)
        if name not in self._model.card.classes:
            close = get_close_matches(name, self._model.card.classes, n=1)
            advice = f"Did you mean {close[0]!r}?" if close else "`everlearn info` lists them."
            raise EverlearnError(f"The model has no class {name!r}. {advice}")
        return name


def _warn_of(confusable: Sequence[Confusion]) -> None:
    for each in confusable[:MOST_WARNINGS]:
        log.warning(
            "%r is hard to tell from %r, which %d of its images (%.0f%%) passed for.",
            *(each.label, each.taken_for, each.images, 100 * each.share),
        )
    if len(confusable) > MOST_WARNINGS:
        log.warning("So are %d more pairs, listed in the report.", len(confusable) - MOST_WARNINGS)


def _nothing_readable(skipped: Sequence[Skipped]) -> EverlearnError:
    first = skipped[0]
    return EverlearnError(
        f"There are no images that can be read among {len(skipped)} file(s); "
        f"{first.path or 'the first'}: {first.reason}. Check the data."
    )
