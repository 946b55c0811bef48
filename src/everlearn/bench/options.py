"""What decides a run. An experiment file's keys, and the command's options, take these names."""

from collections.abc import Iterable
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from everlearn.bench.digests import digest
from everlearn.errors import require
from everlearn.recipes.catalogue import DEFAULT_METHOD, recipe_of
from everlearn.recipes.recipe import Recipe
from everlearn.recipes.settings import CHOSEN, Value, configured, settings_of
from everlearn.runtime.random import LARGEST_SEED

Count = Annotated[int, Meta(ge=1)]
Seed = Annotated[int, Meta(ge=0, le=LARGEST_SEED)]


class Protocol(Struct, frozen=True):
    """How a data set becomes tasks."""

    data: str = ""
    copy: str | None = None
    encoding: str | None = None
    by: Literal["class", "domain"] = "class"
    tasks: Count | None = None
    classes: Count | None = None
    images: Count | None = None
    test_images: Count | None = None
    validation: bool = False
    final_only: bool = False
    shuffle: bool = False
    stop_after: Count | None = None


class Run(Struct, frozen=True):
    protocol: Protocol
    seed: int
    settings: dict[str, Value]
    """All of them, so that two ways to ask for one run come to the same."""
    method: str = DEFAULT_METHOD
    backbone: str | None = None
    size: Count | None = None
    memory: str | None = None
    precision: str = "auto"
    device: str = "auto"
    strict: bool = False
    probes: tuple[Literal["drift", "batch-latency"], ...] = ()

    @property
    def id(self) -> str:
        protocol = replace(self.protocol, copy=None, encoding=None)
        return digest(msgspec.to_builtins(replace(self, protocol=protocol, strict=False)))

    @property
    def recipe(self) -> Recipe:
        return configured(recipe_of(self.method), self.settings)


def settings_for(method: str, pairs: Iterable[str]) -> tuple[dict[str, Value], set[str]]:
    """All the method's settings, and which of the `[METHOD:]NAME=VALUE` pairs it took.

    One for a setting that the method lacks is passed over, so that one command can compare many.
    """
    recipe, asked = recipe_of(method), []
    for pair in pairs:
        key, equals, value = (part.strip() for part in pair.partition("="))
        require(bool(equals), f"A setting is NAME=VALUE or METHOD:NAME=VALUE, not {pair!r}.")
        only, _, name = key.rpartition(":")
        if only in ("", method):
            asked.append((pair, name, value))
        else:
            recipe_of(only)  # a misspelt one is an error
    recipe = configured(recipe, {name: value for _, name, value in asked if name in CHOSEN})
    taken = [each for each in asked if each[1] in settings_of(recipe)]
    recipe = configured(recipe, {name: value for _, name, value in taken})
    return settings_of(recipe), {pair for pair, _, _ in taken}
