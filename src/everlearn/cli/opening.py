"""Opening the MODEL that a command is given."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from everlearn.errors import require

if TYPE_CHECKING:
    from everlearn.learner import Learner
    from everlearn.predicting import Predicting


def is_exported(model: Path) -> bool:
    return model.suffix.lower() == ".onnx"


def require_not_exported(model: Path) -> None:
    require(
        not is_exported(model),
        f"{model} is named as an export, for `predict` and `eval` alone. Give the model file.",
    )


def opened_to_predict(
    model: Path, backbone: str | None, device: str, memory: str | None, precision: str
) -> "Predicting":
    if is_exported(model):
        from everlearn.export.predictor import Predictor

        require(
            (backbone, memory, precision) == (None, None, "float32") and device in ("auto", "cpu"),
            "An exported model runs on the CPU as it was exported. Leave out --backbone, --device, "
            "--memory and --precision.",
        )
        return Predictor(model)
    from everlearn.learner import Learner

    return Learner.load(model, backbone=backbone, device=device, memory=memory, precision=precision)


def opened_to_learn(
    model: Path,
    method: str | None,
    backbone: str | None,
    size: int | None,
    changes: dict[str, str],
    device: str,
    memory: str | None,
    precision: str,
) -> "Learner":
    """The file need not exist yet."""
    from everlearn.backbone.locate import DEFAULT_BACKBONE
    from everlearn.learner import Learner
    from everlearn.methods.catalogue import DEFAULT_METHOD

    running: dict[str, Any] = {"device": device, "memory": memory, "precision": precision}
    if model.exists():
        learner = Learner.load(model, backbone=backbone, **running)
        _require_no_contradiction(model, learner, method, size, changes)
        return learner
    return Learner(
        DEFAULT_BACKBONE if backbone is None else backbone,
        method=DEFAULT_METHOD if method is None else method,
        size=size,
        settings=changes,
        **running,
    )


def _require_no_contradiction(
    model: Path, learner: "Learner", method: str | None, size: int | None, changes: dict[str, str]
) -> None:
    from everlearn.learner import model_of
    from everlearn.methods.settings import configured, settings_of

    card, recipe = model_of(learner).card, model_of(learner).recipe
    stored = {"--method": card.method, "--size": card.preprocessing.size, **settings_of(recipe)}
    asked = {"--method": method, "--size": size, **settings_of(configured(recipe, changes))}
    for name, given in asked.items():
        require(
            given in (None, stored.get(name)),
            f"{model} was made with {name} {stored.get(name)}, which cannot change to {given}. "
            "Leave that out, or learn into a new file.",
        )
