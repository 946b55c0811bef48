"""What Prometheus reads. Nothing is counted by class, as each would be a series of its own."""

import time
from collections.abc import Iterable
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, Info, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from everlearn.results import Prediction
from everlearn.serve.jobs import Ending

LATENCY_BUCKETS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


class Metrics:
    """One service's counters, in a registry of their own."""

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
        self._latency = Histogram(
            "everlearn_latency_seconds",
            "From a request to predict until its answer.",
            buckets=LATENCY_BUCKETS,
            registry=registry,
        )
        self.model = Info("everlearn_model", "The model that answers.", registry=registry)
        for state in get_args(Ending):  # a series that starts at 1 hides its first rise
            self._tasks.labels(state)

    def answered(self, predictions: Iterable[Prediction]) -> None:
        for prediction in predictions:
            if prediction.error:
                self._failures.inc()
            else:
                self._answers.inc()
            if prediction.unknown:
                self._unknowns.inc()

    def task_ended(self, state: Ending) -> None:
        self._tasks.labels(state).inc()

    def around(self, app: ASGIApp) -> ASGIApp:
        """Middleware that times `/predict`. It goes outside the guard, whose refusals count too."""

        async def measured(scope: Scope, receive: Receive, send: Send) -> None:
            if scope.get("path") != "/predict":
                return await app(scope, receive, send)
            start = time.perf_counter()

            async def count_and_send(message: Message) -> None:
                if message.get("status") == 200:
                    self._latency.observe(time.perf_counter() - start)
                elif "status" in message:
                    self._failures.inc()
                await send(message)

            try:
                await app(scope, receive, count_and_send)
            except Exception:
                self._failures.inc()
                raise

        return measured
