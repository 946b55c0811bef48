"""The public object for an exported model."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from everlearn.errors import NOT_FINITE, EverlearnError
from everlearn.export.session import Session
from everlearn.images.reader import Reader
from everlearn.images.sources import Source
from everlearn.images.views import Views
from everlearn.predicting import Predicting
from everlearn.results import Answer, Skipped


class Predictor(Predicting):
    """A file from `everlearn export`, which predicts and evaluates as its learner did."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._model = _Export(Session(Path(path)))


class _Export:
    def __init__(self, session: Session) -> None:
        self._session, self.classes = session, session.metadata.classes
        images = session.metadata.preprocessing
        self._reader = Reader(Views(test=images.view), images.size, threads=1, levels=images.range)

    def answer(
        self, images: Sequence[Source], skipped: dict[int, Skipped], take: Callable[[Answer], None]
    ) -> None:
        # One at a time: on a CPU a batch takes more memory, and hardly less time.
        for view in self._reader.test_views(images, skipped):
            [label], [scores], _, [unknown] = self._session.outputs([view])
            if not np.isfinite(scores).all():
                raise EverlearnError(NOT_FINITE)
            take(Answer(int(label), float(scores[label]), bool(unknown)))
