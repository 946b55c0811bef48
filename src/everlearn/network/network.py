"""The parts that a method learns, and how an image passes through them and the backbone."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from everlearn.backbone.other import OWN, OtherNetwork
from everlearn.backbone.vit import Encoding, ViT
from everlearn.engine.frugal import is_finite
from everlearn.heads.linear import Linear, LinearHead, MaskedLinear
from everlearn.heads.projection import Projection, ProjectionHead
from everlearn.heads.statistics import Statistics, StatisticsHead
from everlearn.network.replay import NoReplay, Reservoir, StoredImages
from everlearn.prompts.base import NoPrompts, PoolKind, PromptKind, Prompts, Queries, frozen
from everlearn.prompts.shared import Shared, SharedPrompts
from everlearn.task import Task
from everlearn.tokens.merging import Merged
from everlearn.tokens.sampling import AllPatches, Sampler, keep_patches

ALL_PATCHES = AllPatches()

Head = LinearHead | StatisticsHead | ProjectionHead


@dataclass(frozen=True)
class Parts:
    prompts: PromptKind = NoPrompts()
    tokens: Sampler = ALL_PATCHES
    head: Linear | Statistics | Projection = MaskedLinear()
    replay: NoReplay | Reservoir = NoReplay()

    @property
    def query(self) -> str | None:
        """What gives the prompts their query, if they take one."""
        return self.prompts.query if isinstance(self.prompts, PoolKind) else None

    @property
    def prompts_on_trial(self) -> bool:
        """Whether the prompts stay only while they beat plain features.

        That takes prompts that can be dropped whole, and a head that can be kept for both.
        """
        return isinstance(self.prompts, Shared) and isinstance(self.head, Statistics)


class Input(NamedTuple):
    """Images made ready for any number of prompted passes."""

    tokens: Tensor
    query: Tensor | None


class Pass(NamedTuple):
    features: Tensor
    """[B, F]"""
    queries: Queries


class Network(nn.Module):
    """A frozen backbone is passed in, not held: it is never copied or stored with the parts."""

    def __init__(
        self, parts: Parts, vit: ViT, *, trains_vit: bool = False, other: OtherNetwork | None = None
    ) -> None:
        super().__init__()
        self.parts, self.other = parts, other
        self.backbone = vit if trains_vit else None
        self.prompts = parts.prompts.build(vit.shape)
        self.head: Head = parts.head.build(vit.shape)
        self.replay = parts.replay.build(vit.shape.size)
        self.fallback: StatisticsHead | None = None
        """The same classes by plain features, kept for as long as prompts are on trial."""
        if parts.prompts_on_trial:
            assert isinstance(self.head, StatisticsHead)
            self.head, self.fallback = self.head.for_prompts(vit.shape.width), self.head
        self.float()  # whatever the host program's default type

    def copy(self) -> "Network":
        """The copy shares every tensor, so a part must replace its tensors and not change them."""
        shared: dict[int, Any] = {id(buffer): buffer for buffer in self.buffers()}
        shared |= {id(weight): frozen(weight.data) for weight in self.parameters()}
        return copy.deepcopy(self, shared)

    def begin_task(self, task: Task) -> None:
        for part in (self.prompts, *self._heads()):
            part.begin_task(task)

    def keep(self, classes: list[int]) -> None:
        """Forget all other classes."""
        for part in self._by_class():
            part.keep(classes)

    def fall_back(self) -> None:
        """Drop the prompts for good."""
        assert isinstance(self.prompts, SharedPrompts)
        assert self.fallback is not None
        self.prompts.drop()
        self.head, self.fallback = self.fallback, None

    @property
    def answering(self) -> Head:
        """The head that predicts: the fallback, unless the prompts on trial lead."""
        if self.fallback is None:
            return self.head
        assert isinstance(self.prompts, SharedPrompts)
        return self.head if self.prompts.lead > 0 else self.fallback

    def trained(self) -> dict[str, list[nn.Parameter]]:
        """The weights that the current task may change, by part."""
        return {
            "prompts": self.prompts.trained(),
            "head": self.head.trained(),
            "backbone": [] if self.backbone is None else list(self.backbone.parameters()),
        }

    def train_only(self, parts: tuple[str, ...]) -> list[Tensor]:
        """Freeze all other parts. With only the head left, no backward enters the backbone."""
        self.requires_grad_(False)
        return [weight.requires_grad_() for part in parts for weight in self.trained()[part]]

    @property
    def nbytes(self) -> int:
        """The weights of prompts and head, statistics aside."""
        return sum(each.nbytes for part in (self.prompts, self.head) for each in part.parameters())

    def features(self, vit: ViT, pixels: Tensor) -> Tensor:
        """[B, 3, size, size] -> [B, F], as at inference."""
        return self.prompted(vit, self.input(vit, pixels)).features

    def answering_features(self, vit: ViT, pixels: Tensor, head: Head | None = None) -> Tensor:
        """A CUDA graph is given the answering head, as finding it waits for the device."""
        head = head or self.answering
        return head.read(self.encoded(vit, pixels, head))

    def encoded(self, vit: ViT, pixels: Tensor, head: Head) -> Encoding:
        """The pass that this head reads."""
        prompts = self.prompts if head is self.head else Prompts()
        given = self.input(vit, pixels)
        return self._encode(vit, given.tokens, prompts, Queries(given.query))

    def input(
        self, vit: ViT, pixels: Tensor, sampler: Sampler = ALL_PATCHES, noise: Tensor | None = None
    ) -> Input:
        """One embedding serves the query and the prompted pass."""
        query = None if self.other is None else self.other(pixels)
        asks_vit = query is None and self.parts.query not in (None, OWN)
        tokens, plain = vit.embed(pixels), None
        if asks_vit or sampler.needs_query:
            with torch.no_grad():
                plain = self._as_read(vit(tokens))
            query = plain.class_token if asks_vit else query
        with torch.no_grad():
            kept = sampler.kept(plain, noise)
        return Input(
            tokens if kept is None else keep_patches(tokens, vit.shape.special, kept), query
        )

    def prompted(self, vit: ViT, given: Input, tasks: Tensor | None = None) -> Pass:
        """`tasks` is given in training alone. Without it, each image chooses by its query."""
        queries = Queries(given.query, tasks)
        encoding = self._encode(vit, given.tokens, self.prompts, queries)
        return Pass(self.head.read(encoding), queries)

    def unprompted(self, vit: ViT, pixels: Tensor) -> Tensor:
        """Features with no prompts, as the fallback reads them if there is one."""
        encoding = self._encode(vit, vit.embed(pixels), Prompts(), Queries(None))
        return (self.fallback or self.head).read(encoding)

    def arrays(self) -> dict[str, NDArray[Any]]:
        return {name: each.cpu().contiguous().numpy() for name, each in self.state_dict().items()}

    def require_shapes(self, arrays: Mapping[str, NDArray[Any]], classes: int) -> None:
        """Raise ValueError unless they could fill this new network, whose empty axes may grow."""
        empty = self.state_dict()
        if self._fell_back(arrays):
            kept = (name for name in empty if not name.startswith("head."))
            empty = {name.replace("fallback.", "head."): empty[name] for name in kept}
        if odd := empty.keys() ^ arrays.keys():
            raise ValueError(f"tensor {min(odd)} is missing or unexpected")
        grown = {"head": classes, "fallback": classes}
        for name, blank in empty.items():
            tensor, shape = torch.from_numpy(arrays[name]), tuple(blank.shape)
            if 0 in shape:
                owner, axis = name.rpartition(".")[0], shape.index(0)
                length = grown.setdefault(owner, sum(tensor.shape[axis : axis + 1]))
                shape = tuple(side or length for side in shape)
            if (tensor.shape, tensor.dtype) != (shape, blank.dtype):
                raise ValueError(f"tensor {name} is not {blank.dtype} of shape {shape}")

    def restore(self, arrays: Mapping[str, NDArray[Any]], classes: int) -> None:
        """Fill a new network, or raise ValueError."""
        self.require_shapes(arrays, classes)
        if self._fell_back(arrays):
            self.fall_back()
        for name, blank in self.state_dict(keep_vars=True).items():
            blank.data = torch.from_numpy(arrays[name]).to(blank.device)
            if not is_finite(blank):
                raise ValueError(f"tensor {name} is not finite")
        for part in self._by_class():
            part.restored(classes)

    def _fell_back(self, arrays: Mapping[str, NDArray[Any]]) -> bool:
        return self.fallback is not None and "fallback.scatter" not in arrays

    def _encode(self, vit: ViT, tokens: Tensor, prompts: Prompts, queries: Queries) -> Encoding:
        kind = self.parts.tokens
        merge = kind.first_merge(vit.shape, tokens) if isinstance(kind, Merged) else None
        return self._as_read(vit(tokens, prompts(queries), prompts.joining(queries), merge))

    def _as_read(self, encoding: Encoding) -> Encoding:
        return (
            replace(encoding, class_token=encoding.unnormed) if self.prompts.unnormed else encoding
        )

    def _heads(self) -> list[Head]:
        return [self.head] if self.fallback is None else [self.head, self.fallback]

    def _by_class(self) -> list[Prompts | Head | StoredImages]:
        return [self.prompts, *self._heads(), *([] if self.replay is None else [self.replay])]
