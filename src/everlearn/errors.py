"""Failures that the user can put right. Each message is one line and says what to do."""


class EverlearnError(Exception):
    """Data, weights, a model file or the machine does not allow what was asked."""


class SettingError(EverlearnError, ValueError):
    """The call itself is wrong: an unknown name, a value out of range, a contradiction."""


def require(condition: bool, message: str) -> None:
    """Raise a `SettingError` unless the condition holds."""
    if not condition:
        raise SettingError(message)


def cause_of(error: BaseException) -> str:
    """Another library's error, short enough to stand inside one of our lines."""
    text = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
    return text.splitlines()[0].rstrip(".")
