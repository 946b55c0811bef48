"""OS-Prompt++'s query-pool regularisation: a block's query should choose as a reference would."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

import torch
import torch.nn.functional as F
from msgspec import Meta
from torch import Tensor

from everlearn.backbone.other import BACKBONE, NetworkName, OtherNetwork
from everlearn.backbone.vit import ViT
from everlearn.losses.base import CrossEntropy, Examples, Objective
from everlearn.network.classifier import Classifier
from everlearn.prompts.coda import CodaPool
from everlearn.task import Task


@dataclass(frozen=True)
class QueryPool(CrossEntropy):
    name: ClassVar[str] = "qr"
    weight: Annotated[float, Meta(ge=0)] = 1e-4
    form: Literal["paper", "program"] = "paper"
    cosine: bool = True
    softmax: bool = True
    reference: NetworkName = BACKBONE
    reference_blocks: Annotated[int, Meta(ge=0)] = 0

    def build(self, classifier: Classifier, task: Task) -> Objective:
        return _Regularised(classifier, task, self)

    def distance(self, query: Tensor, reference: Tensor, keys: Tensor) -> Tensor:
        """One block's term, from [B, D], [B, D] and its pool's keys [M, D]."""
        if self.form == "program":
            return F.mse_loss(query, reference)
        both = torch.stack([query, reference])
        if self.cosine:
            both, keys = F.normalize(both, dim=-1), F.normalize(keys, dim=-1)
        ours, theirs = (both @ keys.T).softmax(dim=-1) if self.softmax else both @ keys.T
        return (ours - theirs).square().sum(dim=-1).mean()


class _Regularised(Objective):
    def __init__(self, classifier: Classifier, task: Task, settings: QueryPool) -> None:
        super().__init__(classifier, task)
        self.settings, self.other = settings, None
        if settings.reference != BACKBONE:
            given = (self.shape.width, classifier.normalisation, self.device)
            self.other = OtherNetwork(settings.reference, "loss.reference", *given)
            self.other_bytes = self.other.image_bytes

    def __call__(self, vit: ViT, examples: Examples) -> Tensor:
        pool, settings = self.network.prompts, self.settings
        assert isinstance(pool, CodaPool)
        reference = self._reference(vit, examples.pixels)
        seen = self.run(vit, self.input(vit, examples))
        pairs = zip(seen.queries.asked.values(), pool.joined("keys"), strict=True)
        term = sum(settings.distance(query, reference, keys) for query, keys in pairs)
        return self.usual_loss(seen, examples) + settings.weight * term

    @torch.no_grad()
    def _reference(self, vit: ViT, pixels: Tensor) -> Tensor:
        if self.other is not None:
            return self.other(pixels)
        blocks = self.settings.reference_blocks or self.shape.depth
        return vit.class_token_after(blocks, vit.embed(pixels))
