"""Failures that the user can put right. Each message is one line and says what to do."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral

from everlearn.results import CheckReport

NOT_FINITE = (
    "The features or statistics are not finite. Nothing was changed. Check the backbone's weights."
)


class EverlearnError(Exception):
    """Data, weights, a model file or the machine does not allow what was asked."""


class SettingError(EverlearnError, ValueError):
    """The call itself is wrong: an unknown method, a value out of range, a contradiction."""


class CheckFailed(EverlearnError):
    """A change made the model worse on the check images, and was not made."""

    def __init__(self, message: str, check: CheckReport | None = None) -> None:
        super().__init__(message)
        self.check = check


def require(condition: bool, message: str) -> None:
    """Raise a `SettingError` unless the condition holds."""
    if not condition:
        raise SettingError(message)


def whole_number(name: str, value: object, least: int, most: int) -> int:
    """Python's own int for any whole number in range, such as NumPy's."""
    if isinstance(value, Integral) and not isinstance(value, bool) and least <= int(value) <= most:
        return int(value)
    raise SettingError(f"{name} must be a whole number from {least} to {most}, not {value!r}.")


def cause_of(error: BaseException) -> str:
    """Another library's error, short enough to stand inside one of our lines."""
    text = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
    return text.splitlines()[0].rstrip(".")


def install_command(extra: str) -> str:
    """With this Python: a pip that lacks everlearn could fetch another package of its name."""
    python = f'"{sys.executable}"' if " " in sys.executable else sys.executable
    return f'{python} -m pip install "everlearn[{extra}]"'


@contextmanager
def needing(extra: str, purpose: str) -> Iterator[None]:
    """Around the imports of what is not installed with the core."""
    try:
        yield
    except ImportError as error:
        raise EverlearnError(
            f"{purpose} needs {error.name or 'a package'}, from the {extra} extra. "
            f"Install it: {install_command(extra)}"
        ) from error
