"""What a request acts on: one of the served models, and perhaps one of its sensors."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, HTTPException, Query, Request

from everlearn.box.box import Box
from everlearn.box.sensor import Sensor
from everlearn.errors import SettingError
from everlearn.images.views import Region
from everlearn.names import listed
from everlearn.serve.classes import Accuracy
from everlearn.serve.inbox import BOX_BYTES, Inbox
from everlearn.serve.jobs import JobQueue
from everlearn.serve.metrics import Metrics
from everlearn.serve.predicting import PredictionBatcher
from everlearn.serve.served import ServedModel


class ModelWorkers:
    """A served model, with the threads that answer for it, teach it and change it."""

    def __init__(self, served: ServedModel, metrics: Metrics) -> None:
        self.served = served
        self.batcher = PredictionBatcher(served)
        self.jobs = JobQueue(served, metrics.task_ended)
        # As for predictions, one thread keeps the memory flat.
        self.amending = ThreadPoolExecutor(1, "everlearn-amend")
        self._accuracy = Accuracy("", {})

    def accuracy(self) -> Accuracy:
        def latest() -> Accuracy:
            if (loaded := self.served.current()).version != self._accuracy.version:
                self._accuracy = Accuracy.of(loaded)
            return self._accuracy

        return self.amending.submit(latest).result()


@dataclass(frozen=True)
class Target:
    model: ModelWorkers
    sensor: Sensor | None = None
    inbox: Inbox | None = None

    @property
    def region(self) -> Region | None:
        """That for an uploaded image which names none. With None, the model's own."""
        return self.sensor.own_region if self.sensor else None


class Targets:
    def __init__(self, served: ServedModel | Box, metrics: Metrics) -> None:
        self.sensors: dict[str, Target] = {}
        if isinstance(served, ServedModel):
            self.models = [ModelWorkers(served, metrics)]
            self.first = Target(self.models[0])
            return
        models: dict[ServedModel, ModelWorkers] = {}
        for sensor in served.sensors:
            assert isinstance(sensor.file, ServedModel)
            if sensor.file not in models:
                models[sensor.file] = ModelWorkers(sensor.file, metrics)
            inbox = Inbox(sensor, BOX_BYTES // len(served.sensors))
            self.sensors[sensor.name] = Target(models[sensor.file], sensor, inbox)
        self.models = list(models.values())
        self.first = next(iter(self.sensors.values()))

    def named(self, sensor: str | None) -> Target:
        """Among several, a guess could teach or change the wrong model."""
        if sensor is None:
            if len(self.sensors) > 1:
                raise SettingError(f"Add the parameter `sensor`, one of {listed(self.sensors)}.")
            return self.first
        if sensor not in self.sensors:
            raise HTTPException(404, "There is no such sensor. /sensors lists them.")
        return self.sensors[sensor]


SensorName = Annotated[str | None, Query(description="Needed where there are several.")]


async def _target(request: Request, sensor: SensorName = None) -> Target:
    targets: Targets = request.app.state.targets
    return targets.named(sensor)


Chosen = Annotated[Target, Depends(_target)]
