"""A file from `everlearn export`, opened to answer."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from everlearn.encoders.session import open_session
from everlearn.encoders.weights import finite
from everlearn.errors import EverlearnError, cause_of
from everlearn.images.reader import Reader
from everlearn.images.sources import ImageSource, Pixels
from everlearn.images.views import RegionLike, Views, parse_region
from everlearn.model.arrays import Floats
from everlearn.model.export_metadata import FEATURES, INPUT, Metadata
from everlearn.names import without_secrets
from everlearn.results import Answers, Skipped


class ExportedModel:
    """A `PredictingModel` that is one ONNX graph, from pixels to answers."""

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            shown = without_secrets(str(path))
            raise EverlearnError(
                f"There is no model file at {shown}. `everlearn export` makes one."
            )
        try:
            self._session = open_session(path)
        except EverlearnError:
            raise
        except Exception as error:  # its errors share no base class
            raise EverlearnError(
                f"ONNX Runtime cannot open {path} ({cause_of(error)[:300]}). If the file is whole, "
                "upgrade onnxruntime, or export it with a lower --opset."
            ) from error
        metadata = Metadata.of(self._session.get_modelmeta().custom_metadata_map, path)
        self.classes, images = metadata.classes, metadata.preprocessing
        self.version = metadata.version
        self._format, self._rejects = metadata.format, metadata.threshold is not None
        self.reader = Reader(
            Views(test=images.view, test_filter=images.filter),
            images.size,
            threads=1,
            levels=images.range,
            region=images.region,
        )

    def within(self, region: RegionLike | None) -> "ExportedModel":
        twin = copy.copy(self)
        twin.reader = replace(self.reader, region=parse_region(region) or self.reader.region)
        return twin

    def reopened(self, path: Path) -> "ExportedModel":
        return ExportedModel(path)

    def run(self, views: Sequence[Pixels]) -> Answers:
        given = {INPUT: np.stack(views)}
        if self._format > 1:
            return Answers(*self._session.run(list(Answers._fields), given))
        # Format 1 gives `unknown` for the best class alone. With a threshold, all others are.
        label, scores, similarity, unknown = self._session.run(list(Answers._fields[:4]), given)
        best = np.arange(len(self.classes)) == label[:, None]
        unlike = np.where(best, unknown[:, None], self._rejects)
        logits = np.log(np.maximum(scores, 1e-37)) + best  # which stays first if scores are equal
        return Answers(label, scores, similarity, unknown, logits=logits, unlike=unlike)

    def features(
        self, images: Sequence[ImageSource], skipped: dict[int, Skipped]
    ) -> Iterator[Floats]:
        if self._format == 1:
            raise EverlearnError("This export is too old to give features. Export its model again.")
        for view in self.reader.test_views(images, skipped):
            yield finite(*self._session.run([FEATURES], {INPUT: view[None]}))

    def answers(
        self, images: Sequence[ImageSource], skipped: dict[int, Skipped]
    ) -> Iterator[Answers]:
        # One at a time: on a CPU a batch takes more memory, and hardly less time.
        for view in self.reader.test_views(images, skipped):
            finite((answers := self.run([view])).scores)
            yield answers
