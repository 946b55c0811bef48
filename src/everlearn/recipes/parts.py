"""The kinds of part that a recipe chooses among. Each one's fields are its settings.

They need no torch, so that any model can be described and changed without it. `nn/` and `train/`
build the parts that they describe.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, TypeAlias

import numpy as np
from msgspec import Meta

from everlearn.errors import require

BACKBONE, OWN = "backbone", "own"
NetworkName = Annotated[str, Meta(min_length=1)]
"""One of those two words, a timm model's name or a folder."""
PrefixLength = Annotated[int, Meta(ge=2, le=256, multiple_of=2)]
Count = Annotated[int, Meta(ge=1)]
Weight = Annotated[float, Meta(ge=0)]
OverBlocks = Literal["mean", "sum"]
# torch's and `train.vit`'s, which are not imported here.
Tensor: TypeAlias = Any
Encoding: TypeAlias = Any

# From Table 3 of the CPS-Prompt supplement: the pairs that a block merges, out of 196 patches.
MERGED_PAIRS = {0: 0, 0.1: 6, 0.2: 9, 0.3: 12, 0.4: 15, 0.5: 19, 0.6: 26, 0.7: 38}


def lasting_name(name: str) -> str:
    """A name that means the same network from any working directory."""
    if name in (BACKBONE, OWN):
        return name
    if (path := Path(name).expanduser()).exists():
        return str(path.absolute())
    require(
        "." in name or "/" in name,
        f"{name!r} names no network. Give {BACKBONE}, {OWN}, a folder, or a timm model with its "
        "tag, such as resnet18.a1_in1k.",
    )
    return name if "/" in name or Path(name).is_absolute() else f"timm/{name}"


def floor_share(share: float, count: int) -> int:
    """⌊share·count⌋, for shares such as 0.29 that a float holds slightly too small."""
    return math.floor(share * count + 1e-9)


# Prompts


@dataclass(frozen=True)
class PromptKind:
    """One that is added from outside has `build(shape)`, which returns its `Prompts`."""

    name: ClassVar[str]


@dataclass(frozen=True)
class NoPrompts(PromptKind):
    name: ClassVar[str] = "none"


@dataclass(frozen=True)
class Shared(PromptKind):
    name: ClassVar[str] = "shared"
    length: PrefixLength = 32
    blocks: Count = 5
    later_share: Annotated[float, Meta(ge=0, le=1)] = 0.0


@dataclass(frozen=True)
class PoolKind(PromptKind):
    """The settings of prompts that each image chooses by a query."""

    query: NetworkName = BACKBONE


@dataclass(frozen=True)
class Coda(PoolKind):
    name: ClassVar[str] = "coda"
    components: Annotated[int, Meta(ge=1, le=1000)] = 10
    length: PrefixLength = 8
    blocks: Count = 5
    attention: bool = True
    orthogonality: Weight = 0.0


@dataclass(frozen=True)
class L2P(PoolKind):
    name: ClassVar[str] = "l2p"
    size: Annotated[int, Meta(ge=1, le=1000)] = 30
    chosen: Count = 5
    length: PrefixLength = 20
    blocks: Count = 1
    over_blocks: OverBlocks = "mean"


@dataclass(frozen=True)
class Dual(PoolKind):
    name: ClassVar[str] = "dual"
    shared_length: PrefixLength = 10
    shared_blocks: Count = 2
    length: PrefixLength = 40
    blocks: Annotated[int, Meta(ge=2)] = 5
    over_blocks: OverBlocks = "mean"


@dataclass(frozen=True)
class Consistent(PoolKind):
    name: ClassVar[str] = "consistent"
    # The paper's 50 untrained tokens drown DINOv2's patches, and a small task does not recover.
    length: Annotated[int, Meta(ge=1, le=256)] = 4
    second_block: Annotated[int, Meta(ge=2)] = 6


# Tokens


@dataclass(frozen=True)
class AllPatches:
    name: ClassVar[str] = "all"
    needs_query: ClassVar[bool] = False
    drop: ClassVar[float] = 0

    def kept(self, query: Encoding | None, noise: Tensor | None) -> None:
        """There is nothing to choose."""


@dataclass(frozen=True)
class SomePatches(ABC):
    """Keeps the N − ⌊drop·N⌋ patches of highest priority.

    The highest of logits plus Gumbel noise are a draw without replacement from the logits'
    softmax. Nothing is exponentiated, so a small temperature cannot underflow.
    """

    name: ClassVar[str]
    needs_query: ClassVar[bool] = True
    """Whether it needs a plain pass first."""
    drop: Annotated[float, Meta(ge=0, lt=1)] = 0.4

    @abstractmethod
    def priorities(self, query: Encoding, noise: Tensor) -> Tensor:
        """The query pass and Gumbel noise [B, N] -> [B, N]."""

    def kept(self, query: Encoding, noise: Tensor) -> Tensor:
        """Patch numbers [B, K]."""
        patches = noise.shape[1]
        return self.priorities(query, noise).topk(patches - floor_share(self.drop, patches)).indices


@dataclass(frozen=True)
class Critical(SomePatches):
    name: ClassVar[str] = "critical"
    temperature: Annotated[float, Meta(gt=0)] = 0.1

    def priorities(self, query: Encoding, noise: Tensor) -> Tensor:
        return query.patch_scores + self.temperature * noise  # ranks as scores/τ + noise does


@dataclass(frozen=True)
class Uniform(SomePatches):
    name: ClassVar[str] = "uniform"
    needs_query: ClassVar[bool] = False

    def priorities(self, query: Encoding, noise: Tensor) -> Tensor:
        return noise


@dataclass(frozen=True)
class TopK(SomePatches):
    name: ClassVar[str] = "top-k"

    def priorities(self, query: Encoding, noise: Tensor) -> Tensor:
        return query.patch_scores


@dataclass(frozen=True)
class Merged:
    """All patches go in, and every prompted pass merges them, in training and at inference."""

    name: ClassVar[str] = "merged"
    needs_query: ClassVar[bool] = False
    drop: Annotated[float, Meta(ge=0, le=0.7)] = 0.4

    def kept(self, query: Encoding | None, noise: Tensor | None) -> None:
        """There is nothing to choose."""

    def pairs(self, patches: int) -> int:
        """How many pairs of tokens each block merges, for an image of so many patches."""
        of_196 = np.interp(self.drop, list(MERGED_PAIRS), list(MERGED_PAIRS.values()))
        return round(of_196 * patches / 196)


Sampler = AllPatches | SomePatches | Merged

# Heads


@dataclass(frozen=True)
class Linear:
    name: ClassVar[str] = "linear"
    masked: ClassVar[bool] = False


@dataclass(frozen=True)
class MaskedLinear(Linear):
    name: ClassVar[str] = "masked-linear"
    masked: ClassVar[bool] = True


@dataclass(frozen=True)
class Statistics:
    name: ClassVar[str] = "statistics"
    features: Literal["class", "joined"] = "joined"
    score: Literal["cosine", "linear", "plain-cosine"] = "cosine"
    shrinkage: Annotated[float, Meta(ge=0.01, le=1)] = 0.1
    views: Annotated[int, Meta(ge=0, le=8)] = 0


@dataclass(frozen=True)
class Projection:
    name: ClassVar[str] = "projection"
    views: ClassVar[int] = 1
    width: Annotated[int, Meta(ge=1, le=30000)] = 10000


# Replay


@dataclass(frozen=True)
class NoReplay:
    name: ClassVar[str] = "none"


@dataclass(frozen=True)
class Reservoir:
    name: ClassVar[str] = "reservoir"
    images: Annotated[int, Meta(ge=1, le=100_000)] = 2000


# Losses


@dataclass(frozen=True)
class CrossEntropy:
    """One added from outside has `build(encoder, task)`, which returns its `Objective`."""

    name: ClassVar[str] = "cross-entropy"
    prompted_passes: ClassVar[int] = 1
    """How many passes with prompts it makes of each image, whose activations are kept at once."""


@dataclass(frozen=True)
class Distillation(CrossEntropy):
    name: ClassVar[str] = "distillation"
    weight: Weight = 1.0
    temperature: Annotated[float, Meta(gt=0)] = 2.0


@dataclass(frozen=True)
class QueryPool(CrossEntropy):
    name: ClassVar[str] = "qr"
    weight: Weight = 1e-4
    form: Literal["paper", "program"] = "paper"
    cosine: bool = True
    softmax: bool = True
    reference: NetworkName = BACKBONE
    reference_blocks: Annotated[int, Meta(ge=0)] = 0


@dataclass(frozen=True)
class Consistency(CrossEntropy):
    name: ClassVar[str] = "consistency"
    prompted_passes: ClassVar[int] = 2
    weight: Weight = 1.0
    temperature: Annotated[float, Meta(ge=1)] = 1.15
    margin: Weight = 0.1


# Optimisers


@dataclass(frozen=True)
class Adam:
    name: ClassVar[str] = "adam"
    moments: ClassVar[int] = 2


@dataclass(frozen=True)
class Sgd:
    name: ClassVar[str] = "sgd"
    moments: ClassVar[int] = 1
    momentum: Annotated[float, Meta(ge=0, lt=1)] = 0.9
    decay: Annotated[float, Meta(ge=0, lt=1)] = 5e-4
