"""The routes of a box's sensors: what they see and say, and teaching them from their pictures."""

import secrets
from dataclasses import dataclass
from typing import Any

from fastapi import APIRouter, HTTPException
from fastapi.responses import Response
from pydantic import BaseModel, Field

from everlearn.box.config import ConfigFile
from everlearn.box.sensor import Sensor
from everlearn.core.draft import Draft
from everlearn.errors import EverlearnError
from everlearn.images.views import WHOLE_FRAME, Region, parse_region
from everlearn.model.history import version_of
from everlearn.names import any_spelling, new_name
from everlearn.results import Prediction
from everlearn.serve.inbox import Group, Inbox
from everlearn.serve.jobs import Job
from everlearn.serve.routes.requests import IMAGE, By, JobId
from everlearn.serve.spool import HeldTask, TaskRequest
from everlearn.serve.targets import Chosen, ModelWorkers, Target, Targets
from everlearn.video.frames import encode_jpeg, frame_pixels

# The shorter side of the picture that the page shows is at most one and a half times this.
LIVE_SIZE, LIVE_QUALITY = 360, 75
JPEG: dict[int | str, dict[str, Any]] = {200: {"content": {"image/jpeg": {"schema": IMAGE}}}}


@dataclass(frozen=True)
class SensorState:
    """It leaves out the source, whose address may hold a password. An error names its host."""

    name: str
    answer: Prediction | None
    """None until the first frame."""
    changing: bool
    """Whether the latest frame gave another answer, which has yet to last."""
    has_picture: bool
    class_count: int
    region: Region | None
    earlier_region: Region | None
    """The one before it was last moved, since the server started."""
    on: str | None
    """The class for which Home Assistant shows it as on."""
    problem: str | None
    to_review: int
    last_seen: str | None
    """The time of the newest picture to review."""
    recurring: int
    """How often the commonest unknown thing has come, if it keeps coming."""


@dataclass(frozen=True)
class Taken:
    id: str


class Pictures(BaseModel, extra="forbid"):
    pictures: list[str] = Field(min_length=1, description="Their ids.")


class Naming(Pictures):
    label: str
    version: str | None = Field(None, description="The label follows any rename since this one.")
    id: JobId = None
    by: By = None


class Aiming(BaseModel, extra="forbid"):
    region: Region
    by: By = None


def watch_routes(targets: Targets, config: ConfigFile | None) -> APIRouter:
    routes = APIRouter()

    @routes.get("/sensors")
    def sensors() -> list[SensorState]:
        return list(map(_state_of, targets.sensors.values()))

    @routes.get("/picture", response_class=Response, responses=JPEG)
    def live_picture(target: Chosen) -> Response:
        """What the sensor's camera shows now."""
        pixels = frame_pixels(_parts_of(target)[0].picture(), LIVE_SIZE, region=None)
        return Response(encode_jpeg(pixels, LIVE_QUALITY), media_type="image/jpeg")

    @routes.post("/region")
    def set_region(asked: Aiming, target: Chosen) -> SensorState:
        """Move the sensor's region, in the config or else in the model file."""
        sensor, _ = _parts_of(target)
        region = parse_region([round(edge, 4) for edge in asked.region])
        assert region is not None
        before = sensor.model.reader.region or WHOLE_FRAME
        if config:
            config.save_region(sensor.name, region)
            sensor.own_region = region
        elif sensor.own_region:
            raise EverlearnError(
                "everlearn was started with --region, so another could not last. Start it without."
            )
        else:
            _store_region(target.model, None if region == WHOLE_FRAME else region, asked.by)
        if region != before:
            sensor.earlier_region = before
        return _state_of(target)

    @routes.get("/review")
    def review(target: Chosen) -> list[Group]:
        """One picture of each recent event, grouped by likeness, with the doubtful first."""
        return _parts_of(target)[1].groups()

    @routes.post("/pictures", status_code=201)
    def take_picture(target: Chosen) -> Taken:
        """Keep what the sensor sees now, in memory, to be taught."""
        return Taken(_parts_of(target)[1].take().id)

    @routes.get("/pictures/{id}", response_class=Response, responses=JPEG)
    def kept_picture(id: str, target: Chosen) -> Response:
        for picture in _parts_of(target)[1].find([id]):
            return Response(picture.jpeg, media_type="image/jpeg")
        raise HTTPException(404, "That picture is gone.")

    @routes.post("/dismiss")
    def dismiss(asked: Pictures, target: Chosen) -> SensorState:
        _parts_of(target)[1].dismiss(set(asked.pictures))
        return _state_of(target)

    @routes.post("/teach", status_code=202)
    def teach(asked: Naming, target: Chosen) -> Job:
        """Start a task with pictures that the sensor has kept."""
        jobs = target.model.jobs
        digest = version_of(asked.label, sorted(asked.pictures))
        if asked.id and (job := jobs.resent(asked.id, digest)):
            return job
        jobs.require_able()

        def start(jpegs: list[bytes]) -> Job:
            order = TaskRequest(
                id=asked.id or secrets.token_hex(8),
                names=[f"picture {number}" for number in range(1, len(jpegs) + 1)],
                labels=[new_name(asked.label)] * len(jpegs),
                epochs=None,
                seed=0,
                region=WHOLE_FRAME,
                cut_to=None if target.region == WHOLE_FRAME else target.region,
                version=asked.version or target.model.served.current().version,
                by=asked.by,
                digest=digest,
            )
            return jobs.start(HeldTask(jpegs, order))

        return _parts_of(target)[1].teach(set(asked.pictures), start)

    return routes


def _parts_of(target: Target) -> tuple[Sensor, Inbox]:
    if not (target.sensor and target.inbox):
        raise HTTPException(404, "This server has no camera. Start it with --camera or --config.")
    return target.sensor, target.inbox


def _store_region(model: ModelWorkers, region: Region | None, by: str | None) -> None:
    def change(draft: Draft) -> None:
        if region != draft.model.card.preprocessing.region:  # it may have been sent twice
            draft.set_region(region)

    model.amending.submit(model.served.change, change, None, by).result()


def _state_of(target: Target) -> SensorState:
    sensor, inbox = _parts_of(target)
    model, groups = sensor.model, inbox.groups()
    pictures = [picture for group in groups for picture in group.pictures]
    region = model.reader.region
    return SensorState(
        name=sensor.name,
        answer=sensor.answer,
        changing=sensor.is_changing,
        has_picture=bool(sensor.frame and not sensor.frame.fault),
        class_count=len(model.classes),
        region=None if region == WHOLE_FRAME else region,
        earlier_region=sensor.earlier_region,
        on=sensor.settings.on and any_spelling(sensor.settings.on, model.classes),
        problem=sensor.problem,
        to_review=len(pictures),
        last_seen=max((picture.time for picture in pictures), default=None),
        recurring=max((len(group.pictures) for group in groups if group.recurring), default=0),
    )
