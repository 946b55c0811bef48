"""What a network asks of its prompts. As it stands, it is the choice of none."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor, nn

from everlearn.backbone.vit import Architecture, Encoding, Prefixes, no_prefixes
from everlearn.keyed import Key


class Prompts(nn.Module):
    queries: ClassVar[bool] = False
    """Whether they need a plain pass first."""

    def begin_task(self, key: Key) -> None:
        """Make ready what the task will train."""

    def trained(self) -> list[nn.Parameter]:
        return []

    def forward(self, query: Encoding | None) -> Prefixes:
        return no_prefixes

    def penalty(self) -> Tensor | None:
        return None


@dataclass(frozen=True)
class NoPrompts:
    name: ClassVar[str] = "none"

    def build(self, shape: Architecture) -> Prompts:
        return Prompts()
