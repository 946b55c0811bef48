"""Putting a model together, anew or from a file: its card, its recipe and its classifier."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from everlearn.backbone.config import NONE, Config, Normalisation
from everlearn.backbone.load import Backbone, load_backbone, reload_backbone, stored_backbone
from everlearn.backbone.vit import ViT
from everlearn.engine.engine import Engine, computing
from everlearn.engine.frugal import is_finite
from everlearn.errors import NOT_FINITE, EverlearnError, SettingError
from everlearn.images.reader import Reader
from everlearn.images.sources import Source
from everlearn.methods.catalogue import recipe_of
from everlearn.methods.recipe import Recipe
from everlearn.methods.settings import Value, configured, settings_of
from everlearn.methods.teachers import untaught
from everlearn.network.classifier import Classifier
from everlearn.network.network import Network
from everlearn.results import Answer, Skipped
from everlearn.store.card import BackboneRecord, Card, Preprocessing
from everlearn.store.model_file import Stored
from everlearn.store.sealed import Arrays, damaged
from everlearn.store.undo import Undo


@dataclass(frozen=True)
class Model:
    card: Card
    recipe: Recipe
    classifier: Classifier
    undo: Undo | None = None

    @classmethod
    def new(
        cls,
        backbone: str,
        method: str,
        size: int | None,
        settings: Mapping[str, Value],
        engine: Engine,
    ) -> "Model":
        recipe = configured(recipe_of(method), settings)
        loaded = load_backbone(backbone, size, trains=recipe.training.backbone)
        scaling = NONE if recipe.images.normalisation == "none" else loaded.normalisation
        classifier = untaught(recipe, loaded.vit, scaling, engine)
        images, other = (
            Preprocessing(loaded.vit.shape.size, **vars(scaling), range=recipe.images.given_range),
            classifier.network.other,
        )
        query_sha256 = other.sha256 if other else None
        card = Card(method, settings_of(recipe), _record(loaded), images, [], [], query_sha256)
        return cls(card, recipe, classifier)

    @classmethod
    def of(cls, stored: Stored, path: Path, backbone: str | None, engine: Engine) -> "Model":
        card, arrays, undo, _ = stored
        recipe = stored_recipe(path, card)
        try:
            name = card.backbone.name if backbone is None else backbone
            loaded = _recorded_backbone(name, card, recipe, arrays)
            # Tried without memory first, so that settings take no more of it than the file has.
            _require_shapes(card, recipe, loaded.vit, arrays)
            classifier = untaught(recipe, loaded.vit, loaded.normalisation, engine)
            classifier.network.restore(arrays, len(card.classes))
        except (ValueError, KeyError) as error:
            raise damaged(path, error) from error
        if (other := classifier.network.other) and other.sha256 != card.query_sha256:
            raise EverlearnError(
                f"{recipe.query} has other weights than when this model took its queries from it. "
                "Put the original weights back."
            )
        engine.loaded()
        return cls(replace(card, backbone=_record(loaded)), recipe, classifier, undo)

    @property
    def reader(self) -> Reader:
        threads = self.classifier.engine.decoding_threads
        images = self.card.preprocessing
        return Reader(self.recipe.images, images.size, threads, images.range)

    @property
    def classes(self) -> list[str]:
        return self.card.classes

    @computing()
    def answer(
        self, images: Sequence[Source], skipped: dict[int, Skipped], take: Callable[[Answer], None]
    ) -> None:
        plan = self.classifier.plan(len(images), self.reader.memory(images, training=False))
        for answer in self.classifier.best(plan, self.reader.test_views(images, skipped)):
            take(answer)

    def stored(self) -> Stored:
        """Raises if the file would not open, as it may be about to replace one that does."""
        arrays = self.classifier.network.arrays()
        try:
            _require_shapes(self.card, self.recipe, self.classifier.vit, arrays)
        except ValueError as error:
            raise EverlearnError(
                f"This model would not open again ({error}), so nothing was saved. Check the parts "
                "of any added method."
            ) from error
        return Stored(self.card, arrays, self.undo)

    def changed(self, change: str, card: Card, classifier: Classifier) -> "Model":
        """The model after a change, able to take it back."""
        if not all(map(is_finite, classifier.network.state_dict().values())):
            raise EverlearnError(NOT_FINITE)
        before, after = self.classifier.network.arrays(), classifier.network.arrays()
        undo = Undo.of(change, self.card, before, after)
        classifier.previous = None
        return Model(card, self.recipe, classifier, undo)

    def undone(self, undo: Undo) -> "Model":
        card = replace(undo.record.card, backbone=self.card.backbone)  # which may have moved
        try:
            return self._refilled(card, undo.arrays(self.classifier.network.arrays()))
        except ValueError as error:
            raise EverlearnError(
                f"The undo copy is damaged ({error}). `forget --purge` drops it."
            ) from error

    def reread(self, stored: Stored, path: Path, backbone: str | None) -> "Model":
        """Without loading the backbone again, unless the file is of another kind of model."""
        card, arrays, undo, _ = stored
        now = self.card
        here = replace(card.backbone, name=now.backbone.name, revision=now.backbone.revision)
        card = replace(card, backbone=here)
        images = replace(card.preprocessing, range=now.preprocessing.range)
        if replace(card, classes=now.classes, history=now.history, preprocessing=images) != now:
            return Model.of(stored, path, backbone, self.classifier.engine)
        try:
            return replace(self._refilled(card, arrays), undo=undo)
        except ValueError as error:
            raise damaged(path, error) from error

    def _refilled(self, card: Card, arrays: Arrays) -> "Model":
        now, trains_vit = self.classifier, self.recipe.training.backbone
        vit = ViT.unfilled(now.vit.shape) if trains_vit else now.vit
        network = Network(self.recipe, vit, trains_vit=trains_vit, other=now.network.other)
        network.to(now.engine.device).restore(arrays, len(card.classes))
        return Model(card, self.recipe, now.with_network(network))


def stored_recipe(path: Path, card: Card) -> Recipe:
    try:
        return configured(recipe_of(card.method), card.settings)
    except SettingError as error:
        raise EverlearnError(
            f"{path} needs a newer everlearn, or the package that added its method. {error}"
        ) from error


def _require_shapes(card: Card, recipe: Recipe, vit: ViT, arrays: Arrays) -> None:
    with torch.device("meta"):
        blank = Network(recipe, vit, trains_vit=recipe.training.backbone)
    blank.require_shapes(arrays, len(card.classes))


def _record(backbone: Backbone) -> BackboneRecord:
    shape = backbone.vit.shape
    return BackboneRecord(
        name=backbone.name,
        sha256=backbone.sha256,
        heads=shape.heads,
        depth=shape.depth,
        eps=shape.eps,
        antialias=backbone.antialias,
        revision=backbone.revision,
    )


def _recorded_backbone(name: str, card: Card, recipe: Recipe, arrays: Arrays) -> Backbone:
    was, images = card.backbone, card.preprocessing
    config = Config(
        was.heads, was.depth, was.eps, was.antialias, Normalisation(images.mean, images.std)
    )
    if not recipe.training.backbone:
        revision = was.revision if name == was.name else None
        return reload_backbone(name, revision, was.sha256, config, images.size)
    shapes = {
        each.removeprefix("backbone."): array.shape
        for each, array in arrays.items()
        if each.startswith("backbone.")
    }
    return stored_backbone(was.name, was.sha256, config, images.size, shapes)
