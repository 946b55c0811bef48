"""The learner of a model file that need not exist yet."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from everlearn.errors import require

if TYPE_CHECKING:
    from everlearn.learner import Learner


def opened(
    model: Path,
    method: str | None,
    backbone: str | None,
    size: int | None,
    changes: dict[str, str],
    memory: str | None,
    precision: str,
    device: str,
) -> "Learner":
    from everlearn.backbone.locate import DEFAULT_BACKBONE
    from everlearn.learner import Learner
    from everlearn.methods.catalogue import DEFAULT_METHOD

    running: dict[str, Any] = {"device": device, "memory": memory, "precision": precision}
    if model.exists():
        learner = Learner.load(model, backbone=backbone, **running)
        _require_no_contradiction(model, method, size, changes)
        return learner
    return Learner(
        DEFAULT_BACKBONE if backbone is None else backbone,
        method=DEFAULT_METHOD if method is None else method,
        size=size,
        settings=changes,
        **running,
    )


def _require_no_contradiction(
    model: Path, method: str | None, size: int | None, changes: dict[str, str]
) -> None:
    from everlearn.methods.settings import configured, settings_of
    from everlearn.model import stored_recipe
    from everlearn.store.model_file import read_card

    card = read_card(model)
    recipe = stored_recipe(model, card)
    stored = {"--method": card.method, "--size": card.preprocessing.size, **settings_of(recipe)}
    asked = {"--method": method, "--size": size, **settings_of(configured(recipe, changes))}
    for name, given in asked.items():
        require(
            given in (None, stored.get(name)),
            f"{model} was made with {name} {stored.get(name)}, which cannot change to {given}. "
            "Leave that out, or learn into a new file.",
        )
