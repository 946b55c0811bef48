"""The one public object."""

import logging
import os
import time
from collections import Counter, deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path

from everlearn.backbone.config import NONE, Config, Normalisation
from everlearn.backbone.load import Backbone, load_backbone, reload_backbone
from everlearn.backbone.locate import DEFAULT_BACKBONE
from everlearn.engine.engine import Engine, computing
from everlearn.errors import EverlearnError, SettingError, whole_number
from everlearn.images.decode import ImageLike, Source, path_of
from everlearn.images.find import Data, Labelled, Labels, find_images, find_labelled
from everlearn.images.reader import Reader
from everlearn.keyed import Key
from everlearn.meters.memory import peak_bytes
from everlearn.methods.classifier import Classifier
from everlearn.methods.recipe import DEFAULT_METHOD, Recipe, recipe_of
from everlearn.methods.settings import Value, configured, settings_of
from everlearn.methods.training import Trainer
from everlearn.results import Evaluation, OnProgress, Prediction, Skipped, TaskReport, no_progress
from everlearn.store.model_file import (
    BackboneRecord,
    Card,
    Preprocessing,
    TaskRecord,
    damaged,
    read_model,
    write_model,
)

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
        card, arrays = read_model(Path(path))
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
        trainer.run(plans, task.images, self._reader, progress)
        seconds = time.perf_counter() - start

        now = datetime.now(timezone.utc).isoformat(timespec="seconds")
        record = TaskRecord(now, dict(Counter(task.labels)), recipe.training.epochs, seed, seconds)
        card, new_classes = self._card, self._new_among(task.labels)
        card = replace(card, classes=card.classes + new_classes, history=[*card.history, record])
        self._card, self._classifier = card, trainer.classifier
        peak = peak_bytes(self._classifier.engine.device)
        return TaskReport(key.task, len(task.images), new_classes, skipped, seconds, peak)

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
        self._require_taught()
        given = find_labelled(data, labels)
        known = set(self._card.classes)
        taught = [pair for pair in zip(*given, strict=True) if pair[1] in known]
        if not taught:
            raise EverlearnError(
                f"The model knows none of these classes: it has {self._card.classes[0]!r} and the "
                f"like, and the data has {given.labels[0]!r}. Use the names that it was taught."
            )
        predictions = self._predict([image for image, _ in taught], progress)
        pairs = zip(taught, predictions, strict=True)
        answers = [(truth, each.label) for (_, truth), each in pairs if each.label is not None]
        skipped = [Skipped(each.path, each.error) for each in predictions if each.error]
        if not answers:
            raise _nothing_readable(skipped)
        return Evaluation.of(answers, sorted(set(given.labels) - known), skipped)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model, without the backbone's weights. The old file stays until it is whole."""
        write_model(Path(path), self._card, self._classifier.network.arrays())

    def _assemble(self, card: Card, recipe: Recipe, backbone: Backbone, engine: Engine) -> None:
        self._card, self._recipe = card, recipe
        self._reader = Reader(recipe.images, card.preprocessing.size, engine.decoding_threads)
        self._classifier = Classifier.untaught(recipe, backbone.vit, backbone.normalisation, engine)

    def _new_among(self, labels: Sequence[str]) -> list[str]:
        known = set(self._card.classes)
        return [name for name in dict.fromkeys(labels) if name not in known]

    def _trainer(self, recipe: Recipe, labels: Sequence[str], key: Key) -> Trainer:
        recipe.head.check_task(list(dict.fromkeys(labels)))
        new_classes = self._new_among(labels)
        numbers = {name: number for number, name in enumerate(self._card.classes + new_classes)}
        classifier = self._classifier.grown(len(new_classes), key)
        return Trainer(recipe, classifier, [numbers[name] for name in labels], key)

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
        answers: deque[tuple[int, float]] = deque()
        for answer in self._classifier.best(plan, self._reader.test_views(images, skipped)):
            answers.append(answer)
            progress("predicting", len(answers) + len(skipped), len(images))

        def prediction(place: int, path: str | None) -> Prediction:
            if place in skipped:
                return Prediction(path, None, None, error=skipped[place].reason)
            number, score = answers.popleft()
            return Prediction(path, self._card.classes[number], score)

        return [prediction(place, path_of(image)) for place, image in enumerate(images)]

    def _require_taught(self) -> None:
        if not self._card.classes:
            raise EverlearnError("This model knows no classes yet. Call `learn` first.")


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
