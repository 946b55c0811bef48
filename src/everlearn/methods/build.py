"""From a model's card and arrays to the method that runs them."""

from everlearn.methods.backbone import Backbone
from everlearn.methods.base import Classifier, Method
from everlearn.methods.frozen import Frozen
from everlearn.methods.trial import OnTrial, Trial
from everlearn.model.card import Card
from everlearn.model.model import HASHES, Arrays
from everlearn.recipes.combinations import check_combination
from everlearn.recipes.parts import Projection, Shared, Statistics
from everlearn.recipes.recipe import Recipe
from everlearn.stats.head import PREFIXES, StatisticsHead


def build_method(card: Card, recipe: Recipe, arrays: Arrays | None, backbone: Backbone) -> Method:
    """With no arrays, before any task. Raises ValueError or KeyError if they do not fit."""
    check_combination(recipe, backbone.shape.depth)
    if recipe.is_frozen:
        method = _frozen(card, recipe, arrays, backbone)
    else:
        method = _on_torch(card, recipe, arrays, backbone)
    if arrays is not None and (odd := arrays.keys() - method.arrays().keys() - {HASHES}):
        raise ValueError(f"tensor {min(odd)} is unexpected")
    return method


def _frozen(card: Card, recipe: Recipe, arrays: Arrays | None, backbone: Backbone) -> Method:
    head, prompts, shape = (
        _statistics(card, recipe, arrays, backbone),
        recipe.prompts,
        backbone.shape,
    )
    on_trial = arrays is not None and PREFIXES in arrays
    if not isinstance(prompts, Shared) or (card.tasks and not on_trial):
        return Frozen(Classifier(backbone.frozen_encoder(recipe), head))
    may_train = not on_trial or prompts.later_share > 0
    plain = Classifier(backbone.frozen_encoder(recipe, may_train=may_train), head)
    prefixes = (min(prompts.blocks, shape.depth), prompts.length, shape.width)
    trial = Trial.restored(plain, arrays, prefixes) if arrays and on_trial else None
    return OnTrial(plain, trial, backbone)


def _on_torch(card: Card, recipe: Recipe, arrays: Arrays | None, backbone: Backbone) -> Method:
    encoder = backbone.torch_encoder(
        recipe, None if arrays is None else (arrays, len(card.classes))
    )
    from everlearn.methods import gradient  # once that has found torch

    if isinstance(recipe.head, Statistics):
        return gradient.PromptedStatistics(encoder, _statistics(card, recipe, arrays, backbone))
    return (gradient.Solved if isinstance(recipe.head, Projection) else gradient.Trained)(encoder)


def _statistics(
    card: Card, recipe: Recipe, arrays: Arrays | None, backbone: Backbone
) -> StatisticsHead:
    assert isinstance(recipe.head, Statistics)
    head = StatisticsHead.empty(recipe.head, card.pools, backbone.shape.width)
    return head if arrays is None else head.restored(arrays, len(card.classes))
