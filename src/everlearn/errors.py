"""Failures that the user can put right. Each message is one line and says what to do."""

import shlex
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Integral
from pathlib import Path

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


class AmbiguousFolder(EverlearnError):
    """A folder could mean several things."""

    folder: Path
    cause: str
    readings: Mapping[str, Path]
    """The data to give in its place, by a phrase that says when."""

    @classmethod
    def of(cls, folder: Path, cause: str, readings: Mapping[str, Path]) -> "AmbiguousFolder":
        advice = (f"{when}, give {str(data)!r} as the data." for when, data in readings.items())
        error = cls(" ".join([cause, *advice]))
        error.folder, error.cause, error.readings = folder, cause, readings
        return error

    def with_commands(self, words: Sequence[str]) -> str:
        """The message for a command line, with that line mended for each reading."""
        places = [at for at, word in enumerate(words) if at and Path(word) == self.folder]
        if not places:
            return str(self)
        before, after = words[: places[0]], words[places[0] + 1 :]
        advice = (
            f"{when}, run `{command_line(['everlearn', *before, data, *after])}`."
            for when, data in self.readings.items()
        )
        return " ".join([self.cause, *advice])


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


def command_line(words: Iterable[object]) -> str:
    """Windows' prompt knows no single quotes, which shlex puts around any path with a backslash."""
    quoted = subprocess.list2cmdline if sys.platform == "win32" else shlex.join
    return quoted(map(str, words))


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
