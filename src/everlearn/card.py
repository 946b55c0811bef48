"""What a model says of its arrays: its method, its backbone, its classes and its history."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Annotated, Literal

from msgspec import Meta

from everlearn.architecture import Pool

Positive = Annotated[float, Meta(gt=0)]


@dataclass(frozen=True)
class BackboneRecord:
    name: str
    sha256: str
    # How the weights are run, which a copy of them in another place or layout may not say.
    heads: int
    depth: int
    eps: float
    antialias: bool
    revision: str | None = None
    """The commit of a hub repository."""


@dataclass(frozen=True)
class Preprocessing:
    size: int
    mean: tuple[float, float, float]
    std: tuple[Positive, Positive, Positive]
    range: tuple[int, int] | None = None
    """The 16-bit values that become black and white, once they are known."""
    region: tuple[float, float, float, float] | None = None
    """The part of each frame that it looks at, unless a call gives another."""

    def __post_init__(self) -> None:
        left, top, right, bottom = self.region or (0, 0, 1, 1)
        if not (0 <= left < right <= 1 and 0 <= top < bottom <= 1):
            raise ValueError("its region is not within the frame")
        if self.range and not 0 <= self.range[0] < self.range[1] < 2**16:
            raise ValueError("its range is not one of 16-bit values")


@dataclass(frozen=True)
class TaskRecord:
    time: str
    classes: dict[str, int]
    """Images of each class."""
    epochs: int
    seed: int
    seconds: float
    held_out_accuracy: float | None
    prompts: str | None
    """The verdict, as any text so that a new one needs no new format."""
    forgotten: list[str] = field(default_factory=list)
    """Those of its classes that were forgotten since. A later task may use such a name again."""

    @property
    def kept(self) -> dict[str, int]:
        return {name: count for name, count in self.classes.items() if name not in self.forgotten}

    def renamed(self, old: str, new: str) -> "TaskRecord":
        if old not in self.kept:
            return self
        names, spare = {old: new}, new
        while spare in self.classes:  # a forgotten class had the new name
            names[new] = spare = f"{spare} (forgotten)"
        classes = {names.get(name, name): count for name, count in self.classes.items()}
        return replace(
            self, classes=classes, forgotten=[names.get(at, at) for at in self.forgotten]
        )


@dataclass(frozen=True)
class Card:
    method: str
    settings: dict[str, bool | int | float | str]
    """All of them, so that a later change of defaults leaves this model alone."""
    backbone: BackboneRecord
    preprocessing: Preprocessing
    pools: tuple[Pool, ...]
    """What its head reads beside the class token. Its statistics depend on this."""
    precision: Literal["auto", "float32"]
    """What it runs in unless another is asked for."""
    classes: list[str]
    history: list[TaskRecord]
    query_sha256: str | None = None
    """Of the other network that gives the query, if one does."""

    def __post_init__(self) -> None:
        if len(set(self.classes)) < len(self.classes):
            raise ValueError("two classes have one name")
        if not all(0 <= pool.after < self.backbone.depth for pool in self.pools):
            raise ValueError("its features come from blocks that its backbone lacks")
        if not all(pool.length > 0 and (pool.sigma or 1) >= 0.1 for pool in self.pools):
            raise ValueError("its features have an impossible length or sigma")

    @property
    def images(self) -> Counter[str]:
        """How many each class was taught."""
        images = Counter[str]()
        for task in self.history:
            images.update(task.kept)
        return images

    def renamed(self, old: str, new: str) -> "Card":
        classes = [new if name == old else name for name in self.classes]
        return replace(self, classes=classes, history=[at.renamed(old, new) for at in self.history])

    def without(self, gone: Collection[str]) -> "Card":
        """The history still says what each task taught."""
        history = [
            replace(task, forgotten=task.forgotten + [name for name in task.kept if name in gone])
            for task in self.history
        ]
        classes = [name for name in self.classes if name not in gone]
        return replace(self, classes=classes, history=history)

    def purged(self) -> "Card":
        """Without the forgotten classes in its history."""
        history = [replace(task, classes=task.kept, forgotten=[]) for task in self.history]
        return replace(self, history=history)
