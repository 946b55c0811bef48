"""`/health` and `/metrics`, which are for the whole box and so need name no sensor."""

from dataclasses import dataclass, replace

from fastapi import APIRouter, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import Response
from prometheus_client.exposition import choose_encoder

from everlearn.serve.metrics import Metrics
from everlearn.serve.targets import ModelWorkers, SensorName, Targets


@dataclass(frozen=True)
class Health:
    version: str
    class_count: int
    learning: bool
    problem: str | None
    """Why it cannot answer, or why the model file as it is now is not the one served."""


def monitor_routes(targets: Targets, metrics: Metrics) -> APIRouter:
    routes = APIRouter()

    @routes.get("/health")
    async def health(sensor: SensorName = None) -> Health:
        """With no sensor: the first model's version and classes, and any task or problem."""
        models = targets.models if sensor is None else [targets.named(sensor).model]
        found = [await run_in_threadpool(_health, at, await at.batcher.problem()) for at in models]
        return replace(
            found[0],
            learning=any(each.learning for each in found),
            problem=next((each.problem for each in found if each.problem), None),
        )

    @routes.get("/metrics", response_class=Response)
    def counts(request: Request) -> Response:
        """For Prometheus."""
        metrics.model.info({"version": targets.first.model.served.current().version})
        encode, media_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(metrics.registry), media_type=media_type)

    return routes


def _health(model: ModelWorkers, unable: str | None) -> Health:
    learning = any(job.open for job in model.jobs.all())
    loaded = model.served.current()
    stale = model.served.problem and (
        "The model's file cannot be used, so answers come from the last good one. "
        f"{model.served.problem}"
    )
    return Health(loaded.version, len(loaded.classes), learning, unable or stale)
