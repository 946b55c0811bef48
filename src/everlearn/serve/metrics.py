"""What Prometheus reads. No class is a label, since each would be a series of its own."""

import time
from collections.abc import Iterable
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, Info, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from everlearn.results import Prediction
from everlearn.serve.jobs import Ending

SECONDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, labels, namespace="everlearn", registry=registry)

        self._answers = counter("answers", "Images that got an answer.")
        self._unknowns = counter("unknowns", "Answers that were unknown.")
        self._failures = counter(
            "failures", "Refused or failed predictions, and unreadable images."
        )
        self._tasks = counter("tasks", "Tasks that have ended.", "state")
        self._seconds = Histogram(
            "everlearn_latency_seconds",
            "From a request to predict until its answer.",
            buckets=SECONDS,
            registry=registry,
        )
        self.model = Info("everlearn_model", "The model that answers.", registry=registry)
        for state in get_args(Ending):  # a series that starts at 1 hides its first rise
            self._tasks.labels(state)

    def answered(self, predictions: Iterable[Prediction]) -> None:
        for each in predictions:
            (self._failures if each.error else self._answers).inc()
            self._unknowns.inc(each.unknown)

    def task_ended(self, state: Ending) -> None:
        self._tasks.labels(state).inc()

    def around(self, app: ASGIApp) -> ASGIApp:
        """Middleware, outside the guard so that its refusals count too."""

        async def measured(scope: Scope, receive: Receive, send: Send) -> None:
            if scope.get("path") != "/predict":
                return await app(scope, receive, send)
            start = time.perf_counter()

            async def watched(message: Message) -> None:
                if message.get("status") == 200:
                    self._seconds.observe(time.perf_counter() - start)
                elif "status" in message:
                    self._failures.inc()
                await send(message)

            try:
                await app(scope, receive, watched)
            except Exception:
                self._failures.inc()
                raise

        return measured
