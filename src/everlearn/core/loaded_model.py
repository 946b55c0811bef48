"""A model with its backbone loaded, ready to answer. Like the model, it never changes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from everlearn.encoders.config import NONE
from everlearn.encoders.locate import DEFAULT_BACKBONE
from everlearn.encoders.weights import (
    Weights,
    load_weights,
    random_weights,
    reload_weights,
    stored_weights,
)
from everlearn.errors import EverlearnError
from everlearn.images.reader import Reader
from everlearn.images.sources import ImageSource
from everlearn.images.views import Region, RegionLike, parse_region
from everlearn.methods.backbone import Backbone
from everlearn.methods.base import Method
from everlearn.methods.build import build_method
from everlearn.model import changes
from everlearn.model.arrays import Floats
from everlearn.model.card import Card, Preprocessing
from everlearn.model.file_format import read_model
from everlearn.model.model import Model
from everlearn.model.snapshot import damaged_undo
from everlearn.model.tensor_file import damaged
from everlearn.recipes.catalogue import DEFAULT_METHOD, recipe_of
from everlearn.recipes.combinations import check_added_loss
from everlearn.recipes.parts import Statistics
from everlearn.recipes.recipe import Recipe
from everlearn.recipes.settings import Value, configured, recipe_in, settings_of
from everlearn.results import Answers, Skipped
from everlearn.runtime.runtime import FULL, Runtime, computing
from everlearn.stats.fitting import as_read, with_fitted_heads


@dataclass(frozen=True)
class LoadedModel:
    """A `Model`, with the backbone and the method that run it."""

    model: Model
    recipe: Recipe
    method: Method
    backbone: Backbone
    region: Region | None = None
    """The region that one call looks at, in place of the model's own."""

    @classmethod
    @computing()
    def new(
        cls,
        runtime: Runtime,
        *,
        backbone: str | None = None,
        method: str | None = None,
        size: int | None = None,
        settings: Mapping[str, Value] | None = None,
        region: RegionLike | None = None,
        random: bool = False,
    ) -> "LoadedModel":
        """A model that has learned nothing. With `random`, its backbone's weights are made up."""
        backbone = DEFAULT_BACKBONE if backbone is None else backbone
        method = DEFAULT_METHOD if method is None else method
        recipe = configured(recipe_of(method), settings or {})
        check_added_loss(recipe)
        weights = _weights_for(recipe, backbone, size, random=random)
        card = Card(
            method=method,
            settings=settings_of(recipe),
            backbone=weights.record,
            preprocessing=Preprocessing(
                size=weights.shape.size,
                mean=weights.normalisation.mean,
                std=weights.normalisation.std,
                range=recipe.images.given_range,
                region=parse_region(region),
            ),
            pools=weights.shape.pools,
            precision="float32" if runtime.asked_precision == FULL else "auto",
        )
        on_device = Backbone.of(weights, runtime, card)
        built = build_method(Model(card, {}), recipe, on_device, is_new=True)
        if on_device.other:
            card = replace(card, query_sha256=on_device.other.sha256)
        return cls(Model(card.with_first_version(), built.arrays()), recipe, built, on_device)

    @classmethod
    @computing()
    def of(
        cls, model: Model, runtime: Runtime, *, path: Path, backbone: str | None = None
    ) -> "LoadedModel":
        """A model that was read from `path`. `backbone` is where its weights are, if they moved."""
        card = model.card
        recipe = recipe_in(card)
        try:
            model = as_read(model)
            if recipe.training.backbone:
                weights = stored_weights(card, model.arrays)
            else:
                weights = reload_weights(card, backbone)
            on_device = Backbone.of(weights, runtime, card)
            model = model.with_backbone(weights.record)
            method = build_method(model, recipe, on_device)
        except (ValueError, KeyError) as error:
            raise damaged(path, error) from error
        if on_device.other and on_device.other.sha256 != card.query_sha256:
            raise EverlearnError(
                f"{recipe.query} has other weights than when this model took its queries from it. "
                "Put the original weights back."
            )
        return cls(model, recipe, method, on_device)

    @property
    def card(self) -> Card:
        return self.model.card

    @cached_property
    def classes(self) -> list[str]:
        return self.card.classes

    @property
    def version(self) -> str:
        return self.card.version

    @property
    def runtime(self) -> Runtime:
        return self.backbone.runtime

    @property
    def reader(self) -> Reader:
        """What decodes images as this model sees them."""
        images = self.card.preprocessing
        memory = self.runtime.memory
        return Reader(
            views=self.recipe.images,
            size=images.size,
            threads=self.runtime.decoding_threads,
            levels=images.range,
            region=self.region or images.region,
            require_room=None if memory.cap is None else memory.require_room,
        )

    def loaded(self) -> "LoadedModel":
        """Itself. An `UnloadedModel` has this too, so a `Draft` need not tell the two apart."""
        return self

    def within(self, region: RegionLike | None) -> "LoadedModel":
        return self if region is None else replace(self, region=parse_region(region))

    def answers(
        self, images: Sequence[ImageSource], skipped: dict[int, Skipped]
    ) -> Iterator[Answers]:
        return map(self.method.classifier.head.answer, self.tokens(images, skipped))

    def features(
        self, images: Sequence[ImageSource], skipped: dict[int, Skipped]
    ) -> Iterator[Floats]:
        return map(self.method.classifier.head.read, self.tokens(images, skipped))

    def tokens(
        self, images: Sequence[ImageSource], skipped: dict[int, Skipped]
    ) -> Iterator[Floats]:
        classifier = self.method.classifier
        reader = self.reader
        plan = classifier.plan(len(images), reader.memory(images, training=False))
        return classifier.encoder.encode(plan, reader.test_views(images, skipped))

    @computing()
    def changed_to(self, model: Model) -> "LoadedModel":
        """Another model on this backbone. It is built as a file's is, so a saved one opens."""
        try:
            return self._with(model)
        except (ValueError, KeyError) as error:
            raise EverlearnError(
                f"The model would not open after this change ({error}), so nothing was changed. "
                "Check the backbone's weights, and the parts of any added method."
            ) from error

    @computing()
    def forgetting(self, classes: object) -> "LoadedModel":
        return self.changed_to(changes.forgotten(self.model, classes, self.method.keep))

    @computing()
    def undone(self) -> "LoadedModel":
        try:
            return self._with(changes.undone(self.model))
        except (ValueError, KeyError) as error:
            raise damaged_undo(error) from error

    @computing()
    def reopened(self, path: Path, backbone: str | None = None) -> "LoadedModel":
        """What the file now holds. The backbone is shared, unless that is another kind of model."""
        model = read_model(path)
        if model.card.design() != self.card.design():
            return LoadedModel.of(model, self.runtime, path=path, backbone=backbone)
        try:
            return self._with(model.with_backbone(self.card.backbone))
        except (ValueError, KeyError) as error:
            raise damaged(path, error) from error

    def _with(self, model: Model) -> "LoadedModel":
        model = with_fitted_heads(model)
        recipe = recipe_in(model.card)
        return LoadedModel(model, recipe, build_method(model, recipe, self.backbone), self.backbone)


def _weights_for(recipe: Recipe, backbone: str, size: int | None, *, random: bool) -> Weights:
    """A new model's weights, with the normalisation and the features that its recipe asks for."""
    if random:
        weights = random_weights(backbone, size)
    else:
        weights = load_weights(backbone, size, trains=recipe.training.backbone)
    if recipe.images.normalisation == "none":
        weights = replace(weights, normalisation=NONE)
    if not (isinstance(recipe.head, Statistics) and recipe.head.features == "joined"):
        weights = replace(weights, shape=replace(weights.shape, pools=()))
    return weights
