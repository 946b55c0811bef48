"""The encoder that runs on torch: a network on its backbone and engine."""

from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from everlearn.encoders.config import Normalisation
from everlearn.encoders.weights import finite
from everlearn.images.sources import Pixels
from everlearn.model.arrays import Arrays, Floats
from everlearn.recipes.recipe import Recipe
from everlearn.recipes.task import Task
from everlearn.results import Answers
from everlearn.runtime.iterators import chunks
from everlearn.runtime.runtime import Plan
from everlearn.train.engine import Engine, Workload, in_lanes
from everlearn.train.gpu import GraphedFunction
from everlearn.train.heads import LinearHead, ProjectionHead
from everlearn.train.network import Network
from everlearn.train.prompts import SharedPrompts, frozen
from everlearn.train.timm_network import TimmNetwork
from everlearn.train.vit import Encoding, ViT, counting_multiply_adds

LARGEST_BATCH = 64


@dataclass
class TorchEncoder:
    """A network's prompts and a ViT, as an `Encoder`.

    `replace` gives one that is not in training, since it leaves out `previous`.
    """

    network: Network
    vit: ViT
    normalisation: Normalisation
    engine: Engine
    prompted: bool = True
    previous: "TorchEncoder | None" = field(default=None, init=False)
    """The encoder from before the task that this one is being trained on."""
    _warm: bool = field(default=False, init=False)

    @classmethod
    def build(
        cls,
        recipe: Recipe,
        vit: ViT,
        *,
        normalisation: Normalisation,
        engine: Engine,
        other: TimmNetwork | None = None,
        stored: tuple[Arrays, int] | None = None,
    ) -> "TorchEncoder":
        """A new encoder or, given a model's arrays and number of classes, a stored one."""
        if stored is not None:
            # Tried without memory first, so that settings take no more of it than the file has.
            with torch.device("meta"):
                blank = Network(recipe, vit)
            blank.require_shapes(*stored)
        network = Network(recipe, vit, other).to(engine.device)
        if stored is not None:
            network.restore(*stored)
        return cls(network, vit, normalisation, engine)

    @property
    def places(self) -> int:
        return self.vit.shape.places

    def copy(self) -> "TorchEncoder":
        """A copy to make changes to, so that a failure leaves this encoder whole."""
        network = self.network.copy()
        return replace(self, network=network, vit=network.backbone or self.vit)

    def grown(self, task: Task) -> "TorchEncoder":
        """A copy, ready to train on the next task."""
        grown = self.copy()
        grown.network.begin_task(task)
        grown.previous = self
        return grown

    def with_prefixes(self, prefixes: Floats | None) -> "TorchEncoder":
        if prefixes is None:
            return replace(self, prompted=False)
        encoder = replace(self.copy(), prompted=True)
        assert isinstance(encoder.network.prompts, SharedPrompts)
        encoder.network.prompts.prefixes = frozen(self.engine.upload(prefixes))
        return encoder

    def pixels(self, views: Sequence[Pixels]) -> Tensor:
        """Decoded images -> normalised [B, 3, size, size] on the device."""
        return self.normalised(self.engine.upload(np.stack(views)))

    def normalised(self, images: Tensor) -> Tensor:
        """Bytes [B, size, size, 3] -> [B, 3, size, size]"""
        mean = self._scaling[0]
        std = self._scaling[1]
        planes = images.permute(0, 3, 1, 2)
        return planes.to(torch.float32, memory_format=torch.contiguous_format).sub_(mean).div_(std)

    def tokens(self, pixels: Tensor) -> Tensor:
        """[B, 3, size, size] -> the pooled tokens and any places [B, P + G, D]."""
        return self._tokens_of(self.network.encode(self.vit, pixels, prompted=self.prompted))

    def blank_view(self) -> Pixels:
        return np.zeros((self.vit.shape.size, self.vit.shape.size, 3), np.uint8)

    def workload(self, images: int) -> Workload:
        """The workload of a pass with no gradient."""
        network = self.network
        return Workload(
            batch=min(images, LARGEST_BATCH),
            lane_bytes=network.nbytes,
            stretch=1 + network.prompts.joining_tokens / self.vit.shape.tokens,
            other_bytes=0 if network.other is None else network.other.image_bytes,
        )

    def plan(self, images: int, host_bytes: int) -> Plan:
        workloads = [self.workload(images)]
        [plan] = self.engine.plan(
            self.vit, workloads, warm_up=lambda _: self.warm_up(), host_bytes=host_bytes
        )
        return plan

    def encode(self, plan: Plan, views: Iterable[Pixels]) -> Generator[Floats, None, None]:
        @torch.no_grad()
        def encode(views: Sequence[Pixels]) -> Floats:
            return finite(self._settled_tokens(self.pixels(views)).cpu().numpy())

        # In int8, the last digits that a batch changes would be rounded into different answers.
        size = 1 if self.engine.runtime.precision == "int8" else plan.micro_batch
        yield from in_lanes(plan.lanes, encode, chunks(views, size))

    @torch.no_grad()
    def attend(self, view: Pixels) -> tuple[Floats, Floats | None]:
        encoding = self.network.encode(self.vit, self.pixels([view]), prompted=self.prompted)
        [scores] = encoding.patch_scores.cpu().numpy()
        whole = len(scores) == self.vit.shape.patches
        return finite(self._tokens_of(encoding).cpu().numpy()), scores if whole else None

    def counting_multiply_adds(self) -> AbstractContextManager[Callable[[], int]]:
        return counting_multiply_adds(self.vit)

    def warm_up(self) -> None:
        if not self._warm:
            with torch.no_grad():
                self.tokens(self.pixels([self.blank_view()]))
            self._warm = True

    def _tokens_of(self, encoding: Encoding) -> Tensor:
        if (patches := encoding.for_places) is None:
            return encoding.pooled
        directions = patches / ((patches * patches).sum(2, keepdim=True) + 1e-12) ** 0.5
        return torch.cat([encoding.pooled, self._place_weights @ directions], dim=1)

    @cached_property
    def _place_weights(self) -> Tensor:
        return self.engine.upload(self.vit.shape.place_weights())

    @cached_property
    def _scaling(self) -> Tensor:
        """The mean and the deviation of each channel's bytes: [2, 3, 1, 1]."""
        scaling = np.array([self.normalisation.mean, self.normalisation.std], np.float32)
        return self.engine.upload(255 * scaling[..., None, None])

    @property
    def _settled_tokens(self) -> Callable[[Tensor], Tensor]:
        """`tokens`, as a CUDA graph where one may be used."""
        # A graph holds memory that no plan allows for, and needs weights that no longer train.
        runtime = self.engine.runtime
        graphs = runtime.on_gpu and runtime.memory.cap is None and self.previous is None
        return self._graphed if graphs else self.tokens

    @cached_property
    def _graphed(self) -> GraphedFunction:
        twin = replace(self)  # a cycle of references to this encoder would keep its memory
        return GraphedFunction(twin.tokens)


@dataclass(frozen=True)
class NetworkHead:
    """A network's own head, on the arrays that encoders give."""

    encoder: TorchEncoder

    @property
    def module(self) -> LinearHead | ProjectionHead:
        assert isinstance(self.encoder.network.head, LinearHead | ProjectionHead)
        return self.encoder.network.head

    def read(self, tokens: Floats) -> Floats:
        return tokens[:, 0]

    @torch.no_grad()
    def answer(self, tokens: Floats) -> Answers:
        answers = self.module.answer(self.encoder.engine.upload(tokens)[:, 0])
        return Answers(*(each.cpu().numpy() for each in answers))
