"""A method is a recipe: a choice of parts, and how to train them."""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Literal

from msgspec import Meta

from everlearn.images.views import Views
from everlearn.recipes.parts import (
    Adam,
    AllPatches,
    CrossEntropy,
    Linear,
    MaskedLinear,
    NoPrompts,
    NoReplay,
    PoolKind,
    Projection,
    PromptKind,
    Reservoir,
    Sampler,
    Sgd,
    Shared,
    Statistics,
    floor_share,
)


@dataclass(frozen=True)
class Training:
    epochs: Annotated[int, Meta(ge=1)] = 20
    epoch_images: Annotated[int, Meta(ge=0)] = 0
    batch: Annotated[int, Meta(ge=1, le=4096)] = 16
    partial_batch: Literal["keep", "drop"] = "keep"
    rate: Annotated[float, Meta(gt=0, le=10)] = 1e-3
    head_rate: Annotated[float, Meta(ge=0, le=10)] = 0
    """0 is the same as `rate`."""
    schedule: Literal["quarter-cosine", "delayed", "half-cosine"] = "quarter-cosine"
    clip: Annotated[float, Meta(ge=0)] = 1.0
    prompt_share: Annotated[float, Meta(ge=0, le=1)] = 1.0
    reused_views: Annotated[int, Meta(ge=0)] = 0
    backbone: bool = False
    single_task: bool = False

    def rate_in(self, epoch: int) -> float:
        if self.schedule == "half-cosine":
            return self.rate * (1 + math.cos(math.pi * epoch / self.epochs)) / 2
        if self.schedule == "delayed":
            epoch = max(epoch - 1, 0)
        return self.rate * math.cos(0.495 * math.pi * epoch / max(1, self.epochs - 1))


@dataclass(frozen=True)
class Stage:
    name: str
    epochs: range
    tokens: Sampler
    trained: tuple[str, ...]
    """The parts that learn."""
    reused_views: int = 0
    """If not 0, only so many epochs see new views, and the others reuse their features."""


@dataclass(frozen=True)
class Recipe:
    prompts: PromptKind = NoPrompts()
    tokens: Sampler = AllPatches()
    head: Linear | Statistics | Projection = MaskedLinear()
    replay: NoReplay | Reservoir = NoReplay()
    loss: CrossEntropy = CrossEntropy()
    optimiser: Adam | Sgd = Adam()
    training: Training = Training()
    images: Views = Views()

    @property
    def query(self) -> str | None:
        """What gives the prompts their query, if they take one."""
        return self.prompts.query if isinstance(self.prompts, PoolKind) else None

    @property
    def is_frozen(self) -> bool:
        """Whether it is class statistics on a fixed pass, plain or under shared prompts."""
        return isinstance(self.head, Statistics) and isinstance(self.prompts, NoPrompts | Shared)

    def for_task(self, number: int) -> "Recipe":
        """Shared prompts that go on adapting do so gently, as old classes rely on them."""
        if number == 1 or not (isinstance(self.prompts, Shared) and self.prompts.later_share):
            return self
        epochs = max(1, floor_share(self.prompts.later_share, self.training.epochs))
        gentle = replace(self.training, epochs=epochs, rate=self.training.rate / 3)
        return replace(self, training=gentle)

    def stages(self) -> list[Stage]:
        """Prompts or backbone, with the head, on the chosen tokens; then the head alone on all."""
        epochs, first = self.training.epochs, "backbone" if self.training.backbone else "prompts"
        only_head = first == "prompts" and isinstance(self.prompts, NoPrompts)
        switch = 0 if only_head else floor_share(self.training.prompt_share, epochs)
        reused = min(self.training.reused_views, epochs - switch)
        stages = [
            Stage(first, range(switch), self.tokens, (first, "head")),
            Stage("head", range(switch, epochs), AllPatches(), ("head",), reused),
        ]
        return [stage for stage in stages if stage.epochs]
