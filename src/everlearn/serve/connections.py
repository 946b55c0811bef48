"""How uvicorn is run. Left alone, it keeps a connection that sends nothing for ever."""

import asyncio
from pathlib import Path

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

MOST_CONNECTIONS = 256
HEADER_SECONDS = 10


class DeadlineProtocol(H11Protocol):
    """A connection that is closed unless each request's headers come within a deadline."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_header_timer()
        if len(self.connections) >= MOST_CONNECTIONS:
            self._drop_longest_idle()

    def on_response_complete(self) -> None:
        self.header_timer.cancel()
        self._start_header_timer()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self.header_timer.cancel()
        super().connection_lost(exc)

    @property
    def idle(self) -> bool:
        """Whether it is between requests, or still waits for the headers of one."""
        return self.cycle is None or self.cycle.response_complete

    def drop_if_idle(self) -> None:
        if self.idle:
            self.connections.discard(self)
            self.transport.close()

    def _start_header_timer(self) -> None:
        self.header_timer = self.loop.call_later(HEADER_SECONDS, self.drop_if_idle)

    def _drop_longest_idle(self) -> None:
        """Connections that say nothing must not keep out one that has something to say."""
        idle = [
            other
            for other in self.connections
            if isinstance(other, DeadlineProtocol) and other is not self and other.idle
        ]
        if idle:
            min(idle, key=lambda other: other.header_timer.when()).drop_if_idle()


def server_of(app: ASGIApp, certificate: Path | None = None) -> uvicorn.Server:
    """A server that is ready to run. Raises OSError if the certificate cannot be used."""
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
