"""One prefix a block for all images, by default trained in the first task alone.

Features then mean the same for the model's life, so that class statistics never go stale.
"""

from dataclasses import dataclass
from typing import Annotated, ClassVar

import torch
from msgspec import Meta
from torch import Tensor, nn

from everlearn.backbone.vit import Architecture, Prefixes
from everlearn.prompts.base import PromptKind, Prompts, Queries, frozen, uniform
from everlearn.task import Task


@dataclass(frozen=True)
class Shared(PromptKind):
    name: ClassVar[str] = "shared"
    length: Annotated[int, Meta(ge=2, le=256, multiple_of=2)] = 32
    blocks: Annotated[int, Meta(ge=1)] = 5
    later_share: Annotated[float, Meta(ge=0, le=1)] = 0.0

    def build(self, shape: Architecture) -> "SharedPrompts":
        return SharedPrompts(self, min(self.blocks, shape.depth), shape.width)


class SharedPrompts(Prompts):
    """`prefixes` is [blocks, L, D], and has no blocks before the first task or once dropped."""

    lead: Tensor
    """Log-loss saved over plain features, summed over all images held out so far."""

    def __init__(self, settings: Shared, blocks: int, width: int) -> None:
        super().__init__()
        self.settings, self.blocks, self.training_now = settings, blocks, False
        self.prefixes = frozen(torch.empty(0, settings.length, width))
        self.register_buffer("lead", torch.zeros(()))

    def begin_task(self, task: Task) -> None:
        first = task.key.task == 1
        self.training_now = first or bool(self.settings.later_share and len(self.prefixes))
        if first:
            shape = (self.blocks, *self.prefixes.shape[1:])
            self.prefixes = frozen(uniform(self.prefixes, task.key.rng("prompts"), -1, 1, *shape))

    def drop(self) -> None:
        self.training_now = False
        self.prefixes = frozen(self.prefixes[:0].clone())

    def trained(self) -> list[nn.Parameter]:
        return [self.prefixes] if self.training_now else []

    def forward(self, queries: Queries) -> Prefixes:
        prefixes = dict(enumerate(self.prefixes))

        def prefix(block: int, tokens: Tensor) -> Tensor | None:
            return prefixes[block].expand(tokens.shape[0], -1, -1) if block in prefixes else None

        return prefix
