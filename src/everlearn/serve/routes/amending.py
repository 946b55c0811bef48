"""The routes that tell what a model knows and how it came to, and those that change that."""

from collections.abc import Callable
from typing import Annotated

from fastapi import APIRouter, Query
from fastapi.responses import Response
from pydantic import BaseModel, Field

from everlearn.core.draft import Draft
from everlearn.errors import require
from everlearn.serve.classes import Accuracy, Known, Lookalikes, Spelling
from everlearn.serve.history import History
from everlearn.serve.routes.requests import By, json_of
from everlearn.serve.targets import Chosen, Target

MOST_ENTRIES = 10_000


class Change(BaseModel, extra="forbid"):
    version: str | None = Field(None, description="It is refused unless the model is still this.")
    by: By = None


class Renaming(Change):
    old: str
    new: str
    merge: bool = Field(False, description="`new` is a class too, and `old` joins it.")


class Forgetting(Change):
    classes: list[str] = Field([])
    purge: bool = Field(
        False, description="Erase them for good, or with no class all that was taken back."
    )


class Unlearning(Change):
    ids: list[str]
    label: str | None = Field(None, description="Only what the tasks taught this class.")


class Relabelling(Change):
    id: str
    new: str
    label: str | None = Field(None, description="Only what the task taught this class.")


class Restoring(Change):
    ids: list[str] = Field([], description="Of tasks.")
    change: str | None = Field(None, description="Or the version of a forget or an unlearn.")


routes = APIRouter()


@routes.get("/classes", response_model=Known)
def classes(target: Chosen) -> Response:
    return json_of(Known.of(target.model.served.current().model))


@routes.get("/spelling")
def spelling(name: str, target: Chosen) -> Spelling:
    """Whether a name is that of a known class, or near one."""
    return Spelling.of(name, target.model.served.current().classes)


@routes.get("/accuracy", response_model=Accuracy)
def accuracy(target: Chosen) -> Response:
    return json_of(target.model.accuracy())


@routes.get("/lookalikes")
def lookalikes(target: Chosen) -> Lookalikes:
    return Lookalikes.of(target.model.accuracy())


@routes.get("/history", response_model=History)
def history(
    target: Chosen, count: Annotated[int, Query(ge=1, le=MOST_ENTRIES)] = 50, name: str = ""
) -> Response:
    served = target.model.served
    return json_of(History.of(served.current().model, served.authors, count=count, name=name))


@routes.post("/rename", response_model=Known)
def rename(asked: Renaming, target: Chosen) -> Response:
    return _changed(target, asked, lambda at: at.rename(asked.old, asked.new, merge=asked.merge))


@routes.post("/forget", response_model=Known)
def forget(asked: Forgetting, target: Chosen) -> Response:
    return _changed(target, asked, lambda draft: draft.forget(asked.classes, purge=asked.purge))


@routes.post("/unlearn", response_model=Known)
def unlearn(asked: Unlearning, target: Chosen) -> Response:
    return _changed(target, asked, lambda draft: draft.unlearn(asked.ids, asked.label, purge=False))


@routes.post("/relabel", response_model=Known)
def relabel(asked: Relabelling, target: Chosen) -> Response:
    return _changed(target, asked, lambda draft: draft.relabel(asked.id, asked.new, asked.label))


@routes.post("/restore", response_model=Known)
def restore(asked: Restoring, target: Chosen) -> Response:
    require(bool(asked.ids) != bool(asked.change), "Give either `ids` or `change`.")
    if change := asked.change:
        return _changed(target, asked, lambda draft: draft.revert(change))
    return _changed(target, asked, lambda draft: draft.restore(asked.ids))


@routes.post("/undo", response_model=Known)
def undo(target: Chosen, asked: Change | None = None) -> Response:
    return _changed(target, asked or Change(version=None), Draft.undo)


def _changed(target: Target, asked: Change, change: Callable[[Draft], object]) -> Response:
    model = target.model
    saved = model.amending.submit(model.served.change, change, asked.version, asked.by).result()
    return json_of(Known.of(saved))
