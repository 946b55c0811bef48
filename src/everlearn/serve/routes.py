"""The service's routes. None takes a path: images come only as uploads."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, aclosing, asynccontextmanager
from dataclasses import dataclass
from importlib.metadata import version
from io import BytesIO
from pathlib import Path
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Depends, FastAPI, HTTPException, Query, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse, Response
from fastapi.security import HTTPBearer
from prometheus_client.exposition import choose_encoder
from pydantic import BaseModel, Field, InstanceOf, ValidationError, WithJsonSchema

from everlearn.core.draft import Draft
from everlearn.core.model_file import UnusableFile
from everlearn.errors import EverlearnError, SettingError, require
from everlearn.images.views import parse_region
from everlearn.model.history import renamed_since
from everlearn.names import new_among, new_name, require_no_twins
from everlearn.runtime.files import Busy
from everlearn.runtime.memory import ShortOfMemory
from everlearn.runtime.random import LARGEST_SEED
from everlearn.serve.classes import Known, Lookalikes, Spelling
from everlearn.serve.forms import FormReader, Upload, is_form
from everlearn.serve.guard import LIMITS, Guard
from everlearn.serve.jobs import Job, JobQueue, QueueFull
from everlearn.serve.metrics import Metrics
from everlearn.serve.predicting import (
    PredictionBatcher,
    Predictions,
    PredictOptions,
    UploadedImages,
    require_decodable,
)
from everlearn.serve.served import ServedModel
from everlearn.serve.spool import SpooledTask, TaskRequest
from everlearn.serve.upload_budget import UploadBudget

PAGE = Path(__file__).with_name("page")
MOST_PREDICTED, MOST_EPOCHS = 16, 200
IMAGE = {"type": "string", "format": "binary"}
PREDICT_BODY = {
    "multipart/form-data": {
        "schema": {"properties": {"images": {"type": "array", "items": IMAGE}}}
    },
    "application/octet-stream": {"schema": IMAGE},
}
LEARN_BODY = {"multipart/form-data": {"schema": {"$ref": "#/components/schemas/Lesson"}}}
# FastAPI would otherwise report each request to any collector that the environment names.
NO_TELEMETRY: dict[str, Any] = {
    "tracing": False,
    "metrics": False,
    "logs": False,
    "auto_configure": False,
}


@dataclass(frozen=True)
class Health:
    version: str
    class_count: int
    learning: bool
    problem: str | None
    """Why it cannot answer, or why the model file as it is now is not the one served."""


class Lesson(BaseModel, extra="forbid"):
    images: list[Annotated[InstanceOf[Upload], WithJsonSchema(IMAGE)]] = Field(
        description="Or clips."
    )
    label: list[str] = Field(description="One for all the images, or one for each.")
    epochs: int | None = Field(None, ge=1, le=MOST_EPOCHS)
    seed: int = Field(0, ge=0, le=LARGEST_SEED)
    region: str | None = None
    version: str | None = Field(None, description="The labels follow any rename since this one.")
    id: str | None = Field(None, pattern=r"^[A-Za-z0-9_-]{1,64}$", description="The job's name.")


class Change(BaseModel, extra="forbid"):
    version: str | None = Field(None, description="It is refused unless the model is still this.")


class Renaming(Change):
    old: str
    new: str
    merge: bool = Field(False, description="`new` is a class too, and `old` joins it.")


class Forgetting(Change):
    classes: list[str] = Field([])
    purge: bool = Field(
        False, description="Erase them for good, or with no class all that was taken back."
    )


def service(served: ServedModel, token: str | None) -> FastAPI:
    metrics = Metrics()
    batcher = PredictionBatcher(served)
    jobs = JobQueue(served, metrics.task_ended)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        await batcher.check()  # which also measures the process while it holds no upload
        with jobs.running():
            yield

    # The bearer is only for the description: the guard checks it, before a body is read.
    checks = [_require_known_parameters, *([HTTPBearer(auto_error=False)] if token else [])]
    app = FastAPI(
        title="everlearn",
        version=version("everlearn"),
        lifespan=lifespan,
        docs_url=None,  # their pages come from a CDN
        redoc_url=None,
        redirect_slashes=False,
        telemetry=NO_TELEMETRY,  # type: ignore[arg-type, unused-ignore]
        dependencies=[Depends(check) for check in checks],  # type: ignore[arg-type]
    )
    app.include_router(_predict_routes(served, batcher, metrics))
    app.include_router(_monitor_routes(served, batcher, jobs, metrics))
    app.include_router(_learn_routes(served, jobs))
    app.include_router(_amend_routes(served))
    files = {f"/{file.name}": file for file in PAGE.iterdir()} | {"/": PAGE / "index.html"}
    for path, file in files.items():
        app.add_route(path, _sending(file))
    # FastAPI describes only the forms that it reads itself.
    app.openapi()["components"]["schemas"]["Lesson"] = Lesson.model_json_schema()
    app.add_exception_handler(EverlearnError, _refusal)
    app.add_exception_handler(RequestValidationError, _refusal)
    app.add_middleware(Guard, token=token, public=files)
    app.add_middleware(metrics.around)
    return app


def _predict_routes(served: ServedModel, batcher: PredictionBatcher, metrics: Metrics) -> APIRouter:
    capped = served.current().runtime.memory.cap is not None
    budget = UploadBudget(capped=capped)
    routes = APIRouter()

    @routes.post("/predict", openapi_extra={"requestBody": {"content": PREDICT_BODY}})
    async def predict(
        request: Request,
        attention: bool = False,
        top: int | None = None,
        among: Annotated[list[str] | None, Query()] = None,
        region: str | None = None,
    ) -> Predictions:
        """For one image as the body, or several in a form. All are answered by one model."""
        question = PredictOptions(
            top, tuple(among) if among else None, parse_region(region), attention
        )
        declared = int(request.headers.get("content-length", 0))
        async with budget.holding(declared or LIMITS["/predict"].bytes):
            chunks = batcher.within_cap(request.stream(), declared) if capped else request.stream()
            async with aclosing(chunks):
                images = await _images_in(chunks, request.headers.get("content-type", ""))
            try:
                found = await asyncio.wrap_future(batcher.submit(images, question))
            finally:
                images.clear()  # now, as a refusal's traceback may keep the list for long
        first = found.predictions[0]
        require(
            not all(each.error for each in found.predictions),
            f"Cannot read {first.path or 'the body'}: {first.error}. Send another image.",
        )
        metrics.answered(found.predictions)
        return found

    return routes


async def _images_in(chunks: AsyncIterator[bytes], content_type: str) -> UploadedImages:
    """They stay in memory, so a camera wears out no card and needs no disk that can be written."""
    with ExitStack() as held:
        files: list[BytesIO] = []

        def file_at(place: int) -> BytesIO:
            if place == MOST_PREDICTED:
                raise HTTPException(413, f"Send at most {MOST_PREDICTED} images at a time.")
            files.append(held.enter_context(BytesIO()))
            return files[place]

        # Any other type will do, since cameras and `curl --data-binary` seldom name the right one.
        body = FormReader(content_type, file_at) if is_form(content_type) else file_at(0)
        async for chunk in chunks:
            body.write(chunk)
        if isinstance(body, BytesIO):
            return [(None, body.getvalue())]
        fields = body.fields()
        _require_among((name for name, _ in fields), ["images"], "field")
        uploads = [value for _, value in fields if isinstance(value, Upload)]
        require(0 < len(uploads) == len(fields), "`images` must be image files.")
        return [(each.name, file.getvalue()) for each, file in zip(uploads, files, strict=True)]


def _monitor_routes(
    served: ServedModel, batcher: PredictionBatcher, jobs: JobQueue, metrics: Metrics
) -> APIRouter:
    routes = APIRouter()

    def state(unable: str | None) -> Health:
        learning = any(job.open for job in jobs.all())
        loaded = served.current()
        stale = served.problem and (
            "The model's file cannot be used, so answers come from the last good one. "
            f"{served.problem}"
        )
        return Health(loaded.version, len(loaded.classes), learning, unable or stale)

    @routes.get("/health")
    async def health() -> Health:
        return await run_in_threadpool(state, await batcher.problem())

    @routes.get("/metrics", response_class=Response)
    def counts(request: Request) -> Response:
        """For Prometheus."""
        metrics.model.info({"version": served.current().version})
        encode, media_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(metrics.registry), media_type=media_type)

    return routes


def _learn_routes(served: ServedModel, jobs: JobQueue) -> APIRouter:
    routes = APIRouter()

    @routes.post(
        "/learn",
        status_code=202,
        openapi_extra={"requestBody": {"content": LEARN_BODY, "required": True}},
    )
    async def learn(request: Request) -> Job:
        """Start a task. Predictions come from the old model until the new one is saved."""
        content_type = request.headers.get("content-type", "")
        require(is_form(content_type), "Send `images` and `label` as multipart/form-data.")
        with await run_in_threadpool(jobs.receiving) as arriving:
            form = FormReader(content_type, arriving.file_at)
            async for chunk in request.stream():
                await run_in_threadpool(form.write, chunk)
            arriving.close()
            return await run_in_threadpool(start, _lesson_of(form.fields()), arriving.folder)

    def start(lesson: Lesson, folder: Path) -> Job:
        images = lesson.images
        labels = lesson.label
        require(
            len(labels) in (1, len(images)),
            f"There are {len(images)} images but {len(labels)} labels. Give one, or one for each.",
        )
        loaded = served.current()
        order = TaskRequest(
            id=lesson.id or secrets.token_hex(8),
            names=[image.name for image in images],
            labels=list(map(new_name, labels * (len(images) // len(labels)))),
            epochs=lesson.epochs,
            seed=lesson.seed,
            region=parse_region(lesson.region),
            version=lesson.version or loaded.version,
        )
        names = renamed_since(loaded.card.history, order.version, dict.fromkeys(order.labels))
        require_no_twins(new_among(names, loaded.classes), loaded.classes)
        spooled = SpooledTask(folder, order)
        spooled.name_files()
        for name, file in zip(order.names, spooled.files, strict=True):
            require_decodable(name, file)
        return jobs.start(spooled)

    @routes.get("/jobs")
    def all_jobs() -> list[Job]:
        """The latest, oldest first."""
        return jobs.all()

    @routes.get("/jobs/{id}")
    def job(id: str) -> Job:
        if found := jobs.find(id):
            return found
        raise HTTPException(404, "There is no such job. /jobs lists the latest.")

    @routes.delete("/jobs/{id}")
    def cancel(id: str) -> Job:
        """Ask a job to stop. Its state says when it has."""
        if found := jobs.cancel(id):
            return found
        raise HTTPException(404, "There is no such job. If it arrives later, it is cancelled.")

    return routes


def _lesson_of(fields: list[tuple[str, Upload | str]]) -> Lesson:
    _require_among((name for name, _ in fields), list(Lesson.model_fields), "field")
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


def _amend_routes(served: ServedModel) -> APIRouter:
    routes = APIRouter()
    # As for predictions, one thread keeps the memory flat.
    worker = ThreadPoolExecutor(1, "everlearn-amend")
    compared = Lookalikes("", {})

    def changed(change: Callable[[Draft], object], asked: Change) -> Response:
        return _json(Known.of(worker.submit(served.change, change, asked.version).result()))

    @routes.get("/classes", response_model=Known)
    def classes() -> Response:
        return _json(Known.of(served.current().model))

    @routes.get("/spelling")
    def spelling(name: str) -> Spelling:
        """Whether a name is that of a known class, or near one."""
        return Spelling.of(name, served.current().classes)

    @routes.get("/lookalikes")
    def lookalikes() -> Lookalikes:
        def latest() -> Lookalikes:
            nonlocal compared
            if (loaded := served.current()).version != compared.version:
                compared = Lookalikes.of(loaded)
            return compared

        return worker.submit(latest).result()

    @routes.post("/rename", response_model=Known)
    def rename(asked: Renaming) -> Response:
        return changed(lambda draft: draft.rename(asked.old, asked.new, merge=asked.merge), asked)

    @routes.post("/forget", response_model=Known)
    def forget(asked: Forgetting) -> Response:
        return changed(lambda draft: draft.forget(asked.classes, purge=asked.purge), asked)

    @routes.post("/undo", response_model=Known)
    def undo(asked: Change | None = None) -> Response:
        return changed(Draft.undo, asked or Change(version=None))

    return routes


async def _require_known_parameters(request: Request) -> None:
    """One that is passed over, such as a misspelt `version`, would do harm in silence."""
    route = request.app.openapi()["paths"][request.scope["route"].path][request.method.lower()]
    known = [each["name"] for each in route.get("parameters", []) if each["in"] == "query"]
    _require_among(request.query_params, known, "parameter")
    if "requestBody" not in route:
        require(not await request.body(), "This route takes no body. Leave it out.")


def _require_among(given: Iterable[str], known: list[str], kind: str) -> None:
    for name in given:
        takes = f"It takes: {', '.join(known)}" if known else "Leave it out"
        require(name in known, f"This route has no {kind} {name[:100]!r}. {takes}.")


def _json(content: object) -> Response:
    """FastAPI's own encoding takes a hundred times as long over thousands of classes."""
    return Response(msgspec.json.encode(content), media_type="application/json")


def _sending(file: Path) -> Callable[[Request], FileResponse]:
    # Named here, as Windows takes types from its registry, which may call a script plain text.
    types = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
    return lambda request: FileResponse(file, media_type=types.get(file.suffix))


def _refusal(request: Request, error: Exception) -> JSONResponse:
    if isinstance(error, RequestValidationError):
        errors = sorted(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
        faults = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in errors[:3])
        advice = "Check the Content-Type, and see /openapi.json."
        return JSONResponse({"detail": f"{'; '.join(faults)}. {advice}"}, 422)
    overloaded = isinstance(error, QueueFull | ShortOfMemory)
    status = 422 if isinstance(error, SettingError) else 429 if overloaded else 409
    retryable = overloaded or isinstance(error, Busy | UnusableFile)
    return JSONResponse({"detail": str(error)}, status, {"Retry-After": "1"} if retryable else None)
