"""One question that a box answers: a model that looks at a region of a source's frames."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from everlearn.box.config import SensorSettings
from everlearn.core.model_file import FollowedFile
from everlearn.core.predict import PredictingModel
from everlearn.core.watched_model import WatchedModel
from everlearn.errors import EverlearnError
from everlearn.images.views import Region
from everlearn.names import any_spelling
from everlearn.results import Prediction
from everlearn.video.classifying import FrameClassifier, FrameModel
from everlearn.video.debouncing import Debouncer
from everlearn.video.decoding import DecodedFrame
from everlearn.video.frames import Frame
from everlearn.video.mqtt import Publisher
from everlearn.video.saving import UnsureFrames
from everlearn.video.watching import Sight, Watcher

UNTAUGHT = "nothing has been taught yet"


class Sensor:
    """Only its camera's thread calls `see`. Others may read it, and move its region."""

    def __init__(
        self,
        settings: SensorSettings,
        file: FollowedFile[Any],
        passes: ThreadPoolExecutor,
        unsure: UnsureFrames | None,
    ) -> None:
        """`passes` runs the backbone."""
        self.settings = settings
        self.file = file
        self.passes = passes
        self.own_region = settings.region
        """With None, the model's holds."""
        self.earlier_region: Region | None = None
        self.publisher: Publisher | None = None
        self.observers: list[Callable[[Sight], None]] = []
        self.frame: Frame | None = None
        self.answer: Prediction | None = None
        """The latest prediction that agrees with the last event."""
        self.is_changing = False
        """Whether the last frame that was classified gave another, which has yet to last."""
        classifier = FrameClassifier(self._frame_model, passes)
        self._watcher = Watcher(classifier, Debouncer(settings.hold), unsure)
        self._aimed = file.model, self.own_region, self.model
        """The model within the region, after those two. It stays the same object while they do."""
        self._watched: WatchedModel | None = None
        self._classes = file.model.classes

    @property
    def name(self) -> str:
        return self.settings.name

    @property
    def model(self) -> PredictingModel:
        """It never waits, even while a changed file is being opened."""
        model: PredictingModel = self.file.model
        return model.within(self.own_region)

    def picture(self) -> DecodedFrame:
        """The latest frame's."""
        frame = self.frame
        if frame is None or frame.fault:
            raise EverlearnError("The camera gives no picture at the moment.")
        image: DecodedFrame = frame.image
        return image

    @property
    def problem(self) -> str | None:
        """What is wrong with its settings, now that the model has changed."""
        on, classes = self.settings.on, self.file.model.classes
        if on and classes and not any_spelling(on, classes):
            return f"Home Assistant gets no answer while nothing has the name {on!r}."
        return self._watched.problem if self._watched else None

    def see(self, frame: Frame) -> None:
        self.frame = frame
        if (classes := self.file.model.classes) is not self._classes:
            self._follow_classes(classes)
        if not classes and not frame.fault:
            self.fail(frame, UNTAUGHT)
        elif sight := self._watcher.see(frame):
            self._take(sight)

    def fail(self, frame: Frame, reason: str) -> None:
        """Take in a frame that can have no answer."""
        self._take(self._watcher.fail(frame, reason))

    def finish(self) -> None:
        """Its recording has ended."""
        if sight := self._watcher.finish():
            self._take(sight)

    def _follow_classes(self, classes: list[str]) -> None:
        self._classes = classes
        if self.answer and self.answer.label and self.answer.label not in classes:
            self._watcher.start_anew()  # a name that is gone is not held
        if self.publisher:
            self.publisher.set_classes(classes)

    def _take(self, sight: Sight) -> None:
        self.answer = sight.answer
        self.is_changing = not sight.agrees
        if sight.event and self.publisher:
            self.publisher.publish(sight.event)
        for observe in self.observers:
            observe(sight)

    def _aimed_model(self) -> PredictingModel:
        model, region = self.file.model, self.own_region
        if self._aimed[0] is not model or self._aimed[1] != region:
            self._aimed = model, region, model.within(region)
        return self._aimed[2]

    def _frame_model(self) -> FrameModel:
        if self._watched is None:  # only now, as it needs a model that has classes
            self._watched = WatchedModel(self._aimed_model, among=self.settings.among)
        return self._watched.current()
