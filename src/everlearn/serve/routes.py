"""The service's routes. None takes a path: images come only as uploads."""

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

from fastapi import (
    APIRouter,
    Body,
    Depends,
    FastAPI,
    File,
    Form,
    HTTPException,
    Request,
    UploadFile,
)
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse
from fastapi.security import HTTPBearer

from everlearn.errors import EverlearnError, SettingError, require
from everlearn.keyed import LARGEST_SEED
from everlearn.loaded import LoadedModel
from everlearn.names import class_name
from everlearn.serve.guard import Guard
from everlearn.serve.jobs import Full, Job, Jobs, Upload
from everlearn.serve.pictures import Seen, is_too_large, seen
from everlearn.serve.served import Served
from everlearn.store.atomic import Busy

PAGE = Path(__file__).with_name("page")
MOST_PREDICTED, MOST_EPOCHS = 16, 200

Images = Annotated[list[UploadFile], File(description="Image files.")]


@dataclass(frozen=True)
class Health:
    class_count: int
    learning: bool
    problem: str | None
    """Why the model file as it is now is not the one served."""


@dataclass(frozen=True)
class Known:
    classes: list[str]
    images: dict[str, int]
    """How many each class was taught."""
    undo: str | None
    """What `/undo` would take back."""


@dataclass(frozen=True)
class Predictions:
    predictions: list[Seen]


def service(served: Served, token: str | None) -> FastAPI:
    jobs = Jobs(served)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        with jobs.running():
            yield

    app = FastAPI(
        title="everlearn",
        version=version("everlearn"),
        lifespan=lifespan,
        docs_url=None,  # their pages come from a CDN
        redoc_url=None,
        redirect_slashes=False,
        # Only for the description: the guard checks it, before a body is read.
        dependencies=[Depends(HTTPBearer(auto_error=False))] if token else [],
    )
    for routes in (_predicting(served, jobs), _learning(jobs), _amending(served)):
        app.include_router(routes)
    files = {f"/{file.name}": file for file in PAGE.iterdir()} | {"/": PAGE / "index.html"}
    for path, file in files.items():
        app.add_route(path, _sending(file))
    app.add_exception_handler(EverlearnError, _refusal)
    app.add_exception_handler(RequestValidationError, _refusal)
    app.add_middleware(Guard, token=token, public=files)
    return app


def _predicting(served: Served, jobs: Jobs) -> APIRouter:
    # One thread, since each that has run a pass keeps buffers of its own.
    routes, worker = APIRouter(), ThreadPoolExecutor(1, "everlearn-predict")

    @routes.get("/health")
    def health() -> Health:
        learning = any(job.open for job in jobs.all())
        return Health(len(served.current().classes), learning, served.problem)

    @routes.post("/predict")
    async def predict(images: Images, attention: bool = False) -> Predictions:
        """A prediction for each image, in order and all by one model."""
        if len(images) > MOST_PREDICTED:
            raise HTTPException(413, f"Send at most {MOST_PREDICTED} images at a time.")

        def answer() -> list[Seen]:
            _require_decodable(images)
            if not (loaded := served.current()).classes:
                raise EverlearnError("The model knows no classes yet. Teach it one first.")
            return [seen(loaded, at.filename, at.file.read(), attention=attention) for at in images]

        found = await asyncio.wrap_future(worker.submit(answer))
        require(
            not all(each.error for each in found),
            f"Cannot read {found[0].path}: {found[0].error}. Send another image.",
        )
        return Predictions(found)

    return routes


def _learning(jobs: Jobs) -> APIRouter:
    routes = APIRouter()

    @routes.post("/learn", status_code=202)
    def learn(
        images: Images,
        label: Annotated[list[str], Form(description="One for all the images, or one for each.")],
        epochs: Annotated[int | None, Form(ge=1, le=MOST_EPOCHS)] = None,
        seed: Annotated[int, Form(ge=0, le=LARGEST_SEED)] = 0,
    ) -> Job:
        """Start a task. Predictions come from the old model until the new one is saved."""
        require(
            len(label) in (1, len(images)),
            f"There are {len(images)} images but {len(label)} labels. Give one, or one for each.",
        )
        names = map(class_name, label * (len(images) // len(label)))
        _require_decodable(images)
        pairs = zip(images, names, strict=True)
        return jobs.start(
            [Upload(at.filename or "", at.file, of) for at, of in pairs], epochs, seed
        )

    @routes.get("/jobs")
    def all_jobs() -> list[Job]:
        """The latest, oldest first."""
        return jobs.all()

    @routes.get("/jobs/{id}")
    def job(id: str) -> Job:
        for each in jobs.all():
            if each.id == id:
                return each
        raise HTTPException(404, "There is no such job. /jobs lists those since the last start.")

    @routes.delete("/jobs/{id}")
    def cancel(id: str) -> Job:
        """Ask a job to stop. Its state says when it has."""
        jobs.cancel(found := job(id))
        return found

    return routes


def _amending(served: Served) -> APIRouter:
    # As for predictions, one thread keeps the memory flat.
    routes, worker = APIRouter(), ThreadPoolExecutor(1, "everlearn-amend")

    def changed(change: Callable[[LoadedModel], LoadedModel]) -> Known:
        worker.submit(served.change, change).result()
        return classes()

    @routes.get("/classes")
    def classes() -> Known:
        model = served.current().model
        return Known(model.card.classes, model.card.images, model.last_change)

    @routes.post("/rename")
    def rename(old: Annotated[str, Body()], new: Annotated[str, Body()]) -> Known:
        return changed(lambda loaded: loaded.changed_to(loaded.model.renamed(old, new)))

    @routes.post("/forget")
    def forget(
        classes: Annotated[tuple[str, ...], Body()] = (), purge: Annotated[bool, Body()] = False
    ) -> Known:
        """`purge` also drops the copy that `/undo` would go back to."""
        return changed(lambda loaded: loaded.without(classes, purge=purge))

    @routes.post("/undo")
    def undo() -> Known:
        return changed(LoadedModel.undone)

    return routes


def _require_decodable(images: list[UploadFile]) -> None:
    for image in images:
        if is_too_large(image.file):
            raise HTTPException(413, f"{image.filename} is too large a picture. Make it smaller.")


def _sending(file: Path) -> Callable[[Request], FileResponse]:
    # Named here, as Windows takes types from its registry, which may call a script plain text.
    types = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
    return lambda request: FileResponse(file, media_type=types.get(file.suffix))


def _refusal(request: Request, error: Exception) -> JSONResponse:
    if isinstance(error, RequestValidationError):
        faults = (
            f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()[:3]
        )
        advice = "Check the Content-Type, and see /openapi.json."
        return JSONResponse({"detail": f"{'; '.join(faults)}. {advice}"}, 422)
    status = 422 if isinstance(error, SettingError) else 429 if isinstance(error, Full) else 409
    passing = {"Retry-After": "1"} if isinstance(error, Full | Busy) else None
    return JSONResponse({"detail": str(error)}, status, passing)
