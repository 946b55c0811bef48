"""The service's routes. None takes a path: images come only as uploads."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import msgspec
from fastapi import APIRouter, Depends, FastAPI, Form, HTTPException, Query, Request, UploadFile
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse, Response
from fastapi.security import HTTPBearer
from prometheus_client.exposition import choose_encoder
from pydantic import BaseModel, Field
from starlette import datastructures

from everlearn.errors import EverlearnError, SettingError, require
from everlearn.history import renamed_since
from everlearn.images.views import region_of
from everlearn.keyed import LARGEST_SEED
from everlearn.loaded import LoadedModel
from everlearn.merging.joining import renamed
from everlearn.names import new_among, new_name, require_no_twins
from everlearn.serve.guard import Guard
from everlearn.serve.jobs import Full, Job, Jobs
from everlearn.serve.known import Known, Lookalikes, Spelling
from everlearn.serve.metrics import Metrics
from everlearn.serve.pictures import Answerer, Images, Predictions, Question, require_decodable
from everlearn.serve.served import Served
from everlearn.serve.spool import Order
from everlearn.store.atomic import Busy

PAGE = Path(__file__).with_name("page")
MOST_PREDICTED, MOST_EPOCHS = 16, 200
IMAGE = {"type": "string", "format": "binary"}
PREDICTED = {
    "multipart/form-data": {
        "schema": {"properties": {"images": {"type": "array", "items": IMAGE}}}
    },
    "application/octet-stream": {"schema": IMAGE},
}


@dataclass(frozen=True)
class Health:
    version: str
    class_count: int
    learning: bool
    problem: str | None
    """Why the model file as it is now is not the one served."""


class Lesson(BaseModel, extra="forbid"):
    images: list[UploadFile]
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
    purge: bool = Field(False, description="Also drop the copy that `/undo` would go back to.")


def service(served: Served, token: str | None) -> FastAPI:
    metrics = Metrics()
    jobs = Jobs(served, metrics.task_ended)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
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
        dependencies=[Depends(check) for check in checks],  # type: ignore[arg-type]
    )
    app.include_router(_predicting(served, metrics))
    app.include_router(_monitoring(served, jobs, metrics))
    app.include_router(_learning(served, jobs))
    app.include_router(_amending(served))
    files = {f"/{file.name}": file for file in PAGE.iterdir()} | {"/": PAGE / "index.html"}
    for path, file in files.items():
        app.add_route(path, _sending(file))
    app.add_exception_handler(EverlearnError, _refusal)
    app.add_exception_handler(RequestValidationError, _refusal)
    app.add_middleware(Guard, token=token, public=files)
    app.add_middleware(metrics.around)
    return app


def _predicting(served: Served, metrics: Metrics) -> APIRouter:
    routes, answerer = APIRouter(), Answerer(served)

    @routes.post("/predict", openapi_extra={"requestBody": {"content": PREDICTED}})
    async def predict(
        request: Request,
        attention: bool = False,
        top: int | None = None,
        among: Annotated[list[str] | None, Query()] = None,
        region: str | None = None,
    ) -> Predictions:
        """For one image as the body, or several in a form. All are answered by one model."""
        images = await _images_in(request)
        question = Question(top, tuple(among) if among else None, region_of(region), attention)
        found = await asyncio.wrap_future(answerer.submit(images, question))
        first = found.predictions[0]
        require(
            not all(each.error for each in found.predictions),
            f"Cannot read {first.path or 'the body'}: {first.error}. Send another image.",
        )
        metrics.answered(found.predictions)
        return found

    return routes


async def _images_in(request: Request) -> Images:
    # Any other type will do, since cameras and `curl --data-binary` seldom name the right one.
    if not request.headers.get("content-type", "").lower().startswith("multipart/"):
        return [(None, await request.body())]
    async with request.form() as form:
        _require_among(form, ["images"], "field")
        files = [at for at in form.getlist("images") if isinstance(at, datastructures.UploadFile)]
        require(0 < len(files) == len(form.multi_items()), "`images` must be image files.")
        if len(files) > MOST_PREDICTED:
            raise HTTPException(413, f"Send at most {MOST_PREDICTED} images at a time.")
        return [(file.filename, await file.read()) for file in files]


def _monitoring(served: Served, jobs: Jobs, metrics: Metrics) -> APIRouter:
    routes = APIRouter()

    @routes.get("/health")
    def health() -> Health:
        learning, loaded = any(job.open for job in jobs.all()), served.current()
        return Health(loaded.version, len(loaded.classes), learning, served.problem)

    @routes.get("/metrics", response_class=Response)
    def counts(request: Request) -> Response:
        """For Prometheus."""
        metrics.model.info({"version": served.current().version})
        encode, media_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(metrics.registry), media_type=media_type)

    return routes


def _learning(served: Served, jobs: Jobs) -> APIRouter:
    routes = APIRouter()

    @routes.post("/learn", status_code=202)
    def learn(lesson: Annotated[Lesson, Form(media_type="multipart/form-data")]) -> Job:
        """Start a task. Predictions come from the old model until the new one is saved."""
        images, labels = lesson.images, lesson.label
        require(
            len(labels) in (1, len(images)),
            f"There are {len(images)} images but {len(labels)} labels. Give one, or one for each.",
        )
        loaded = served.current()
        order = Order(
            id=lesson.id or secrets.token_hex(8),
            names=[image.filename or "" for image in images],
            labels=list(map(new_name, labels * (len(images) // len(labels)))),
            epochs=lesson.epochs,
            seed=lesson.seed,
            region=region_of(lesson.region),
            version=lesson.version or loaded.version,
        )
        names = renamed_since(loaded.card.history, order.version, dict.fromkeys(order.labels))
        require_no_twins(new_among(names, loaded.classes), loaded.classes)
        for image in images:
            require_decodable(image.filename, image.file)
        return jobs.start(order, (image.file for image in images))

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


def _amending(served: Served) -> APIRouter:
    # As for predictions, one thread keeps the memory flat.
    routes, worker = APIRouter(), ThreadPoolExecutor(1, "everlearn-amend")
    compared = Lookalikes("", {})

    def changed(change: Callable[[LoadedModel], LoadedModel], asked: Change) -> Response:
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
        def change(loaded: LoadedModel) -> LoadedModel:
            return loaded.changed_to(renamed(loaded.model, asked.old, asked.new, merge=asked.merge))

        return changed(change, asked)

    @routes.post("/forget", response_model=Known)
    def forget(asked: Forgetting) -> Response:
        return changed(lambda loaded: loaded.without(asked.classes, purge=asked.purge), asked)

    @routes.post("/undo", response_model=Known)
    def undo(asked: Change | None = None) -> Response:
        return changed(LoadedModel.undone, asked or Change(version=None))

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
    status = 422 if isinstance(error, SettingError) else 429 if isinstance(error, Full) else 409
    passing = {"Retry-After": "1"} if isinstance(error, Full | Busy) else None
    return JSONResponse({"detail": str(error)}, status, passing)
