"""A network on its backbone and engine: everything between decoded images and class scores."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from everlearn.backbone.config import Normalisation
from everlearn.backbone.vit import ViT
from everlearn.engine.engine import Engine
from everlearn.engine.frugal import is_finite
from everlearn.engine.graphs import Graphed
from everlearn.engine.lanes import in_lanes
from everlearn.engine.plans import Plan, Workload
from everlearn.errors import NOT_FINITE, EverlearnError
from everlearn.images.sources import Pixels
from everlearn.network.network import Network
from everlearn.results import Answer
from everlearn.streams import Result, chunks
from everlearn.task import Task

LARGEST_BATCH = 64


@dataclass
class Classifier:
    network: Network
    vit: ViT
    normalisation: Normalisation
    engine: Engine
    previous: "Classifier | None" = field(default=None, init=False)
    """What it was before the task that it is being trained on."""
    _rehearsed: bool = field(default=False, init=False)
    _one_image: tuple[int, Plan] | None = None
    """The most bytes that reading one image was allowed, and its plan. Copies keep it."""

    def copy(self) -> "Classifier":
        """Every change is made to a copy, so that a failure leaves this one whole."""
        return self.with_network(self.network.copy())

    def with_network(self, network: Network) -> "Classifier":
        vit = self.vit if network.backbone is None else network.backbone
        return replace(self, network=network, vit=vit)

    def grown(self, task: Task) -> "Classifier":
        """A copy, ready to train on the next task."""
        grown = self.copy()
        grown.network.begin_task(task)
        grown.previous = self
        return grown

    def pixels(self, views: Sequence[Pixels]) -> Tensor:
        """Decoded images -> normalised [B, 3, size, size] on the device."""
        return self.normalised(self.engine.upload(np.stack(views)))

    def normalised(self, images: Tensor) -> Tensor:
        """Bytes [B, size, size, 3] -> [B, 3, size, size]"""
        mean, std, planes = self._scaling[0], self._scaling[1], images.permute(0, 3, 1, 2)
        return planes.to(torch.float32, memory_format=torch.contiguous_format).sub_(mean).div_(std)

    def blank_view(self) -> Pixels:
        return np.zeros((self.vit.shape.size, self.vit.shape.size, 3), np.uint8)

    def workload(self, images: int) -> Workload:
        """Of a pass with no gradient."""
        network = self.network
        return Workload(
            batch=min(images, LARGEST_BATCH),
            lane_bytes=network.nbytes,
            stretch=1 + network.prompts.joining_tokens / self.vit.shape.tokens,
            other_bytes=0 if network.other is None else network.other.image_bytes,
        )

    def plan(self, images: int, reading_bytes: int) -> Plan:
        """How to score this many images. Raises if there is no way."""
        # A camera asks for one at a time, and planning would be a twentieth of each answer.
        if images == 1 and self._one_image and reading_bytes <= self._one_image[0]:
            return self._one_image[1]
        [plan] = self.engine.plan(
            self.vit,
            [self.workload(images)],
            rehearse=lambda _: self.rehearse(),
            host_bytes=reading_bytes,
        )
        if images == 1:
            self._one_image = reading_bytes, plan
        return plan

    def best(self, plan: Plan, views: Iterable[Pixels]) -> Iterator[Answer]:
        """The best class of each decoded image."""
        return self._each(plan, self._best, views)

    @torch.no_grad()
    def attending(self, view: Pixels) -> tuple[Answer, list[list[float]] | None]:
        """With each patch's score over the highest, by rows. Merged patches have no place."""
        head, shape = self.network.answering, self.vit.shape
        encoding = self.network.encoded(self.vit, self.pixels([view]), head)
        [answer] = self._answers(head.read(encoding))
        if (scores := encoding.patch_scores).shape[1] < shape.patches:
            return answer, None
        shares = scores / scores.max().clamp(min=1e-30)
        return answer, shares.view(-1, shape.size // shape.patch).tolist()

    def features(
        self, plan: Plan, views: Iterable[Pixels], *, prompted: bool = True
    ) -> Iterator[Tensor]:
        """What the head reads of each decoded image, [F]."""

        @torch.no_grad()
        def features(views: Sequence[Pixels]) -> Tensor:
            read = self.network.features if prompted else self.network.unprompted
            return _finite(read(self.vit, self.pixels(views)))

        return self._each(plan, features, views)

    def rehearse(self) -> None:
        if not self._rehearsed:
            with torch.no_grad():
                pixels = self.pixels([self.blank_view()])
                self.network.head.answer(self.network.features(self.vit, pixels))
            self._rehearsed = True

    @cached_property
    def _scaling(self) -> Tensor:
        scaling = np.array([self.normalisation.mean, self.normalisation.std], np.float32)
        return self.engine.upload(255 * scaling[..., None, None])

    @cached_property
    def _settled_features(self) -> Callable[[Tensor], Tensor]:
        """Those that the answering head reads, once the network has stopped changing."""
        features = partial(self.network.answering_features, self.vit, head=self.network.answering)
        # A graph holds memory of its own, which no plan allows for.
        graphs = self.engine.device.type == "cuda" and self.engine.cap is None
        return Graphed(features) if graphs else features

    @torch.no_grad()
    def _best(self, views: Sequence[Pixels]) -> list[Answer]:
        return self._answers(self._settled_features(self.pixels(views)))

    def _answers(self, features: Tensor) -> list[Answer]:
        label, scores, _, unknown = self.network.answering.answer(_finite(features))
        columns = (label, scores.gather(1, label[:, None])[:, 0], unknown)
        return list(map(Answer, *(column.tolist() for column in columns)))

    def _each(
        self, plan: Plan, work: Callable[[list[Pixels]], Iterable[Result]], views: Iterable[Pixels]
    ) -> Iterator[Result]:
        for results in in_lanes(plan.lanes, work, chunks(views, plan.micro_batch)):
            yield from results


def _finite(features: Tensor) -> Tensor:
    if not is_finite(features):
        raise EverlearnError(NOT_FINITE)
    return features
