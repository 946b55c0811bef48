"""The model that a watch answers with, which keeps up with its owner and with its file."""

import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from everlearn.core.model_file import FollowedFile
from everlearn.core.predict import PredictingModel, predict
from everlearn.errors import EverlearnError
from everlearn.images.views import Region, RegionLike
from everlearn.results import Prediction
from everlearn.runtime.files import Stamp
from everlearn.video.classifying import FrameModel

KEEPING_OLD = "Watching with the model as it was."
TOP = 3

log = logging.getLogger(__name__)


class WatchedModel:
    def __init__(
        self,
        own_model: Callable[[], PredictingModel],
        path: Path | None = None,
        own_stamp: Callable[[], Stamp] = tuple,
        *,
        region: RegionLike | None = None,
        among: object,
    ) -> None:
        """`own_model` gives the program's model of the moment, which came from `path` if any.

        `own_stamp` gives that file's stamp when the program last read or wrote it.
        """
        self._own_model = own_model
        self._own_stamp = own_stamp
        self._last_own = latest = own_model()
        self._region = region
        self._among = list(among) if isinstance(among, Iterator) else among
        self._file: FollowedFile[PredictingModel] | None = None
        if path:
            self._file = FollowedFile(
                path,
                latest,
                own_stamp(),
                reopen=lambda last: last.reopened(path),
                warning=KEEPING_OLD,
            )
            self._file.refresh()  # first, as `among` may name a class that only the file has
            latest = self._file.model
        self.problem: str | None = None
        """Why it answers with an earlier model."""
        self._frame_model = self._for_frames(latest)

    def current(self) -> FrameModel:
        """The same object for as long as nothing has changed."""
        own = self._own_model()
        try:
            if own is not self._last_own:
                self._last_own = own
                self._frame_model = self._for_frames(own)
                if self._file:
                    self._file.take_over(own, self._own_stamp())
            elif self._file and self._file.refresh():
                self._frame_model = self._for_frames(self._file.model)
                log.info("Took up the changed %s.", self._file.path)
        except EverlearnError as error:
            self.problem = f"{KEEPING_OLD} {error}"
            log.warning("%s", self.problem)
        return self._frame_model

    def _for_frames(self, model: PredictingModel) -> FrameModel:
        """Raises if the model has no classes, or lacks one that `among` names."""
        model = model.within(self._region)
        predict(model, [], among=self._among)
        self.problem = None

        def predict_one(image: Any, region: Region | None) -> Prediction:
            return predict(model.within(region), [image], top=TOP, among=self._among)[0]

        return FrameModel(model.reader, predict_one)
