"""What a network asks of its prompts, and the simplest kinds: none, and one for all images."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from everlearn.encoders.architecture import Architecture
from everlearn.recipes.parts import Shared
from everlearn.recipes.task import Task
from everlearn.train.vit import Prefixes, no_prefixes

CURRENT = -1
"""The index of the task that is being learned, among all tasks so far."""


@dataclass
class Queries:
    """What the images of one pass choose their prompts by."""

    fixed: Tensor | None
    """[B, D] for all blocks, or None if each block asks with its own class token."""
    tasks: Tensor | None = None
    """[B], in training alone: whose prompts each image is to use, usually `CURRENT`."""
    asked: dict[int, Tensor] = field(default_factory=dict)
    """The query of each block so far."""

    def of(self, block: int, tokens: Tensor) -> Tensor:
        """The query [B, D] of a block that these tokens [B, T, D] enter."""
        # A view would keep all the block's tokens alive.
        self.asked[block] = tokens[:, 0].clone() if self.fixed is None else self.fixed
        return self.asked[block]


class Prompts(nn.Module):
    """What a network asks of its prompts. This base adds none."""

    unnormed: ClassVar[bool] = False
    """Whether features and query are taken before the final LayerNorm."""
    drifts: ClassVar[bool] = True
    """Whether training a task changes the features of earlier tasks' images."""
    joining_tokens = 0
    """How many tokens `joining` adds in all."""

    def begin_task(self, task: Task) -> None:
        """Make ready what the task will train."""

    def keep(self, classes: list[int]) -> None:
        """Forget what belongs to other classes, and number these from 0."""

    def restored(self, classes: int) -> None:
        """Raise ValueError unless the tensors just loaded make sense."""

    def trained(self) -> list[nn.Parameter]:
        """The weights that the current task may change."""
        return []

    def forward(self, queries: Queries) -> Prefixes:
        """The function that gives each block its prefix, for one pass."""
        return no_prefixes

    def use(self, queries: Queries) -> list[Tensor]:
        """After a pass: for each block with a pool, how much each image took of each prompt."""
        return []

    def joining(self, queries: Queries) -> Mapping[int, Tensor]:
        """Ordinary tokens [B, J, D] to add before a block, by its index."""
        return {}

    def key_loss(self, queries: Queries, labels: Tensor, batch: int) -> Tensor | float:
        """The loss that trains a pool's keys: its mean over part of a batch of `batch` images."""
        return 0

    def penalty(self) -> Tensor | None:
        """A loss on the weights alone, counted once a batch."""
        return None


class SharedPrompts(Prompts):
    """One prefix a block for all images, [blocks, L, D], with no blocks before the first task.

    By default only that task trains them. Features then mean the same for the model's life, so
    that class statistics never go stale.
    """

    def __init__(self, settings: Shared, shape: Architecture) -> None:
        super().__init__()
        self.settings = settings
        self.blocks = min(settings.blocks, shape.depth)
        self.training_now = False
        self.prefixes = frozen(torch.empty(0, settings.length, shape.width))

    def begin_task(self, task: Task) -> None:
        first = task.key.task == 1
        self.training_now = first or bool(self.settings.later_share and len(self.prefixes))
        if first:
            shape = (self.blocks, *self.prefixes.shape[1:])
            rng = task.key.rng("prompts")
            self.prefixes = frozen(uniform(self.prefixes, rng, -1, 1, shape=shape))

    def trained(self) -> list[nn.Parameter]:
        return [self.prefixes] if self.training_now else []

    def forward(self, queries: Queries) -> Prefixes:
        prefixes = dict(enumerate(self.prefixes))

        def prefix(block: int, tokens: Tensor) -> Tensor | None:
            return prefixes[block].expand(tokens.shape[0], -1, -1) if block in prefixes else None

        return prefix


def frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


def rows_of_classes(labels: Tensor, classes: list[int]) -> tuple[Tensor, Tensor]:
    """Which rows have a label among `classes`, and each one's new label: its place among them."""
    rows, places = (labels[:, None] == labels.new_tensor(classes)).nonzero().T
    return rows, places


def uniform(
    like: Tensor, rng: np.random.Generator, low: float, high: float, shape: tuple[int, ...] = ()
) -> Tensor:
    """Uniform draws with the type and device of `like` and, unless one is given, its shape."""
    return torch.from_numpy(rng.uniform(low, high, shape or like.shape)).to(like)


def new_rows(known: Tensor, count: int, rng: np.random.Generator) -> Tensor:
    """Unit rows [blocks, count, W], each orthogonal to all before it while there is room."""
    blocks, taken, width = known.shape
    rows = torch.from_numpy(rng.standard_normal((blocks, count, width), dtype=np.float32))
    room = min(count, width - taken)
    if room > 0:
        for old, new in zip(known.cpu(), rows, strict=True):
            basis, triangle = torch.linalg.qr(torch.cat([old, new[:room]]).T)
            new[:room] = (basis[:, taken:] * triangle.diagonal()[taken:].sign()).T
    return F.normalize(rows, dim=-1).to(known.device)
