"""`/learn` and `/jobs`"""

import secrets
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, Field, InstanceOf, ValidationError, WithJsonSchema

from everlearn.errors import require
from everlearn.images.views import parse_region
from everlearn.names import new_name
from everlearn.runtime.random import LARGEST_SEED
from everlearn.serve.forms import FormReader, Upload, is_form
from everlearn.serve.jobs import Job
from everlearn.serve.predicting import (
    require_decodable,
)
from everlearn.serve.routes.requests import IMAGE, By, JobId, require_among
from everlearn.serve.spool import SpooledTask, TaskRequest
from everlearn.serve.targets import Chosen, Target

MOST_EPOCHS = 200
LEARN_BODY = {"multipart/form-data": {"schema": {"$ref": "#/components/schemas/Lesson"}}}


class Lesson(BaseModel, extra="forbid"):
    images: list[Annotated[InstanceOf[Upload], WithJsonSchema(IMAGE)]] = Field(
        description="Or clips."
    )
    label: list[str] = Field(description="One for all the images, or one for each.")
    epochs: int | None = Field(None, ge=1, le=MOST_EPOCHS)
    seed: int = Field(0, ge=0, le=LARGEST_SEED)
    region: str | None = None
    version: str | None = Field(None, description="The labels follow any rename since this one.")
    id: JobId = None
    by: By = None


routes = APIRouter()


@routes.post(
    "/learn",
    status_code=202,
    openapi_extra={"requestBody": {"content": LEARN_BODY, "required": True}},
)
async def learn(request: Request, target: Chosen) -> Job:
    """Start a task. Predictions come from the old model until the new one is saved."""
    content_type = request.headers.get("content-type", "")
    require(is_form(content_type), "Send `images` and `label` as multipart/form-data.")
    with await run_in_threadpool(target.model.jobs.receiving) as arriving:
        form = FormReader(content_type, arriving.file_at)
        async for chunk in request.stream():
            await run_in_threadpool(form.write, chunk)
        arriving.close()
        return await run_in_threadpool(_start, target, _lesson_of(form.fields()), arriving.folder)


@routes.get("/jobs")
def all_jobs(target: Chosen) -> list[Job]:
    """The latest, oldest first."""
    return target.model.jobs.all()


@routes.get("/jobs/{id}")
def job(id: str, target: Chosen) -> Job:
    if found := target.model.jobs.find(id):
        return found
    raise HTTPException(404, "There is no such job. /jobs lists the latest.")


@routes.delete("/jobs/{id}")
def cancel(id: str, target: Chosen) -> Job:
    """Ask a job to stop. Its state says when it has."""
    if found := target.model.jobs.cancel(id):
        return found
    raise HTTPException(404, "There is no such job. If it arrives later, it is cancelled.")


def _start(target: Target, lesson: Lesson, folder: Path) -> Job:
    images = lesson.images
    labels = lesson.label
    require(
        len(labels) in (1, len(images)),
        f"There are {len(images)} images but {len(labels)} labels. Give one, or one for each.",
    )
    order = TaskRequest(
        id=lesson.id or secrets.token_hex(8),
        names=[image.name for image in images],
        labels=list(map(new_name, labels * (len(images) // len(labels)))),
        epochs=lesson.epochs,
        seed=lesson.seed,
        region=parse_region(lesson.region) or target.region,
        version=lesson.version or target.model.served.current().version,
        by=lesson.by,
    )
    spooled = SpooledTask(folder, order)
    spooled.name_files()
    for name, file in zip(order.names, spooled.files, strict=True):
        require_decodable(name, file)
    return target.model.jobs.start(spooled)


def _lesson_of(fields: list[tuple[str, Upload | str]]) -> Lesson:
    require_among((name for name, _ in fields), list(Lesson.model_fields), "field")
    require(
        all(isinstance(value, Upload) == (name == "images") for name, value in fields),
        "`images` must be files, and nothing else may be.",
    )
    # A browser's form sends an empty text for a field that was left out.
    given: dict[str, object] = {name: value for name, value in fields if value != ""}
    for repeated in ("images", "label"):
        if values := [value for name, value in fields if name == repeated]:
            given[repeated] = values
    try:
        return Lesson.model_validate(given)
    except ValidationError as error:
        faults = [{**each, "loc": ("body", *each["loc"])} for each in error.errors()]
        raise RequestValidationError(faults) from error
