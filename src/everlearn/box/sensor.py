"""One question that a box answers: a model that looks at a region of a source's frames."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

from everlearn.box.config import SensorSettings
from everlearn.core.model_file import FollowedFile
from everlearn.core.predict import PredictingModel
from everlearn.core.watched_model import for_frames
from everlearn.errors import EverlearnError
from everlearn.images.views import Region
from everlearn.results import Event, Prediction
from everlearn.video.decoding import DecodedFrame
from everlearn.video.frames import Frame
from everlearn.video.mqtt import Publisher
from everlearn.video.saving import UnsureFrames
from everlearn.video.watching import Debouncer, FrameClassifier, FrameModel, no_answer

UNTAUGHT = "nothing has been taught yet"


class Sight(NamedTuple):
    """What a sensor made of one frame."""

    frame: Frame
    agrees: bool
    """Whether the frame's own answer is the one that the sensor gives."""
    event: Event | None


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
        self.publisher: Publisher | None = None
        self.observers: list[Callable[[Sight], None]] = []
        self.frame: Frame | None = None
        self.answer: Prediction | None = None
        """The latest prediction that agrees with the last event."""
        self.is_changing = False
        """Whether the latest frame gave another, which has yet to last."""
        self._classifier = FrameClassifier(self._frame_model, unsure)
        self._debouncer = Debouncer(settings.hold)
        self._made: tuple[PredictingModel, Region | None, FrameModel] | None = None
        self._published: tuple[Event, list[str]] | None = None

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

    def see(self, frame: Frame) -> None:
        self.frame = frame
        if self.file.model.classes or frame.fault:
            self._take(frame, self._classifier.classify(frame))
        else:
            self._take(frame, no_answer(UNTAUGHT))

    def fail(self, frame: Frame, error: EverlearnError) -> None:
        """In place of a `see` that raised."""
        self._take(frame, no_answer(str(error).rstrip(".")))

    def _take(self, frame: Frame, prediction: Prediction) -> None:
        event = self._debouncer.update(frame, prediction)
        if agrees := self._debouncer.shows(prediction):
            self.answer = prediction
        self.is_changing = not agrees
        self._publish(event)
        for observe in self.observers:
            observe(Sight(frame, agrees, event))

    def _publish(self, event: Event | None) -> None:
        """Also when only the classes have changed, on which a binary sensor's state depends."""
        classes = self.file.model.classes
        if event is None and self._published and self._published[1] is not classes:
            event = self._published[0]
        if event and self.publisher:
            self.publisher.publish(event, classes)
            self._published = event, classes

    def _frame_model(self) -> FrameModel:
        model, region = self.file.model, self.own_region
        if not (self._made and self._made[0] is model and self._made[1] == region):
            direct = for_frames(model.within(region), self.settings.among)

            def in_turn(image: Any) -> Prediction:
                return self.passes.submit(direct.predict, image).result()

            self._made = model, region, replace(direct, predict=in_turn)
        return self._made[2]
