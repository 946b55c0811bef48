"""From a model to the method that runs it."""

from everlearn.methods.backbone import Backbone
from everlearn.methods.base import Classifier, Method
from everlearn.methods.frozen import PLAIN, Frozen
from everlearn.methods.trial import on_trial_or_frozen
from everlearn.model.arrays import FITTED, HEAD, Arrays, without
from everlearn.model.model import Model
from everlearn.recipes.combinations import check_combination
from everlearn.recipes.parts import Projection, Shared, Statistics
from everlearn.recipes.recipe import Recipe
from everlearn.stats.fitting import head_in
from everlearn.stats.head import HeadDesign, StatisticsHead


def build_method(
    model: Model, recipe: Recipe, backbone: Backbone, *, is_new: bool = False
) -> Method:
    """A new model has no arrays yet. Raises ValueError or KeyError if the arrays do not fit."""
    check_combination(recipe, backbone.depth)
    trained = without(model.arrays, FITTED)
    if recipe.is_frozen:
        method = _frozen(model, recipe, backbone)
    else:
        method = _on_torch(model, recipe, None if is_new else trained, backbone)
    if unexpected := trained.keys() - method.arrays().keys():
        raise ValueError(f"tensor {min(unexpected)} is unexpected")
    return method


def _frozen(model: Model, recipe: Recipe, backbone: Backbone) -> Method:
    head = _statistics(model, recipe, backbone)
    if isinstance(recipe.prompts, Shared):
        return on_trial_or_frozen(model, head, recipe, backbone)
    return Frozen(model, Classifier(backbone.frozen_encoder(recipe), head, PLAIN))


def _on_torch(model: Model, recipe: Recipe, trained: Arrays | None, backbone: Backbone) -> Method:
    stored = None if trained is None else (trained, len(model.card.images))
    encoder = backbone.torch_encoder(recipe, stored)
    from everlearn.methods import gradient  # only now, as the backbone explains a missing torch

    if isinstance(recipe.head, Statistics):
        return gradient.PromptedStatistics(model, encoder, _statistics(model, recipe, backbone))
    if isinstance(recipe.head, Projection):
        return gradient.Solved(encoder)
    return gradient.Trained(encoder)


def _statistics(model: Model, recipe: Recipe, backbone: Backbone) -> StatisticsHead:
    assert isinstance(recipe.head, Statistics)
    return head_in(model, HEAD, HeadDesign(recipe.head, model.card.pools, backbone.width))
