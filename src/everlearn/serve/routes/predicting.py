"""`/predict`"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import ExitStack, aclosing
from io import BytesIO
from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Request

from everlearn.errors import require
from everlearn.images.views import parse_region
from everlearn.runtime.device import map_large_buffers
from everlearn.serve.forms import FormReader, Upload, is_form
from everlearn.serve.guard import LIMITS
from everlearn.serve.metrics import Metrics
from everlearn.serve.predicting import (
    Predictions,
    PredictOptions,
    UploadedImages,
)
from everlearn.serve.routes.requests import IMAGE, require_among
from everlearn.serve.targets import Chosen
from everlearn.serve.upload_budget import UploadBudget

MOST_PREDICTED = 16
PREDICT_BODY = {
    "multipart/form-data": {
        "schema": {"properties": {"images": {"type": "array", "items": IMAGE}}}
    },
    "application/octet-stream": {"schema": IMAGE},
}


def predict_routes(metrics: Metrics, *, capped: bool) -> APIRouter:
    if capped:
        map_large_buffers()  # or the copies of a growing upload could pass the cap
    budget = UploadBudget(capped=capped)
    routes = APIRouter()

    @routes.post("/predict", openapi_extra={"requestBody": {"content": PREDICT_BODY}})
    async def predict(
        request: Request,
        target: Chosen,
        attention: bool = False,
        top: int | None = None,
        among: Annotated[list[str] | None, Query()] = None,
        region: str | None = None,
    ) -> Predictions:
        """For one image as the body, or several in a form. All are answered by one model."""
        batcher = target.model.batcher
        question = PredictOptions(
            top, tuple(among) if among else None, parse_region(region) or target.region, attention
        )
        declared = int(request.headers.get("content-length", 0))
        async with budget.holding(declared or LIMITS["/predict"].bytes):
            chunks = batcher.within_cap(request.stream(), declared) if capped else request.stream()
            async with aclosing(chunks):
                images = await _images_in(chunks, request.headers.get("content-type", ""))
            try:
                found = await asyncio.wrap_future(batcher.submit(images, question))
            finally:
                images.clear()  # now, as a refusal's traceback may keep the list for long
        first = found.predictions[0]
        require(
            not all(each.error for each in found.predictions),
            f"Cannot read {first.path or 'the body'}: {first.error}. Send another image.",
        )
        metrics.answered(found.predictions)
        return found

    return routes


async def _images_in(chunks: AsyncIterator[bytes], content_type: str) -> UploadedImages:
    """They stay in memory, so a camera wears out no card and needs no disk that can be written."""
    with ExitStack() as held:
        files: list[BytesIO] = []

        def file_at(place: int) -> BytesIO:
            if place == MOST_PREDICTED:
                raise HTTPException(413, f"Send at most {MOST_PREDICTED} images at a time.")
            files.append(held.enter_context(BytesIO()))
            return files[place]

        # Any other type will do, since cameras and `curl --data-binary` seldom name the right one.
        body = FormReader(content_type, file_at) if is_form(content_type) else file_at(0)
        async for chunk in chunks:
            body.write(chunk)
        if isinstance(body, BytesIO):
            return [(None, body.getvalue())]
        fields = body.fields()
        require_among((name for name, _ in fields), ["images"], "field")
        uploads = [value for _, value in fields if isinstance(value, Upload)]
        require(0 < len(uploads) == len(fields), "`images` must be image files.")
        return [(each.name, file.getvalue()) for each, file in zip(uploads, files, strict=True)]
