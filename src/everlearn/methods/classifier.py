"""A network on its backbone and engine: everything between decoded images and class scores."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from everlearn.backbone.config import Normalisation
from everlearn.backbone.vit import ViT
from everlearn.engine.engine import Engine, Workload
from everlearn.engine.lanes import in_lanes
from everlearn.engine.plans import Plan
from everlearn.images.decode import Pixels
from everlearn.keyed import Key
from everlearn.methods.network import Network
from everlearn.methods.recipe import Recipe
from everlearn.streams import chunks

LARGEST_BATCH = 64


@dataclass
class Classifier:
    network: Network
    vit: ViT
    normalisation: Normalisation
    engine: Engine
    _rehearsed: bool = field(default=False, init=False)

    @classmethod
    def untaught(
        cls, recipe: Recipe, vit: ViT, normalisation: Normalisation, engine: Engine
    ) -> "Classifier":
        network = Network(recipe, vit.shape)
        return cls(network.to(engine.device), engine.prepare(vit), normalisation, engine)

    def grown(self, new_classes: int, key: Key) -> "Classifier":
        """A copy, ready to train on the next task, so that a failure leaves this one whole."""
        network = copy.deepcopy(self.network)
        network.begin_task(new_classes, key)
        return replace(self, network=network)

    def pixels(self, views: Sequence[Pixels]) -> Tensor:
        """Decoded images -> normalised [B, 3, size, size] on the device."""
        device, scaling = self.engine.device, self.normalisation
        mean, std = 255 * torch.tensor([scaling.mean, scaling.std], device=device)[..., None, None]
        planes = torch.from_numpy(np.stack(views)).to(device).permute(0, 3, 1, 2)
        return planes.to(torch.float32, memory_format=torch.contiguous_format).sub_(mean).div_(std)

    def blank_view(self) -> Pixels:
        return np.zeros((self.vit.shape.size, self.vit.shape.size, 3), np.uint8)

    def plan(self, images: int, reading_bytes: int) -> Plan:
        """How to score this many images. Raises if there is no way."""
        workload = Workload(min(images, LARGEST_BATCH), lane_bytes=self.network.nbytes)
        [plan] = self.engine.plan(
            self.vit, [workload], rehearse=self._rehearse, host_bytes=reading_bytes
        )
        return plan

    def best(self, plan: Plan, views: Iterable[Pixels]) -> Iterator[tuple[int, float]]:
        """For each decoded image, its best class's number and that class's softmax share."""
        for answers in in_lanes(plan.lanes, self._best, chunks(views, plan.micro_batch)):
            yield from answers

    @torch.no_grad()
    def _best(self, views: Sequence[Pixels]) -> list[tuple[int, float]]:
        scores, classes = self.network(self.vit, self.pixels(views)).softmax(dim=-1).max(dim=-1)
        return list(zip(classes.tolist(), scores.tolist(), strict=True))

    def _rehearse(self, vit: ViT) -> None:
        if not self._rehearsed:  # once is enough, and a camera asks for one image at a time
            self._best([self.blank_view()])
            self._rehearsed = True
