"""How uvicorn is run. Left alone, it keeps a connection that sends nothing for ever."""

import asyncio
from pathlib import Path

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

MOST_CONNECTIONS = 256
HEADER_SECONDS = 10


class DeadlineProtocol(H11Protocol):
    """It is closed unless each request's headers have all come within a deadline."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._wait()
        # Connections that say nothing must not keep out one that has something to say.
        if len(self.connections) >= MOST_CONNECTIONS:
            others = (
                at for at in self.connections if isinstance(at, DeadlineProtocol) and at is not self
            )
            if idle := [each for each in others if each.idle]:
                min(idle, key=lambda each: each.timer.when()).drop_if_idle()

    def on_response_complete(self) -> None:
        self.timer.cancel()
        self._wait()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self.timer.cancel()
        super().connection_lost(exc)

    @property
    def idle(self) -> bool:
        return self.cycle is None or self.cycle.response_complete

    def drop_if_idle(self) -> None:
        if self.idle:
            self.connections.discard(self)
            self.transport.close()

    def _wait(self) -> None:
        self.timer = self.loop.call_later(HEADER_SECONDS, self.drop_if_idle)


def server_of(app: ASGIApp, certificate: Path | None = None) -> uvicorn.Server:
    """Raises OSError if the certificate cannot be used."""
    config = uvicorn.Config(
        app,
        http=DeadlineProtocol,
        log_level="warning",
        ws="none",
        proxy_headers=False,
        limit_concurrency=MOST_CONNECTIONS,
        timeout_graceful_shutdown=5,
        ssl_certfile=certificate,
    )
    config.load()
    return uvicorn.Server(config)
