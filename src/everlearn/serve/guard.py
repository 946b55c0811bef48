"""Who may call the service, and how much they may send. It is checked before a body is read."""

import asyncio
import logging
import secrets
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from ipaddress import ip_address
from typing import NamedTuple
from urllib.parse import urlsplit

from fastapi import HTTPException
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send


class Limit(NamedTuple):
    bytes: int
    at_once: int


LIMITS = {"/predict": Limit(32 * 10**6, 32), "/learn": Limit(250 * 10**6, 1)}
OTHER_LIMIT = Limit(10**6, 32)
SILENCE_SECONDS = 20
POLICY = "default-src 'self'; img-src 'self' blob: data:; frame-ancestors 'none'; base-uri 'none'"
HEADERS = [
    (b"content-security-policy", POLICY.encode()),
    (b"x-content-type-options", b"nosniff"),
    (b"cache-control", b"no-store"),
]

log = logging.getLogger(__name__)


def is_loopback(host: str | None) -> bool:
    with suppress(ValueError):
        return host == "localhost" or ip_address(host or "").is_loopback
    return False


class Guard:
    def __init__(self, app: ASGIApp, token: str | None, public: Collection[str]) -> None:
        """`public` paths need no token: the page must load before it can ask for one."""
        self.app, self.token, self.public = app, token, public
        self.under_way = Counter[str]()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)

        async def marked(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *HEADERS]
            await send(message)

        kind, headers = scope["path"] if scope["path"] in LIMITS else "", Headers(scope=scope)
        limit = LIMITS.get(kind, OTHER_LIMIT)
        try:
            self._require_allowed(scope["path"], headers)
            _require_within(int(headers.get("content-length", 0)), limit)
            if self.under_way[kind] >= limit.at_once:
                raise HTTPException(
                    429, "Too many requests at once. Try again.", {"Retry-After": "1"}
                )
        except HTTPException as refusal:
            answer = JSONResponse({"detail": refusal.detail}, refusal.status_code, refusal.headers)
            return await answer(scope, receive, marked)
        body = _Body(scope, receive, limit)

        async def answering(message: Message) -> None:
            if message.get("status", 0) >= 400:
                await body.discard()
            await marked(message)

        self.under_way[kind] += 1
        try:
            await self.app(scope, body.receive, answering)
        finally:
            self.under_way[kind] -= 1

    def _require_allowed(self, path: str, headers: Headers) -> None:
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}"):
            raise HTTPException(403, "Pages from elsewhere may not call this service.")
        if self.token is None:
            # Another site can point its own name at this machine, and so be the same origin.
            if not is_loopback(_name_in(host)):
                raise HTTPException(
                    403, "Call this service as localhost, or start it with --token."
                )
        elif path not in self.public:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            right = secrets.compare_digest(given.strip().encode(), self.token.encode())
            if scheme.lower() != "bearer" or not right:
                advice = "Send the token, as `Authorization: Bearer TOKEN`."
                raise HTTPException(401, advice, {"WWW-Authenticate": "Bearer"})


def _name_in(host: str) -> str | None:
    with suppress(ValueError):
        return None if "@" in host else urlsplit(f"//{host}").hostname
    return None


def _require_within(size: int, limit: Limit) -> None:
    if size > limit.bytes:
        raise HTTPException(413, f"That is over {limit.bytes // 10**6} MB. Send less at a time.")


class _Body:
    """It need not declare its length, nor ever come, and its sender may leave at any time."""

    def __init__(self, scope: Scope, receive: Receive, limit: Limit) -> None:
        self._path, self._receive, self._limit, self._size = scope["path"], receive, limit, 0
        self._coming = "expect" not in Headers(scope=scope)  # such a client waits to be asked
        self._whole = False

    async def receive(self) -> Message:
        self._coming = False
        try:
            message = await asyncio.wait_for(self._receive(), SILENCE_SECONDS)
        except asyncio.TimeoutError as error:
            raise HTTPException(408, "The upload stalled. Send it again.") from error
        if message["type"] == "http.disconnect" and not self._whole:
            log.warning("A client left in the middle of its request to %r.", self._path[:100])
            raise HTTPException(400, "The upload was cut off. Send it again.")
        self._size += len(message.get("body", b""))
        _require_within(self._size, self._limit)
        self._coming = message.get("more_body", False)
        self._whole = not self._coming
        return message

    async def discard(self) -> None:
        """Many clients read no answer until they have sent it all, and would only see a reset."""
        with suppress(HTTPException):
            while self._coming:
                await self.receive()
