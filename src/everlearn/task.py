"""What one call of `learn` is about, in class numbers."""

from collections.abc import Sequence
from dataclasses import dataclass

from everlearn.keyed import Key


@dataclass(frozen=True)
class Task:
    key: Key
    labels: Sequence[int]
    """Of each image."""
    known: int
    """How many classes there were before. New ones are numbered from here."""

    @property
    def classes(self) -> list[int]:
        return sorted(set(self.labels))

    @property
    def new_classes(self) -> int:
        return sum(number >= self.known for number in self.classes)
