"""What a model says of its arrays: its method, its backbone, its classes and its history."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from everlearn.model.history import (
    EntryHeader,
    ForgetEntry,
    ForgottenClass,
    HistoryEntry,
    PurgeEntry,
    RenameEntry,
    TaskEntry,
    purged,
    version_of,
)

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


class Origin(Struct, frozen=True, gc=False):
    """Which class a name stands for, in this model and in any that shares its past."""

    keys: list[str]
    """A class has several keys once classes that were taught apart are merged or joined."""
    images: int
    named: int = 0
    """The clock of its last rename."""


@dataclass(frozen=True)
class Card:
    """It never changes: each method that records a change gives another card."""

    method: str
    settings: dict[str, bool | int | float | str]
    """Every setting, so that a later change of defaults leaves this model alone."""
    backbone: BackboneRecord
    preprocessing: Preprocessing
    pools: tuple[Pool, ...]
    """What its head reads beside the class token. Its statistics depend on this."""
    precision: Literal["auto", "float32"]
    """The precision that it runs in, unless another is asked for."""
    classes: list[str] = field(default_factory=list)
    origins: list[Origin] = field(default_factory=list)
    """One for each class."""
    history: list[HistoryEntry] = field(default_factory=list)
    version: str = ""
    """Names the model's state. It is the same for copies, and another after any change."""
    query_sha256: str | None = None
    """The hash of the other network that gives the prompts their query, if one does."""

    def __post_init__(self) -> None:
        if len(set(self.classes)) < len(self.classes):
            raise ValueError("two classes have one name")
        if len(self.origins) != len(self.classes):
            raise ValueError("its classes do not match their origins")
        if not all(0 <= pool.after < self.backbone.depth for pool in self.pools):
            raise ValueError("its features come from blocks that its backbone lacks")
        if not all(pool.length > 0 and (pool.sigma or 1) >= 0.1 for pool in self.pools):
            raise ValueError("its features have an impossible length or sigma")

    @property
    def images(self) -> dict[str, int]:
        """How many images each class was taught."""
        return {name: origin.images for name, origin in self._by_name().items()}

    @property
    def names(self) -> dict[str, str]:
        """Today's name for each class key."""
        return {key: name for name, origin in self._by_name().items() for key in origin.keys}

    @property
    def tasks(self) -> int:
        return sum(isinstance(entry, TaskEntry) for entry in self.history)

    def design(self) -> "Card":
        """What is fixed for a model's life, wherever its backbone is kept."""
        return replace(
            self,
            backbone=replace(self.backbone, name="", revision=None),
            preprocessing=replace(self.preprocessing, range=None),
            classes=[],
            origins=[],
            history=[],
            version="",
        )

    def with_first_version(self) -> "Card":
        return replace(self, version=version_of(self.design()))

    def recording(self, entry: HistoryEntry, classes: Mapping[str, Origin] | None = None) -> "Card":
        """The card with this entry in its history, and with these classes if they have changed."""
        card = replace(self, history=[*self.history, entry], version=entry.version)
        if classes is None:
            return card
        return replace(card, classes=list(classes), origins=list(classes.values()))

    def taught(self, header: EntryHeader, images: Mapping[str, int], **facts: Any) -> "Card":
        classes = self._by_name()
        by_key = {}
        for place, (name, count) in enumerate(images.items()):
            origin = classes.get(name) or Origin([f"{header['version']}.{place}"], 0)
            classes[name] = Origin(origin.keys, origin.images + count, origin.named)
            by_key[origin.keys[0]] = count
        return self.recording(TaskEntry(images=by_key, **facts, **header), classes)

    def renamed(self, header: EntryHeader, old: str, new: str) -> "Card":
        """If there is a class `new`, it keeps its place and `old` joins it."""
        classes = self._by_name()
        own = classes[old]
        joined = new in classes
        if joined:
            del classes[old]
            own = Origin(classes[new].keys + own.keys, classes[new].images + own.images)
        classes = {new if name == old else name: origin for name, origin in classes.items()}
        classes[new] = Origin(own.keys, own.images, header["clock"])
        entry = RenameEntry(keys=own.keys, names=[old, new], joined=joined, **header)
        return self.recording(entry, classes)

    def without(self, header: EntryHeader, gone: Collection[str]) -> "Card":
        classes = self._by_name()
        names = self.names
        tasks = [entry for entry in self.history if isinstance(entry, TaskEntry)]
        forgotten = {
            name: ForgottenClass(name, classes.pop(name).keys, []) for name in sorted(gone)
        }
        for task in tasks:
            for name in {names[key] for key in task.images if key in names} & forgotten.keys():
                forgotten[name].tasks.append(task.version)
        emptied = [] if classes else [task.version for task in tasks]
        entry = ForgetEntry(classes=list(forgotten.values()), emptied=emptied, **header)
        return self.recording(entry, classes)

    def purged(self, header: EntryHeader) -> "Card":
        scrubbed = replace(self, history=purged(self.history, set(self.names)))
        return scrubbed.recording(PurgeEntry(**header))

    def _by_name(self) -> dict[str, Origin]:
        return dict(zip(self.classes, self.origins, strict=True))
