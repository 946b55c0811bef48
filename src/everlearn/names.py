"""Class names."""

import logging
import re
import unicodedata
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from numbers import Integral

from everlearn.errors import EverlearnError, require

LONGEST_NAME = 1000
MOST_CLASSES = 100_000
SPACING = re.compile(r"[\s_\-\u200b\ufeff]")

log = logging.getLogger(__name__)


def class_name(label: object) -> str:
    if getattr(label, "ndim", None) == 0:  # one of an array or a tensor of labels
        label = label.item()  # type: ignore[attr-defined]
    require(
        isinstance(label, str | Integral) and str(label).strip() != "",
        f"A label must be a name or a whole number, not {label!r}.",
    )
    # A folder name that is not valid UTF-8 could not be written to the model file.
    name = str(label).encode(errors="backslashreplace").decode()
    require(
        len(name) <= LONGEST_NAME,
        f"The label {name[:20]!r}... has more than {LONGEST_NAME} characters. Shorten it.",
    )
    return unicodedata.normalize("NFC", name)  # macOS spells accents another way


def new_among(labels: Iterable[str], known: Sequence[str]) -> list[str]:
    """In the order that they first come."""
    taught = set(known)
    new = [name for name in dict.fromkeys(labels) if name not in taught]
    if len(known) + len(new) > MOST_CLASSES:
        raise EverlearnError(
            f"That makes {len(known) + len(new):,} classes, and a model holds {MOST_CLASSES:,}. "
            "Check that the labels are classes, and not one for each image."
        )
    return new


def known_name(label: object, known: Sequence[str]) -> str:
    name = class_name(label)
    if name not in known:
        twins = [each for each in known if _gist(each) == _gist(name)]
        close = twins or get_close_matches(name, known, n=1)
        advice = f"Did you mean {close[0]!r}?" if close else "`everlearn info` lists them."
        raise EverlearnError(f"The model has no class {name!r}. {advice}")
    return name


def warn_of_twins(new: Iterable[str], known: Iterable[str], advice: str) -> None:
    """They are not joined, since "a" and "A" may well be two classes."""
    seen = {_gist(name): name for name in known}
    for name in new:
        if (twin := seen.setdefault(_gist(name), name)) != name:
            log.warning(
                "%r differs from %r only in case or spacing, and counts as another class. %s",
                *(name, twin, advice),
            )


def _gist(name: str) -> str:
    return SPACING.sub("", unicodedata.normalize("NFKC", name).casefold())
