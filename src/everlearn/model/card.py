"""What a model says of its arrays: its method, its backbone, its classes and its history."""

from dataclasses import dataclass, field, replace
from typing import Annotated, Literal

from msgspec import Meta, Struct

from everlearn.model.history import HistoryEntry, TaskEntry, version_of

Positive = Annotated[float, Meta(gt=0)]


@dataclass(frozen=True)
class Pool:
    """A summary of the patches, which a statistics head joins to the class token."""

    after: int
    """How many blocks the patches have passed."""
    statistic: Literal["mean", "deviation"]
    length: float
    """The length that the summary is scaled to, where the class token has length 1."""
    sigma: float | None = None
    """The width of a Gaussian that weights patches towards the centre, as a share of the side."""
    attended: bool = False
    """Whether patches are also weighted by the class token's attention in the last block."""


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


class HeadCalibration(Struct, frozen=True):
    """What field images have set for one statistics head."""

    score_factor: Positive | None
    """None if there were no images, and the model's own measure stands."""
    limit: Positive | None
    """As a multiple of each class's typical distance, so that it follows the model as it grows.
    With None, nothing is unknown."""
    is_relative: bool = True
    """False if the model knew no typical distance yet. The limit is then a distance itself."""


class Calibration(Struct, frozen=True):
    rate: float
    heads: dict[str, HeadCalibration]


class UndoStep(Struct, frozen=True, gc=False):
    """What it takes to undo a change that only added entries to the history."""

    change: str
    """In words."""
    entries: int
    """How many it added. The other fields are as they were before it."""
    version: str
    range: tuple[int, int] | None
    region: tuple[float, float, float, float] | None
    calibration: Calibration | None


@dataclass(frozen=True)
class Card:
    method: str
    settings: dict[str, bool | int | float | str]
    """Every setting, so that a later change of defaults leaves this model alone."""
    backbone: BackboneRecord
    preprocessing: Preprocessing
    pools: tuple[Pool, ...]
    """What its head reads beside the class token. Its statistics depend on this."""
    precision: Literal["auto", "float32"]
    """The precision that it runs in, unless another is asked for."""
    query_sha256: str | None = None
    """The hash of the other network that gives the prompts their query, if one does."""
    version: str = ""
    """Names the model's state. It is the same for copies, and another after any change."""

    history: list[HistoryEntry] = field(default_factory=list)
    images: dict[str, int] = field(default_factory=dict)
    """Those of each class. It follows from the history and the parts, and saves reading them."""

    # These belong to the device, as the region does, and no merge passes them on.
    calibration: Calibration | None = None
    steps: list[UndoStep] = field(default_factory=list)
    undone: list[TaskEntry] = field(default_factory=list)
    """Tasks that left the history by `undo`. Their parts stay, so that they can be restored."""

    def __post_init__(self) -> None:
        if not all(0 <= pool.after < self.backbone.depth for pool in self.pools):
            raise ValueError("its features come from blocks that its backbone lacks")
        if not all(pool.length > 0 and (pool.sigma or 1) >= 0.1 for pool in self.pools):
            raise ValueError("its features have an impossible length or sigma")

    @property
    def classes(self) -> list[str]:
        return list(self.images)

    @property
    def tasks(self) -> int:
        return sum(isinstance(entry, TaskEntry) for entry in self.history)

    @property
    def has_statistics(self) -> bool:
        return self.settings.get("head") == "statistics"

    @property
    def is_frozen(self) -> bool:
        """Whether it is class statistics on a fixed pass, plain or under shared prompts."""
        return self.has_statistics and self.settings.get("prompts") in ("none", "shared")

    @property
    def has_fixed_features(self) -> bool:
        """Whether all that a later task adds is parts, so that any of them can be taken back."""
        return self.is_frozen and not self.settings.get("prompts.later_share")

    def design(self) -> "Card":
        """What is fixed for a model's life, wherever its backbone is kept."""
        return Card(
            method=self.method,
            settings=self.settings,
            backbone=replace(self.backbone, name="", revision=None),
            preprocessing=replace(self.preprocessing, range=None),
            pools=self.pools,
            precision=self.precision,
            query_sha256=self.query_sha256,
        )

    def with_first_version(self) -> "Card":
        return replace(self, version=version_of(self.design()))
