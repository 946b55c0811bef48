"""Teach an image classifier new classes on the device, without keeping old images."""

from importlib import import_module
from typing import TYPE_CHECKING

from everlearn.errors import CheckFailed, EverlearnError, SettingError
from everlearn.results import (
    CalibrationReport,
    Candidate,
    CheckReport,
    Evaluation,
    Event,
    ModelInfo,
    Prediction,
    TaskReport,
)

if TYPE_CHECKING:
    from everlearn.learner import Learner
    from everlearn.predictor import Predictor

__all__ = [
    "CalibrationReport",
    "Candidate",
    "CheckFailed",
    "CheckReport",
    "Evaluation",
    "Event",
    "EverlearnError",
    "Learner",
    "ModelInfo",
    "Prediction",
    "Predictor",
    "SettingError",
    "TaskReport",
]

# Imported when first used, so that `--help` and `info` load no more than they need.
_LAZY = {"Learner": "everlearn.learner", "Predictor": "everlearn.predictor"}


def __getattr__(name: str) -> type:
    if name in _LAZY:
        return getattr(import_module(_LAZY[name]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
