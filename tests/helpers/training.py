"""A method's torch encoder without a learner, and tensors to give it."""

import copy

import torch

from everlearn.encoders.config import HALVES
from everlearn.methods.backbone import choose_device
from everlearn.recipes.catalogue import recipe_of
from everlearn.recipes.combinations import check_combination
from everlearn.recipes.settings import configured
from everlearn.runtime.runtime import Runtime
from everlearn.train.encoder import TorchEncoder
from everlearn.train.engine import Engine


def encoder_of(method, vit, settings=None, device="cpu"):
    """A recipe, and its torch encoder before any task."""
    recipe = configured(recipe_of(method), settings or {})
    check_combination(recipe, vit.shape.depth)
    engine = Engine(Runtime.of(choose_device(device)))
    vit = engine.fastest(copy.deepcopy(vit), trains=recipe.training.backbone)
    return recipe, TorchEncoder.build(recipe, vit, normalisation=HALVES, engine=engine)


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))
