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
    """The largest body for a route, and how many of its requests may be under way."""

    bytes: int
    at_once: int


LIMITS = {"/predict": Limit(32 * 10**6, 32), "/learn": Limit(250 * 10**6, 1)}
# All other routes share this one.
OTHER_LIMIT = Limit(10**6, 32)
SILENCE_SECONDS = 20
CONTENT_POLICY = (
    "default-src 'self'; img-src 'self' blob: data:; frame-ancestors 'none'; base-uri 'none'"
)
SECURITY_HEADERS = [
    (b"content-security-policy", CONTENT_POLICY.encode()),
    (b"x-content-type-options", b"nosniff"),
    (b"cache-control", b"no-store"),
]

log = logging.getLogger(__name__)


def is_loopback(host: str | None) -> bool:
    with suppress(ValueError):
        return host == "localhost" or ip_address(host or "").is_loopback
    return False


class Guard:
    """Middleware that refuses what is not allowed, limits bodies, and adds security headers."""

    def __init__(self, app: ASGIApp, token: str | None, public: Collection[str]) -> None:
        """`public` paths need no token: the page must load before it can ask for one."""
        self._app = app
        self._token = token
        self._public = public
        self._under_way: Counter[str] = Counter()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *SECURITY_HEADERS]
            await send(message)

        headers = Headers(scope=scope)
        route = scope["path"] if scope["path"] in LIMITS else "other"
        limit = LIMITS.get(route, OTHER_LIMIT)
        try:
            self._require_allowed(scope["path"], headers)
            _require_within(int(headers.get("content-length", 0)), limit)
            if self._under_way[route] >= limit.at_once:
                raise HTTPException(
                    429, "Too many requests at once. Try again.", {"Retry-After": "1"}
                )
        except HTTPException as refusal:
            answer = JSONResponse({"detail": refusal.detail}, refusal.status_code, refusal.headers)
            return await answer(scope, receive, send_with_headers)
        body = _LimitedBody(scope, receive, limit)

        async def send_answer(message: Message) -> None:
            if message.get("status", 0) >= 400:
                await body.discard_rest()
            await send_with_headers(message)

        self._under_way[route] += 1
        try:
            await self._app(scope, body.receive, send_answer)
        finally:
            self._under_way[route] -= 1

    def _require_allowed(self, path: str, headers: Headers) -> None:
        host = headers.get("host", "").lower()
        origin = headers.get("origin")
        if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}"):
            raise HTTPException(403, "Pages from elsewhere may not call this service.")
        if self._token is None:
            # Another site can point its own name at this machine, and so be the same origin.
            if not is_loopback(_without_port(host)):
                raise HTTPException(
                    403, "Call this service as localhost, or start it with --token."
                )
        elif path not in self._public:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            matches = secrets.compare_digest(given.strip().encode(), self._token.encode())
            if scheme.lower() != "bearer" or not matches:
                advice = "Send the token, as `Authorization: Bearer TOKEN`."
                raise HTTPException(401, advice, {"WWW-Authenticate": "Bearer"})


def _without_port(host: str) -> str | None:
    """The name in a Host header, or None if that is malformed."""
    with suppress(ValueError):
        return None if "@" in host else urlsplit(f"//{host}").hostname
    return None


def _require_within(size: int, limit: Limit) -> None:
    if size > limit.bytes:
        raise HTTPException(413, f"That is over {limit.bytes // 10**6} MB. Send less at a time.")


class _LimitedBody:
    """A request's body, which is refused as soon as it grows too large, stalls or is cut off."""

    def __init__(self, scope: Scope, receive: Receive, limit: Limit) -> None:
        self._path = scope["path"]
        self._receive = receive
        self._limit = limit
        self._size = 0
        # A client that sends `Expect` waits to be asked for its body.
        self._more_is_coming = "expect" not in Headers(scope=scope)
        self._complete = False

    async def receive(self) -> Message:
        self._more_is_coming = False  # which stands if this raises, so that no more is awaited
        try:
            message = await asyncio.wait_for(self._receive(), SILENCE_SECONDS)
        except asyncio.TimeoutError as error:
            raise HTTPException(408, "The upload stalled. Send it again.") from error
        if message["type"] == "http.disconnect" and not self._complete:
            log.warning("A client left in the middle of its request to %r.", self._path[:100])
            raise HTTPException(400, "The upload was cut off. Send it again.")
        self._size += len(message.get("body", b""))
        _require_within(self._size, self._limit)
        self._more_is_coming = message.get("more_body", False)
        self._complete = not self._more_is_coming
        return message

    async def discard_rest(self) -> None:
        """Many clients read no answer until they have sent it all, and would only see a reset."""
        with suppress(HTTPException):
            while self._more_is_coming:
                await self.receive()
