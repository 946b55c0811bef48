"""What the routes share in reading a request, and in answering it."""

from collections.abc import Iterable
from typing import Annotated

import msgspec
from fastapi import Request
from fastapi.responses import Response
from pydantic import Field

from everlearn.errors import require

IMAGE = {"type": "string", "format": "binary"}
By = Annotated[str | None, Field(max_length=100, description="Who asks, as /history is to say.")]
JobId = Annotated[
    str | None, Field(pattern=r"^[A-Za-z0-9_-]{1,64}$", description="The job's name.")
]


async def require_known_parameters(request: Request) -> None:
    """One that is passed over, such as a misspelt `version`, would do harm in silence."""
    route = request.app.openapi()["paths"][request.scope["route"].path][request.method.lower()]
    known = [each["name"] for each in route.get("parameters", []) if each["in"] == "query"]
    require_among(request.query_params, known, "parameter")
    if "requestBody" not in route:
        require(not await request.body(), "This route takes no body. Leave it out.")


def require_among(given: Iterable[str], known: list[str], kind: str) -> None:
    for name in given:
        takes = f"It takes: {', '.join(known)}" if known else "Leave it out"
        require(name in known, f"This route has no {kind} {name[:100]!r}. {takes}.")


def json_of(content: object) -> Response:
    """FastAPI's own encoding takes a hundred times as long over thousands of classes."""
    return Response(msgspec.json.encode(content), media_type="application/json")
