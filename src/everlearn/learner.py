"""The one public object."""

import logging
import os
import time
from collections import Counter, deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timezone
from difflib import get_close_matches
from numbers import Integral, Real
from pathlib import Path
from typing import cast

from everlearn.backbone.config import NONE, Config, Normalisation
from everlearn.backbone.load import Backbone, load_backbone, reload_backbone
from everlearn.backbone.locate import DEFAULT_BACKBONE
from everlearn.engine.engine import Engine, computing
from everlearn.errors import EverlearnError, SettingError, require, whole_number
from everlearn.heads.calibration import UNKNOWN_RATE
from everlearn.heads.statistics import Statistics
from everlearn.images.decode import ImageLike, Source, path_of
from everlearn.images.find import Data, Labelled, Labels, class_name, find_images, find_labelled
from everlearn.images.reader import Reader
from everlearn.keyed import Key
from everlearn.meters.memory import peak_bytes
from everlearn.methods.classifier import Answer, Classifier
from everlearn.methods.fitting import Fitter
from everlearn.methods.network import Network
from everlearn.methods.recalibration import recalibrate
from everlearn.methods.recipe import DEFAULT_METHOD, Recipe, recipe_of
from everlearn.methods.settings import Value, configured, settings_of
from everlearn.methods.training import Trainer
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
from everlearn.store.card import BackboneRecord, Card, Preprocessing, TaskRecord
from everlearn.store.model_file import damaged, read_model, write_model
from everlearn.store.undo import Undo

MOST_WARNINGS = 5

log = logging.getLogger(__name__)


class Learner:
    """An image classifier that learns new classes task by task, and keeps no images.

    `backbone` is a Hugging Face name or a local folder or file. It, `method`, `size` and
    `settings` are fixed for the model's life and saved with it. `device`, `memory` (a cap on the
    whole process, such as "900MB") and `precision` say how to run, and are not saved.
    """

    _card: Card
    _recipe: Recipe
    _reader: Reader
    _classifier: Classifier
    _undo: Undo | None = None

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
        recipe = configured(recipe_of(method), settings or {})
        engine = Engine(device, memory, precision)
        loaded = load_backbone(os.fspath(backbone), size)
        if recipe.images.normalisation == "none":
            loaded = replace(loaded, normalisation=NONE)
        preprocessing = Preprocessing(loaded.vit.shape.size, **vars(loaded.normalisation))
        card = Card(method, settings_of(recipe), _record(loaded), preprocessing, [], [])
        self._assemble(card, recipe, loaded, engine)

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
        engine = Engine(device, memory, precision)
        card, arrays, undo = read_model(Path(path))
        try:
            recipe = configured(recipe_of(card.method), card.settings)
        except SettingError as error:
            raise EverlearnError(f"{path} needs a newer everlearn. {error}") from error
        name = card.backbone.name if backbone is None else os.fspath(backbone)
        loaded = _recorded_backbone(name, card)
        learner = cls.__new__(cls)
        learner._assemble(replace(card, backbone=_record(loaded)), recipe, loaded, engine)
        try:
            learner._classifier.network.restore(arrays, len(card.classes))
        except ValueError as error:
            raise damaged(Path(path), error) from error
        learner._undo = undo
        return learner

    @property
    def classes(self) -> list[str]:
        """The known classes, in the order that they were first taught."""
        return list(self._card.classes)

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
        recipe = configured(self._recipe, {} if epochs is None else {"training.epochs": epochs})
        given = find_labelled(data, labels)
        key = Key(seed, task=len(self._card.history) + 1)

        start = time.perf_counter()
        # Planned before any image is decoded, as decoding too must stay under the cap.
        reading_bytes = self._reader.memory(given.images, training=True)
        trainer = self._trainer(recipe, given.labels, key)
        plans = trainer.plan(reading_bytes)
        task, skipped = self._readable(given, progress)
        if skipped:  # a whole class may have gone with them
            trainer = self._trainer(recipe, task.labels, key)
        found = trainer.run(plans, task.images, self._reader, progress)
        seconds = time.perf_counter() - start

        now = datetime.now(timezone.utc).isoformat(timespec="seconds")
        images = dict(Counter(task.labels))
        record = TaskRecord(now, images, found.epochs, seed, seconds, found.accuracy, found.prompts)
        card, new_classes = self._card, self._new_among(task.labels)
        card = replace(card, classes=card.classes + new_classes, history=[*card.history, record])
        self._change(f"learning task {key.task}", card, trainer.classifier)

        confusable = found.confusable(card.classes)
        _warn_of(confusable)
        return TaskReport(
            *(key.task, len(task.images), new_classes, skipped, seconds),
            peak_memory_bytes=peak_bytes(self._classifier.engine.device),
            held_out_accuracy=found.accuracy,
            held_out_images=len(found.held_out),
            confusable=confusable,
            prompts=found.prompts,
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
        if not isinstance(self._recipe.head, Statistics):
            raise EverlearnError(
                f"This {self._card.method} model cannot be calibrated: its head has no class "
                "means to compare with. Make a model with auto, or with --set head=statistics."
            )
        given = find_labelled(data, labels)
        numbers = self._require_any_known(given.labels)
        classifier = self._classifier.copy()
        plan = classifier.plan(len(given.images), self._reader.memory(given.images, training=False))
        task, skipped = self._readable(given, progress)
        self._require_any_known(task.labels)
        views = self._reader.test_views(task.images, {})
        classes = [numbers.get(name) for name in task.labels]
        report = recalibrate(classifier, plan, views, classes, float(rate), progress)
        self._change("calibrating", self._card, classifier)
        return replace(report, skipped=skipped)

    @computing()
    def forget(self, classes: str | int | Labels = (), *, purge: bool = False) -> None:
        """Remove a class, or several. `purge` also drops the copy that `undo` would go back to."""
        given = [classes] if isinstance(classes, str | Integral) else classes
        require(isinstance(given, Iterable), f"Give a class's name, or a list, not {classes!r}.")
        gone = {self._known_name(name) for name in cast(Labels, given)}
        require(bool(gone) or purge, "Name at least one class to forget.")
        if gone:
            kept = {name: at for at, name in enumerate(self._card.classes) if name not in gone}
            classifier = self._classifier.copy()
            classifier.network.keep(list(kept.values()))
            card = self._card.with_names({name: name for name in kept})
            self._change(f"forgetting {', '.join(sorted(gone))}", card, classifier)
        if purge:
            self._undo = None

    def rename(self, old: str | int, new: str | int) -> None:
        """Give a class another name."""
        old, new = self._known_name(old), class_name(new)
        if new in self._card.classes:
            raise EverlearnError(f"There is already a class {new!r}. Choose another name.")
        card = self._card.with_names({name: name for name in self._card.classes} | {old: new})
        self._change(f"renaming {old} to {new}", card, self._classifier)

    @computing()
    def undo(self) -> str:
        """Take back the last `learn`, `forget`, `rename` or `calibrate`, and say what it was."""
        if self._undo is None:
            raise EverlearnError("There is nothing to undo: only the last change is kept, once.")
        record, now = self._undo.record, self._classifier
        classifier = replace(
            now, network=Network(self._recipe, now.vit.shape).to(now.engine.device)
        )
        try:
            arrays = self._undo.arrays(now.network.arrays())
            classifier.network.restore(arrays, len(record.card.classes))
        except ValueError as error:
            raise EverlearnError(
                f"The undo copy is damaged ({error}). `forget --purge` drops it."
            ) from error
        self._card = replace(self._card, classes=record.card.classes, history=record.card.history)
        self._classifier, self._undo = classifier, None
        return record.change

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model, without the backbone's weights. The old file stays until it is whole."""
        write_model(Path(path), self._card, self._classifier.network.arrays(), self._undo)

    def _change(self, change: str, card: Card, classifier: Classifier) -> None:
        before, after = self._classifier.network.arrays(), classifier.network.arrays()
        undo = Undo.of(change, self._card, before, after)
        self._card, self._classifier, self._undo = card, classifier, undo

    def _assemble(self, card: Card, recipe: Recipe, backbone: Backbone, engine: Engine) -> None:
        self._card, self._recipe = card, recipe
        self._reader = Reader(recipe.images, card.preprocessing.size, engine.decoding_threads)
        self._classifier = Classifier.untaught(recipe, backbone.vit, backbone.normalisation, engine)

    def _new_among(self, labels: Sequence[str]) -> list[str]:
        known = set(self._card.classes)
        return [name for name in dict.fromkeys(labels) if name not in known]

    def _trainer(self, recipe: Recipe, labels: Sequence[str], key: Key) -> Trainer | Fitter:
        recipe.head.check_task(list(dict.fromkeys(labels)))
        new_classes = self._new_among(labels)
        numbers = {name: number for number, name in enumerate(self._card.classes + new_classes)}
        classifier = self._classifier.grown(len(new_classes), key)
        kind = Fitter if isinstance(recipe.head, Statistics) else Trainer
        return kind(recipe, classifier, [numbers[name] for name in labels], key)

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
        plan = self._classifier.plan(len(images), self._reader.memory(images, training=False))
        skipped: dict[int, Skipped] = {}
        answers: deque[Answer] = deque()
        for answer in self._classifier.best(plan, self._reader.test_views(images, skipped)):
            answers.append(answer)
            progress("predicting", len(answers) + len(skipped), len(images))

        def prediction(place: int, path: str | None) -> Prediction:
            if place in skipped:
                return Prediction(path, None, None, error=skipped[place].reason)
            number, score, unknown = answers.popleft()
            return Prediction(path, self._card.classes[number], score, unknown)

        return [prediction(place, path_of(image)) for place, image in enumerate(images)]

    def _require_taught(self) -> None:
        if not self._card.classes:
            raise EverlearnError("This model knows no classes yet. Call `learn` first.")

    def _require_any_known(self, labels: Sequence[str]) -> dict[str, int]:
        """The numbers of the known classes, which must include one of these."""
        self._require_taught()
        numbers = {name: number for number, name in enumerate(self._card.classes)}
        if numbers.keys().isdisjoint(labels):
            raise EverlearnError(
                f"The model knows none of these classes: it has {self._card.classes[0]!r} and the "
                f"like, and the data has {labels[0]!r}. Use the names that it was taught."
            )
        return numbers

    def _known_name(self, label: object) -> str:
        name = class_name(label)
        if name not in self._card.classes:
            close = get_close_matches(name, self._card.classes, n=1)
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


def _record(backbone: Backbone) -> BackboneRecord:
    shape = backbone.vit.shape
    return BackboneRecord(
        backbone.name, backbone.sha256, shape.heads, shape.depth, shape.eps, backbone.antialias
    )


def _recorded_backbone(name: str, card: Card) -> Backbone:
    was, images = card.backbone, card.preprocessing
    config = Config(
        was.heads, was.depth, was.eps, was.antialias, Normalisation(images.mean, images.std)
    )
    return reload_backbone(name, was.sha256, config, images.size)


def _nothing_readable(skipped: Sequence[Skipped]) -> EverlearnError:
    first = skipped[0]
    return EverlearnError(
        f"There are no images that can be read among {len(skipped)} file(s); "
        f"{first.path or 'the first'}: {first.reason}. Check the data."
    )
