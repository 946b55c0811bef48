"""Adding a method from outside the package."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from everlearn.errors import needing, require
from everlearn.recipes.catalogue import METHODS, CatalogueEntry, recipe_of
from everlearn.recipes.parts import CrossEntropy, PoolKind, PromptKind, SomePatches
from everlearn.recipes.settings import Value, configured, kinds_of, settings_of

with needing("train", "Adding a method"):
    from everlearn.train.losses import Objective
    from everlearn.train.prompts import Prompts

__all__ = [
    "CrossEntropy",
    "Objective",
    "PoolKind",
    "PromptKind",
    "Prompts",
    "SomePatches",
    "add_method",
]


def add_method(
    name: str,
    summary: str,
    *,
    like: str,
    settings: Mapping[str, Value] | None = None,
    prompts: PromptKind | None = None,
    tokens: SomePatches | None = None,
    loss: CrossEntropy | None = None,
) -> None:
    """Add the method `like`, with the parts given in place of its own, under a new name."""
    require(name not in METHODS, f"There is already a method {name!r}. Choose another name.")
    given: dict[str, Any] = {"prompts": prompts, "tokens": tokens, "loss": loss}
    parts = {slot: part for slot, part in given.items() if part is not None}
    for slot, part in parts.items():
        require(
            kinds_of(slot).get(part.name, type(part)) is type(part),
            f"There is already {slot}={part.name}. Give {type(part).__name__} a `name` of its own.",
        )
    recipe = configured(replace(recipe_of(like), **parts), settings or {})
    for setting, value in settings_of(recipe).items():
        require(
            isinstance(value, Value),
            f"A model file cannot hold {setting}={value!r}. Make it a number, a bool or text.",
        )
    caller = inspect.stack(0)[1].frame.f_globals.get("__name__", __name__)
    METHODS[name] = CatalogueEntry(summary, recipe, caller)
