"""From a model's card and arrays to the method that runs them."""

from everlearn.methods.backbone import Backbone
from everlearn.methods.base import Classifier, Method
from everlearn.methods.frozen import PLAIN, Frozen
from everlearn.methods.trial import on_trial_or_frozen
from everlearn.model.card import Card
from everlearn.model.model import HASHES, Arrays
from everlearn.recipes.combinations import check_combination
from everlearn.recipes.parts import Projection, Shared, Statistics
from everlearn.recipes.recipe import Recipe
from everlearn.stats.head import StatisticsHead


def build_method(card: Card, recipe: Recipe, arrays: Arrays | None, backbone: Backbone) -> Method:
    """A new model has no arrays. Raises ValueError or KeyError if the arrays do not fit."""
    check_combination(recipe, backbone.depth)
    if recipe.is_frozen:
        method = _frozen(card, recipe, arrays, backbone)
    else:
        method = _on_torch(card, recipe, arrays, backbone)
    unexpected = set(arrays or ()) - method.arrays().keys() - {HASHES}
    if unexpected:
        raise ValueError(f"tensor {min(unexpected)} is unexpected")
    return method


def _frozen(card: Card, recipe: Recipe, arrays: Arrays | None, backbone: Backbone) -> Method:
    head = _statistics(card, recipe, arrays, backbone)
    if isinstance(recipe.prompts, Shared):
        return on_trial_or_frozen(head, recipe, arrays or {}, backbone, tasks=card.tasks)
    return Frozen(Classifier(backbone.frozen_encoder(recipe), head, PLAIN))


def _on_torch(card: Card, recipe: Recipe, arrays: Arrays | None, backbone: Backbone) -> Method:
    encoder = backbone.torch_encoder(
        recipe, None if arrays is None else (arrays, len(card.classes))
    )
    from everlearn.methods import gradient  # only now, as the backbone explains a missing torch

    if isinstance(recipe.head, Statistics):
        return gradient.PromptedStatistics(encoder, _statistics(card, recipe, arrays, backbone))
    if isinstance(recipe.head, Projection):
        return gradient.Solved(encoder)
    return gradient.Trained(encoder)


def _statistics(
    card: Card, recipe: Recipe, arrays: Arrays | None, backbone: Backbone
) -> StatisticsHead:
    assert isinstance(recipe.head, Statistics)
    head = StatisticsHead.empty(recipe.head, card.pools, backbone.width)
    return head if arrays is None else head.restored(arrays, len(card.classes))
