"""The service: its routes, its page, and how a refusal is answered."""

from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import Depends, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse
from fastapi.security import HTTPBearer

from everlearn.box.box import Box
from everlearn.core.model_file import UnusableFile
from everlearn.errors import EverlearnError, SettingError
from everlearn.runtime.files import Busy
from everlearn.runtime.memory import ShortOfMemory
from everlearn.serve.guard import Guard
from everlearn.serve.jobs import QueueFull
from everlearn.serve.metrics import Metrics
from everlearn.serve.routes import amending, learning
from everlearn.serve.routes.monitoring import monitor_routes
from everlearn.serve.routes.predicting import predict_routes
from everlearn.serve.routes.requests import require_known_parameters
from everlearn.serve.routes.watching import watch_routes
from everlearn.serve.served import ServedModel
from everlearn.serve.targets import Targets

PAGE = Path(__file__).with_name("page")
# FastAPI would otherwise report each request to any collector that the environment names.
NO_TELEMETRY: dict[str, Any] = {
    "tracing": False,
    "metrics": False,
    "logs": False,
    "auto_configure": False,
}


def service(served: ServedModel | Box, token: str | None) -> FastAPI:
    """For one model, or for a box whose models are `ServedModel`s, which the caller starts."""
    metrics = Metrics()
    targets = Targets(served, metrics)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        with ExitStack() as running:
            for model in targets.models:
                await model.batcher.check()  # which also measures a process that holds no upload
                running.enter_context(model.jobs.running())
            yield

    # The bearer is only for the description: the guard checks it, before a body is read.
    checks = [require_known_parameters, *([HTTPBearer(auto_error=False)] if token else [])]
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
    app.state.targets = targets
    capped = targets.first.model.served.current().runtime.memory.cap is not None
    app.include_router(predict_routes(metrics, capped=capped))
    app.include_router(monitor_routes(targets, metrics))
    app.include_router(learning.routes)
    app.include_router(amending.routes)
    app.include_router(
        watch_routes(targets, served.settings.file if isinstance(served, Box) else None)
    )
    files = {f"/{file.name}": file for file in PAGE.iterdir()} | {"/": PAGE / "index.html"}
    for path, file in files.items():
        app.add_route(path, _sending(file))
    # FastAPI describes only the forms that it reads itself.
    app.openapi()["components"]["schemas"]["Lesson"] = learning.Lesson.model_json_schema()
    app.add_exception_handler(EverlearnError, _refusal)
    app.add_exception_handler(RequestValidationError, _refusal)
    app.add_middleware(Guard, token=token, public=files)
    app.add_middleware(metrics.around)
    return app


def _sending(file: Path) -> Callable[[Request], FileResponse]:
    # Named here, as Windows takes types from its registry, which may call a script plain text.
    types = {
        ".html": "text/html",
        ".css": "text/css",
        ".js": "text/javascript",
        ".svg": "image/svg+xml",
    }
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
