"""What training minimises: cross-entropy with the prompts' key loss, and the papers' additions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from everlearn.recipes.parts import BACKBONE, Consistency, Distillation, QueryPool, Sampler
from everlearn.recipes.task import Task
from everlearn.runtime.random import Key
from everlearn.train.encoder import TorchEncoder
from everlearn.train.heads import FixedHead, LinearHead
from everlearn.train.network import EmbeddedImages, PromptedPass
from everlearn.train.pools import CodaPool, TaskTokens
from everlearn.train.prompts import CURRENT
from everlearn.train.timm_network import TimmNetwork
from everlearn.train.vit import ViT


@dataclass(frozen=True)
class Examples:
    """A micro-batch."""

    pixels: Tensor
    labels: Tensor
    batch: int
    """How many images the whole batch has."""
    sampler: Sampler
    key: Key
    epoch: int
    images: Sequence[int]

    def rngs(self, purpose: str) -> list[np.random.Generator]:
        """A generator for each image, the same in whichever micro-batch the image falls."""
        return [self.key.rng(purpose, self.epoch, image) for image in self.images]


class PreviousOutputs(NamedTuple):
    """What the model from before the task makes of some images."""

    features: Tensor
    """[B, D], the class token."""
    logits: Tensor | None
    """[B, known classes], if it has a linear head."""


class Objective:
    """A loss for one task. Calling it gives the mean over a micro-batch, and changes nothing."""

    other_bytes = 0
    """What one image takes in a network of the loss's own."""

    def __init__(self, encoder: TorchEncoder, task: Task) -> None:
        self.task = task
        self.network = encoder.network
        self.engine = encoder.engine
        self._previous = encoder.previous if task.known else None
        self.device = encoder.engine.device
        self.shape = encoder.vit.shape
        self.classes = torch.tensor(task.classes, device=self.device)
        self.weights: list[Tensor] = []
        """The weights of throwaway heads, which train along and end with the task."""
        head = self.network.head
        # A projection is solved for and has no gradient to give.
        self.head = head if isinstance(head, LinearHead | FixedHead) else self.throwaway_head()

    def __call__(self, vit: ViT, examples: Examples) -> Tensor:
        return self.usual_loss(self.run(vit, self.input(vit, examples)), examples)

    def input(self, vit: ViT, examples: Examples) -> EmbeddedImages:
        """The images' tokens, with the patches that this stage's sampler keeps."""
        drawn = [rng.gumbel(size=self.shape.patches) for rng in examples.rngs("patches")]
        noise = self.engine.upload(np.array(drawn, np.float32))
        return self.network.input(vit, examples.pixels, examples.sampler, noise)

    def run(self, vit: ViT, given: EmbeddedImages) -> PromptedPass:
        """A pass under the current task's prompts."""
        tasks = torch.full((len(given.tokens),), CURRENT, device=self.device)
        return self.network.prompted(vit, given, tasks)

    @torch.no_grad()
    def previous(self, examples: Examples) -> PreviousOutputs | None:
        """What the model from before the task makes of the images, or None if it knew no class."""
        old = self._previous
        if old is None:
            return None
        features = old.network.encode(old.vit, examples.pixels).class_token
        head = old.network.head
        return PreviousOutputs(features, head(features) if isinstance(head, LinearHead) else None)

    def usual_loss(self, seen: PromptedPass, examples: Examples) -> Tensor:
        """The pass's cross-entropy, plus the loss of the pool's keys if it has one."""
        keys = self.network.prompts.key_loss(seen.queries, examples.labels, examples.batch)
        return self.head.loss(seen.features, examples.labels, self.classes) + keys

    def throwaway_head(self) -> LinearHead:
        """A new linear head that trains along with the task, and is not kept."""
        head = LinearHead(self.shape.width, masked=True).to(self.device, torch.float32)
        head.begin_task(self.task, "throwaway head")
        self.weights += head.requires_grad_().trained()
        return head


class _DistillationObjective(Objective):
    """Learning without Forgetting (Li and Hoiem, ECCV 2016): old logits are held in place."""

    def __init__(self, encoder: TorchEncoder, task: Task, settings: Distillation) -> None:
        super().__init__(encoder, task)
        self.settings = settings

    def __call__(self, vit: ViT, examples: Examples) -> Tensor:
        temperature = self.settings.temperature
        old = self.previous(examples)
        assert old is not None
        assert old.logits is not None
        targets = old.logits / temperature
        seen = self.run(vit, self.input(vit, examples))
        logits = self.head(seen.features)[:, : self.task.known] / temperature
        term = F.cross_entropy(logits, targets.softmax(dim=-1))
        return self.usual_loss(seen, examples) + self.settings.weight * term


class _QueryPoolObjective(Objective):
    """OS-Prompt++'s query-pool term: a block's query should choose as a reference would."""

    def __init__(self, encoder: TorchEncoder, task: Task, settings: QueryPool) -> None:
        super().__init__(encoder, task)
        self.settings = settings
        self.other = None
        if settings.reference != BACKBONE:
            self.other = TimmNetwork(
                settings.reference,
                "loss.reference",
                self.shape.width,
                encoder.normalisation,
                self.device,
            )
            self.other_bytes = self.other.image_bytes

    def __call__(self, vit: ViT, examples: Examples) -> Tensor:
        settings = self.settings
        pool = self.network.prompts
        assert isinstance(pool, CodaPool)
        reference = self._reference(vit, examples.pixels)
        seen = self.run(vit, self.input(vit, examples))
        pairs = zip(seen.queries.asked.values(), pool.joined("keys"), strict=True)
        term = sum(query_distance(settings, query, reference, keys) for query, keys in pairs)
        return self.usual_loss(seen, examples) + settings.weight * term

    @torch.no_grad()
    def _reference(self, vit: ViT, pixels: Tensor) -> Tensor:
        if self.other is not None:
            return self.other(pixels)
        blocks = self.settings.reference_blocks or self.shape.depth
        return vit.class_token_after(blocks, vit.embed(pixels))


class _ConsistencyObjective(Objective):
    """C-Prompt's losses: earlier heads stay quiet on new images, and any task's prompts will do.

    A task's head is its classes' rows of the one linear layer.
    """

    def __init__(self, encoder: TorchEncoder, task: Task, settings: Consistency) -> None:
        super().__init__(encoder, task)
        prompts, head = self.network.prompts, self.network.head
        assert isinstance(prompts, TaskTokens)
        assert isinstance(head, LinearHead)
        self.settings = settings
        self.tasks = len(prompts.tokens)
        self.kept_head = head
        self.head = self.throwaway_head()
        routes = prompts.routes
        absent = ~torch.isin(routes.classes, self.classes)  # a class that comes again is current
        rows = (routes.classes[absent & (routes.tasks == old)] for old in range(self.tasks - 1))
        self.earlier_heads = [each for each in rows if len(each)]

    def __call__(self, vit: ViT, examples: Examples) -> Tensor:
        head = self.kept_head
        given = self.input(vit, examples)
        seen = self.run(vit, given)
        logits = F.linear(seen.features, head.weight.detach(), head.bias.detach())
        best = logits[:, self.classes].amax(dim=-1)
        terms = [smoothing(self.settings, logits[:, rows], best) for rows in self.earlier_heads]

        drawn = [rng.integers(self.tasks) for rng in examples.rngs("task")]
        under_any = self.network.prompted(vit, given, self.engine.upload(np.array(drawn)))
        return (
            self.usual_loss(seen, examples)
            + self.settings.weight * sum(terms) / max(1, len(terms))
            + head.loss(under_any.features, examples.labels, self.classes)
        )


def query_distance(settings: QueryPool, query: Tensor, reference: Tensor, keys: Tensor) -> Tensor:
    """One block's term, from [B, D], [B, D] and its pool's keys [M, D]."""
    if settings.form == "program":
        return F.mse_loss(query, reference)
    both = torch.stack([query, reference])
    if settings.cosine:
        both, keys = F.normalize(both, dim=-1), F.normalize(keys, dim=-1)
    scores = both @ keys.T
    ours, theirs = scores.softmax(dim=-1) if settings.softmax else scores
    return (ours - theirs).square().sum(dim=-1).mean()


def smoothing(settings: Consistency, earlier: Tensor, best_current: Tensor) -> Tensor:
    """One earlier head's term, from its logits [B, C] and the current head's best [B]."""
    beaten = best_current > earlier.amax(dim=-1) + settings.margin
    temperatures = torch.where(beaten, 1, settings.temperature).to(earlier)
    softened = earlier.detach() / temperatures[:, None]
    return F.cross_entropy(earlier, softened.softmax(dim=-1))


def build_objective(loss: Any, encoder: TorchEncoder, task: Task) -> Objective:
    if hasattr(loss, "build"):  # it was added from outside
        return loss.build(encoder, task)
    if type(loss) is QueryPool:
        return _QueryPoolObjective(encoder, task, loss)
    if type(loss) is Consistency:
        return _ConsistencyObjective(encoder, task, loss)
    if type(loss) is Distillation and task.known:
        return _DistillationObjective(encoder, task, loss)
    return Objective(encoder, task)
