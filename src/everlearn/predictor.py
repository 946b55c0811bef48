"""The public objects that answer: `Predictor`, and what it shares with `Learner`."""

import os
from collections.abc import Generator
from pathlib import Path

from everlearn.core.exported_model import ExportedModel
from everlearn.core.predict import PredictingModel, all_features, all_scores, evaluate, predict
from everlearn.images.find import Data, Images, Labels, find_images, find_labelled
from everlearn.images.views import RegionLike
from everlearn.model.arrays import Floats
from everlearn.results import Evaluation, Event, OnProgress, Prediction, no_progress
from everlearn.runtime.files import Stamp, stamp_of
from everlearn.video.saving import MOST_KEPT, UnsureFrames
from everlearn.video.sources import Watchable
from everlearn.video.watching import watch


class BasePredictor:
    """Predicting, evaluating and watching, alike for a learner and for an exported model."""

    def __init__(
        self, loaded: PredictingModel, path: Path | None = None, stamp: Stamp = ()
    ) -> None:
        # Each call takes the model once, since another thread may put a new one in its place.
        self._loaded = loaded
        # The file that it came from, as it was when last read or written here. A watch follows it.
        self._path = path and path.absolute()
        self._stamp = stamp

    @property
    def classes(self) -> list[str]:
        """The known classes, in the order that they were first taught."""
        return list(self._loaded.classes)

    @property
    def version(self) -> str | None:
        """Names the model's state. Only an export of format 1 has none."""
        return self._loaded.version

    def predict(
        self,
        images: Images,
        *,
        top: int | None = None,
        among: Labels | None = None,
        region: RegionLike | None = None,
        progress: OnProgress = no_progress,
    ) -> list[Prediction]:
        """A prediction for each path, bytes, PIL image, array or tensor, and each file in a folder.

        `top` adds that many of the best classes. `among` names the only classes to answer with.
        An image that cannot be read keeps its place, with `error` set and no label.
        """
        return predict(
            self._loaded.within(region),
            find_images(images),
            top=top,
            among=among,
            progress=progress,
        )

    def scores(self, images: Images, *, region: RegionLike | None = None) -> Floats:
        """An array with a row for each image, and a column for each of `classes`."""
        return all_scores(self._loaded.within(region), find_images(images))

    def embed(self, images: Images, *, region: RegionLike | None = None) -> Floats:
        """An array with a row for each image: the features that the model's head reads."""
        return all_features(self._loaded.within(region), find_images(images))

    def evaluate(
        self,
        data: Data,
        labels: Labels | None = None,
        *,
        top: int | None = None,
        region: RegionLike | None = None,
        strict: bool = False,
        progress: OnProgress = no_progress,
    ) -> Evaluation:
        """Accuracy on labelled images, given as to `learn`. Classes are matched by name."""
        given = find_labelled(data, labels)
        return evaluate(
            self._loaded.within(region), given, top=top, strict=strict, progress=progress
        )

    def watch(
        self,
        source: Watchable,
        *,
        region: RegionLike | None = None,
        among: Labels | None = None,
        save_unsure: str | os.PathLike[str] | None = None,
        keep: int = MOST_KEPT,
        trust: str | os.PathLike[str] | None = None,
        hold: float = 0,
    ) -> Generator[Event, None, None]:
        """An event for each change of the answer, in a clip, a stream, a camera or any frames.

        It takes up a change to the model, or to the file that it was opened from. `save_unsure` is
        a folder for the latest `keep` frames that were unknown or unsure. `trust` is a PEM file
        with the certificate of a camera that no authority has signed. A new answer must last for
        `hold` seconds, if that is longer than it takes to be sure of it.
        """
        # It brings in all that changes a model, which would slow the start of a mere `predict`.
        from everlearn.core.watched_model import WatchedModel

        model = WatchedModel(
            lambda: self._loaded, self._path, lambda: self._stamp, region=region, among=among
        )
        unsure = None if save_unsure is None else UnsureFrames(Path(save_unsure), keep)
        return watch(source, model.current, unsure, None if trust is None else Path(trust), hold)


class Predictor(BasePredictor):
    """A file from `everlearn export`, which predicts and evaluates as its learner did."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        stamp = stamp_of(Path(path))
        super().__init__(ExportedModel(Path(path)), Path(path), stamp)
