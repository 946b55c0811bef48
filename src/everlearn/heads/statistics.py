"""A head worked out from class statistics, so that old and new classes meet on equal terms."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

import torch
import torch.nn.functional as F
from msgspec import Meta
from torch import Tensor, nn

from everlearn.backbone.vit import Architecture, Encoding
from everlearn.heads.answers import Answers
from everlearn.heads.calibration import FACTORS, Calibration, Scored
from everlearn.heads.moments import Moments
from everlearn.heads.whitened import ABSENT, Whitened
from everlearn.task import Task

# Logits before calibration, which are also those that prompts train against.
COSINE_SCALE = 16
LINEAR_SCALE = 1 / 16
# Scores shift as a model grows. At this power, its latest quarter of images carries most weight.
AGEING = 3
# Mean patches vary less between images than class tokens do, so shrinkage would drown them.
PATCH_LENGTH = 2
# Features under trained prompts were seen to need less whitening than plain ones, until there are
# a few images for each feature.
PROMPTED_SHRINKAGE, IMAGES_A_FEATURE = 0.5, 3
# A scatter of few views is mostly their luck, and more of a small task's cost little.
TASK_VIEWS, MOST_VIEWS = 256, 6


@dataclass(frozen=True)
class Statistics:
    name: ClassVar[str] = "statistics"
    features: Literal["class", "joined"] = "joined"
    score: Literal["cosine", "linear", "plain-cosine"] = "cosine"
    shrinkage: Annotated[float, Meta(ge=0.01, le=1)] = 0.1
    views: Annotated[int, Meta(ge=1, le=8)] = 2

    def build(self, shape: Architecture) -> "StatisticsHead":
        return StatisticsHead(self, shape.width * (3 if self.features == "joined" else 1))


class StatisticsHead(nn.Module):
    """It reads the leading `features` of those that its settings name."""

    counts: Tensor
    means: Tensor
    scatter: Tensor
    images: Tensor
    whitened: Whitened

    def __init__(self, settings: Statistics, features: int, *, prompted: bool = False) -> None:
        super().__init__()
        self.settings, self.prompted, self.calibration = settings, prompted, Calibration()
        shapes = [(0,), (0, features), (features, features), ()]
        for name, shape in zip(Moments._fields, shapes, strict=True):
            self.register_buffer(name, torch.zeros(shape))

    @property
    def moments(self) -> Moments:
        return Moments(self.counts, self.means, self.scatter, self.images)

    @moments.setter
    def moments(self, moments: Moments) -> None:
        self.counts, self.means, self.scatter, self.images = moments
        self.whitened = Whitened(moments, self.shrinkage)

    @property
    def shrinkage(self) -> float:
        if not self.prompted:
            return self.settings.shrinkage
        plenty = float(self.images) / (IMAGES_A_FEATURE * len(self.scatter))
        return max(self.settings.shrinkage, PROMPTED_SHRINKAGE / max(plenty, 1))

    def begin_task(self, task: Task) -> None:
        self.moments = self.moments.grown(task.new_classes)

    def restored(self, classes: int) -> None:
        try:
            self.moments = self.moments
        except torch.linalg.LinAlgError as error:  # type: ignore[attr-defined]
            raise ValueError("its scatter is not that of any features") from error

    def keep(self, classes: list[int]) -> None:
        self.moments = self.moments.kept(classes)

    def trained(self) -> list[nn.Parameter]:
        return []

    def views_for(self, images: int) -> int:
        """Of each image of a task. One that is asked for stays one, which means no crops."""
        views = self.settings.views
        if views == 1 or self.images >= len(self.scatter):
            return views
        return max(views, min(TASK_VIEWS // images, MOST_VIEWS))

    def read(self, encoding: Encoding) -> Tensor:
        if self.settings.features == "class":
            return encoding.class_token
        patches = PATCH_LENGTH * F.normalize(encoding.mean_patches, dim=-1).flatten(1)
        joined = torch.cat([F.normalize(encoding.class_token, dim=-1), patches], dim=1)
        return joined[:, : len(self.scatter)]

    def forward(self, features: Tensor) -> Tensor:
        """[B, F] -> logits before calibration [B, C]."""
        return self._logits(features, self.whitened.similarities(features))

    def _logits(self, features: Tensor, similarities: Tensor) -> Tensor:
        if self.settings.score == "cosine":
            return COSINE_SCALE * similarities
        if self.settings.score == "plain-cosine":
            cosines = F.normalize(features, dim=-1) @ F.normalize(self.means, dim=-1).T
            return COSINE_SCALE * cosines.masked_fill(self.whitened.absent, ABSENT)
        return LINEAR_SCALE * self.whitened.discriminants(features)

    def answer(self, features: Tensor) -> Answers:
        similarities = self.whitened.similarities(features)
        logits = FACTORS[self.calibration.best_factor()] * self._logits(features, similarities)
        classes = logits.argmax(dim=-1)
        to_best = similarities.gather(1, classes[:, None])[:, 0]
        unknown = to_best < self.calibration.threshold()
        return Answers(classes, logits.softmax(dim=-1), to_best, unknown)

    def loss(self, features: Tensor, labels: Tensor, task_classes: Tensor) -> Tensor:
        """Mean cross-entropy among all classes. The head stays fixed, and only features move."""
        return F.cross_entropy(self(features[:, : len(self.scatter)]), labels)

    def scored(self, features: Tensor, labels: Tensor) -> Scored:
        similarities = self.whitened.similarities(features)
        logits = self._logits(features, similarities)
        return Scored.of(logits, similarities, labels, known=self.counts[labels] > 0)

    def adopt(self, moments: Moments, held_out: Scored) -> None:
        """End a task, with its images added and what those held out showed."""
        self.calibration.add(held_out, old_weight=float(self.images / moments.images) ** AGEING)
        self.moments = moments

    def for_prompts(self, width: int) -> "StatisticsHead":
        """An empty head for prompts on trial, which leave the later mean patch nothing to add."""
        return StatisticsHead(self.settings, min(len(self.scatter), 2 * width), prompted=True)

    def on(self, moments: Moments) -> "StatisticsHead":
        """An uncalibrated head of the same kind on other moments."""
        head = StatisticsHead(self.settings, 0, prompted=self.prompted)
        head.moments = moments
        return head
