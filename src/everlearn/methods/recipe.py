"""A method is a recipe: a choice of parts, and how to train them."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta

from everlearn.errors import require
from everlearn.heads.linear import MaskedLinear
from everlearn.heads.statistics import Statistics
from everlearn.images.views import Views
from everlearn.prompts.base import NoPrompts
from everlearn.prompts.coda import Coda
from everlearn.prompts.shared import Shared
from everlearn.tokens.sampling import AllPatches, Critical, Sampler, Uniform, floor_share


@dataclass(frozen=True)
class Training:
    epochs: Annotated[int, Meta(ge=1)] = 20
    epoch_images: Annotated[int, Meta(ge=0)] = 0
    batch: Annotated[int, Meta(ge=1, le=4096)] = 16
    partial_batch: Literal["keep", "drop"] = "keep"
    rate: Annotated[float, Meta(gt=0, le=10)] = 1e-3
    clip: Annotated[float, Meta(gt=0)] = 1.0
    prompt_share: Annotated[float, Meta(ge=0, le=1)] = 1.0

    def rate_in(self, epoch: int) -> float:
        return self.rate * math.cos(0.495 * math.pi * epoch / max(1, self.epochs - 1))


@dataclass(frozen=True)
class Stage:
    name: str
    epochs: range
    tokens: Sampler
    trained: tuple[str, ...]
    """The parts that learn."""


@dataclass(frozen=True)
class Recipe:
    prompts: NoPrompts | Shared | Coda
    tokens: Sampler
    head: MaskedLinear | Statistics
    training: Training
    images: Views

    def stages(self) -> list[Stage]:
        """Prompts and head on the chosen tokens, then the head alone on all of them."""
        epochs = self.training.epochs
        share = 0 if isinstance(self.prompts, NoPrompts) else self.training.prompt_share
        switch = floor_share(share, epochs)
        stages = [
            Stage("prompts", range(switch), self.tokens, ("prompts", "head")),
            Stage("head", range(switch, epochs), AllPatches(), ("head",)),
        ]
        return [stage for stage in stages if stage.epochs]

    @property
    def prompts_on_trial(self) -> bool:
        """Whether the prompts stay only while they beat plain features.

        That takes prompts that never change again, and a head that can be kept for both.
        """
        return isinstance(self.prompts, Shared) and isinstance(self.head, Statistics)


DEFAULT_METHOD = "auto"
METHODS = {
    "auto": Recipe(
        Shared(),
        Uniform(drop=0.6),
        Statistics(),
        Training(epochs=16, epoch_images=256, rate=0.03),
        Views(least_area=0.5),
    ),
    "cps": Recipe(Coda(), Critical(), MaskedLinear(), Training(prompt_share=0.4), Views()),
    "coda": Recipe(Coda(), AllPatches(), MaskedLinear(), Training(), Views()),
    "slda": Recipe(
        NoPrompts(),
        AllPatches(),
        Statistics(features="class", score="linear", views=1),
        Training(),
        Views(),
    ),
}


def recipe_of(method: str) -> Recipe:
    require(method in METHODS, f"There is no method {method!r}. Choose from: {', '.join(METHODS)}.")
    return METHODS[method]
