"""A recipe as flat settings: `tokens` names a kind of part, and `tokens.drop` one of its fields."""

import math
import os
from collections.abc import Mapping
from dataclasses import asdict, fields, replace
from typing import Any, get_args, get_type_hints

import msgspec
import numpy as np

from everlearn.errors import EverlearnError, SettingError, require
from everlearn.model.card import Card
from everlearn.recipes.catalogue import METHODS, all_methods, recipe_of
from everlearn.recipes.parts import NetworkName, Shared, TopK, lasting_name
from everlearn.recipes.recipe import Recipe

Value = bool | int | float | str

CHOSEN = ("prompts", "tokens", "head", "replay", "loss", "optimiser")
"""The slots of a recipe that have several kinds of part."""
UNUSED: dict[str, list[Any]] = {"prompts": [Shared()], "tokens": [TopK()]}


def kinds_of(slot: str) -> dict[str, Any]:
    """Those that any method uses, and those that only a setting chooses."""
    parts = [getattr(method.recipe, slot) for method in METHODS.values()]
    return {part.name: type(part) for part in [*parts, *UNUSED.get(slot, [])]}


def settings_of(recipe: Recipe) -> dict[str, Value]:
    settings = {}
    for slot in fields(recipe):
        part = getattr(recipe, slot.name)
        if slot.name in CHOSEN:
            settings[slot.name] = part.name
        settings |= {f"{slot.name}.{field}": value for field, value in asdict(part).items()}
    return settings


def configured(recipe: Recipe, settings: Mapping[str, Value]) -> Recipe:
    """The recipe with these settings changed. Values may be text, as on the command line."""
    # Kinds go first, since they decide which fields there are.
    for name in sorted(settings, key=lambda name: name not in CHOSEN):
        known = settings_of(recipe)
        shared = name.removeprefix("prompts.") in asdict(Shared()) and known["prompts"] == "none"
        advice = "Set prompts=shared too" if shared else f"There are: {', '.join(known)}"
        require(name in known, f"There is no setting {name!r} here. {advice}.")
        slot, _, field = name.partition(".")
        part = getattr(recipe, slot)
        if field:
            annotation = get_type_hints(type(part), include_extras=True)[field]
            part = replace(part, **{field: _checked(name, settings[name], annotation)})
        elif settings[name] != part.name:
            part = _kind(slot, str(settings[name]))()
        recipe = replace(recipe, **{slot: part})
    return recipe


def recipe_in(card: Card) -> Recipe:
    try:
        return configured(recipe_of(card.method), card.settings)
    except SettingError as error:
        raise EverlearnError(
            f"This model needs a newer everlearn, or the package that added its method. {error}"
        ) from error


def _kind(slot: str, name: str) -> Any:
    if name not in kinds_of(slot):
        all_methods()
    kinds = kinds_of(slot)
    require(name in kinds, f"{slot} cannot be {name!r}. Choose from: {', '.join(kinds)}.")
    return kinds[name]


def _checked(name: str, value: Value, annotation: Any) -> Any:
    try:
        value = value.item() if isinstance(value, np.generic) else value
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        given = _number(value) if isinstance(value, str) and annotation is not bool else value
        checked = msgspec.convert(given, annotation, strict=False)
    except msgspec.ValidationError as error:
        choices = [choice for choice in get_args(annotation) if isinstance(choice, str)]
        choices = ["true", "false"] if annotation is bool else choices
        advice = f"Choose from: {', '.join(choices)}" if choices else str(error).replace("`", "")
        raise SettingError(f"{name} cannot be {value!r}. {advice}.") from error
    require(not isinstance(checked, float) or math.isfinite(checked), f"{name} must be finite.")
    return lasting_name(checked) if annotation is NetworkName else checked


def _number(text: str) -> Value:
    """msgspec reads only JSON's numbers, and people also write .5 and 010."""
    try:
        return float(text)
    except ValueError:
        return text
