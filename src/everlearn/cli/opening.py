"""Opening the MODEL that a command is given."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from everlearn.errors import require

if TYPE_CHECKING:
    from everlearn.core.check import Gate
    from everlearn.core.loaded_model import LoadedModel
    from everlearn.core.predict import Answering
    from everlearn.model.file_format import ModelFiles
    from everlearn.model.model import Model
    from everlearn.runtime.runtime import Runtime


@dataclass(frozen=True)
class Running:
    """The options that say how to run a model."""

    backbone: str | None = None
    device: str = "cpu"
    memory: str | None = None
    precision: str | None = None
    region: str | None = None

    def runtime(self) -> "Runtime":
        from everlearn.methods.backbone import choose_device
        from everlearn.runtime.runtime import Runtime

        return Runtime.of(choose_device(self.device), self.memory, self.precision)

    def load(self, path: Path, model: "Model | None" = None) -> "LoadedModel":
        """The model that was read from `path`, or else the one that is there."""
        from everlearn.core.loaded_model import LoadedModel
        from everlearn.model.file_format import ModelFiles

        runtime = self.runtime()
        return LoadedModel.of(
            model or ModelFiles().read(path), runtime, path=path, backbone=self.backbone
        ).within(self.region)

    def moved(self, model: "Model") -> "Model":
        """For a change that needs no backbone. A new place for it is checked and remembered."""
        if self.backbone is None or model.card.settings.get("training.backbone"):
            return model
        from everlearn.encoders.weights import reload_weights

        record = reload_weights(model.card, self.backbone).record
        return replace(model, card=replace(model.card, backbone=record))


def gate_of(check: str | None, max_drop: float | None, encoding: str | None) -> "Gate | None":
    if check is None:
        require(max_drop is None, "--max-drop does nothing without --check. Give both.")
        return None
    from everlearn.core.check import MAX_DROP, Gate
    from everlearn.images.find import find_labelled

    return Gate(find_labelled(check, None, encoding), MAX_DROP if max_drop is None else max_drop)


def is_exported(model: Path) -> bool:
    return model.suffix.lower() == ".onnx"


def require_not_exported(model: Path) -> None:
    require(
        not is_exported(model),
        f"{model} is named as an export, which can only answer. Give the model file.",
    )


def opened_to_predict(path: Path, running: Running) -> "Answering":
    if not is_exported(path):
        return running.load(path)
    from everlearn.predictor import Export

    require(
        (running.backbone, running.memory) == (None, None)
        and running.device in ("auto", "cpu")
        and running.precision in (None, "auto", "float32"),
        "An exported model runs on the CPU as it was exported. Leave out --backbone, --device, "
        "--memory and --precision.",
    )
    return Export(path).within(running.region)


def opened_to_learn(
    path: Path,
    files: "ModelFiles",
    running: Running,
    *,
    method: str | None,
    size: int | None,
    settings: dict[str, str],
) -> "LoadedModel":
    """The file need not exist yet. One that does must not contradict the options."""
    from everlearn.core.loaded_model import LoadedModel
    from everlearn.encoders.locate import DEFAULT_BACKBONE
    from everlearn.recipes.catalogue import DEFAULT_METHOD
    from everlearn.recipes.settings import configured, recipe_in, settings_of

    if not path.exists():
        return LoadedModel.new(
            running.runtime(),
            backbone=DEFAULT_BACKBONE if running.backbone is None else running.backbone,
            method=DEFAULT_METHOD if method is None else method,
            size=size,
            settings=settings,
            region=running.region,
        )
    model = files.read(path)
    card, recipe = model.card, recipe_in(model.card)
    stored = {"--method": card.method, "--size": card.preprocessing.size, **settings_of(recipe)}
    asked = {"--method": method, "--size": size, **settings_of(configured(recipe, settings))}
    for name, given in asked.items():
        require(
            given in (None, stored.get(name)),
            f"{path} was made with {name} {stored.get(name)}, which cannot change to {given}. "
            "Leave that out, or learn into a new file.",
        )
    return running.load(path, model)
