"""Teach an image classifier new classes on the device, without keeping old images."""

from typing import TYPE_CHECKING

from everlearn.errors import EverlearnError, SettingError

if TYPE_CHECKING:
    from everlearn.learner import Learner

__all__ = ["EverlearnError", "Learner", "SettingError"]


def __getattr__(name: str) -> "type[Learner]":
    # torch takes seconds to import, and `--help`, `info` and `images/` must do without it.
    if name == "Learner":
        from everlearn.learner import Learner

        return Learner
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
