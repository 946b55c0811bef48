"""Opening the MODEL that a command is given: to answer, to change it, or to teach it."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING

from everlearn.cli.options import Design, Hardware, parse_settings
from everlearn.errors import require
from everlearn.runtime.files import stamp_of

if TYPE_CHECKING:
    from everlearn.core.draft import Draft
    from everlearn.core.load_options import LoadOptions
    from everlearn.core.loaded_model import LoadedModel
    from everlearn.core.model_file import ModelFile
    from everlearn.core.predict import PredictingModel
    from everlearn.model.card import Card
    from everlearn.predictor import BasePredictor

ON_CPU = Hardware(device="cpu")
"""For the commands that have no --device."""


def is_export(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def require_not_export(path: Path) -> None:
    require(
        not is_export(path),
        f"{path} is named as an export, which can only answer. Give the model file.",
    )


def open_to_predict(path: Path, backbone: str | None, hardware: Hardware) -> "BasePredictor":
    """A model file or an export, as the object that Python users predict with."""
    from everlearn.predictor import BasePredictor

    stamp = stamp_of(path)
    return BasePredictor(open_to_answer(path, hardware.load_options(backbone)), path, stamp)


def open_to_answer(path: Path, options: "LoadOptions") -> "PredictingModel":
    if not is_export(path):
        return options.load_to_answer(path)
    require(
        options.backbone is None
        and options.memory is None
        and options.device in ("auto", "cpu")
        and options.precision in (None, "auto", "float32"),
        "An exported model runs on the CPU as it was exported. Leave out --backbone, --device, "
        "--memory and --precision.",
    )
    from everlearn.core.exported_model import ExportedModel

    return ExportedModel(path)


def open_to_change(
    path: Path, backbone: str | None, hardware: Hardware = ON_CPU
) -> "AbstractContextManager[Draft]":
    from everlearn.core.model_file import edit_file

    require_not_export(path)
    return edit_file(path, hardware.load_options(backbone))


def open_or_create(
    file: "ModelFile", design: Design, options: "LoadOptions", region: str | None
) -> "LoadedModel":
    """The file's model, or a new one of that design if there is no file yet."""
    if not file.path.exists():
        settings = parse_settings(design.settings)
        return options.new(method=design.method, size=design.size, settings=settings, region=region)
    model = file.read()
    _require_same_design(file.path, model.card, design)
    return options.load(file.path, model)


def _require_same_design(path: Path, card: "Card", design: Design) -> None:
    """A later call may repeat the options that made the model, but not contradict them."""
    from everlearn.recipes.settings import configured, recipe_in, settings_of

    recipe = recipe_in(card)
    stored = {"--method": card.method, "--size": card.preprocessing.size, **settings_of(recipe)}
    asked = {
        "--method": design.method,
        "--size": design.size,
        **settings_of(configured(recipe, parse_settings(design.settings))),
    }
    for name, given in asked.items():
        require(
            given in (None, stored.get(name)),
            f"{path} was made with {name} {stored.get(name)}, which cannot change to {given}. "
            "Leave that out, or learn into a new file.",
        )
