"""A task for a projection head: training any prompts, then solving for the head."""

from collections.abc import Sequence
from contextlib import closing

import torch

from everlearn.engine.plans import Plan
from everlearn.heads.projection import ProjectionHead
from everlearn.images.decode import Source
from everlearn.images.reader import Reader
from everlearn.methods.findings import Findings
from everlearn.methods.recipe import FEATURES, Stage
from everlearn.methods.training import Trainer
from everlearn.results import OnProgress


class Solver(Trainer):
    @property
    def head(self) -> ProjectionHead:
        assert isinstance(self.network.head, ProjectionHead)
        return self.network.head

    def plan(self, reading_bytes: int) -> dict[Stage, Plan]:
        images = len(self.labels)
        return self.plan_with_features(images, self.head.fitting_bytes(images), reading_bytes)

    def run(
        self,
        plans: dict[Stage, Plan],
        sources: Sequence[Source],
        reader: Reader,
        progress: OnProgress,
    ) -> Findings:
        findings = super().run(plans, sources, reader, progress)
        features = self.head.sums.new_empty(len(sources), self.vit.shape.width)
        with closing(reader.plain_views(sources)) as views:
            for image, found in enumerate(self.classifier.features(plans[FEATURES], views)):
                features[image] = found
                progress("features", image + 1, len(sources))
        labels = torch.tensor(self.labels, device=features.device)
        self.head.add(features, labels, self.key.rng("sample"))
        return findings
