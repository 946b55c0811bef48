"""Class names, and the names of cameras."""

import os
import re
import reprlib
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from difflib import get_close_matches
from enum import Enum
from numbers import Integral
from pathlib import Path
from typing import cast

from everlearn.errors import EverlearnError, require

LONGEST_NAME = 1000
MOST_CLASSES = 100_000
MOST_LISTED = 20
UNSEEN = {"Cc", "Cf", "Me", "Mn", "Zl", "Zp", "Zs"}
# Letters and signs that are drawn as nothing.
BLANK = re.compile(r"[\u115f\u1160\u2800\u3164\uffa0]")
DASH = re.compile(r"[\u2010-\u2015\u2212]")
SIGN = re.compile(r"(?:^|(?<=[\s_]))-(?=\d)|-$")
SPACING = re.compile(r"(?<=\d)(?P<between_digits>[\s_-]+)(?=\d)|[\s_-]")
# Spreadsheets drop a number's leading zeros, and tables with a gap turn 1 into 1.0.
WHOLE_NUMBER = re.compile(r"(-?)0*(\d+)(?:\.00?)?")
# With one slash too, as pathlib leaves it. One letter would be a drive.
ADDRESS = re.compile(r"[a-z][a-z0-9+]+:/+", re.I)
HOST = re.compile(r"(\[[\da-f:.]+\]|[\w.-]+)(:\d{1,5}(?=[/?#]|$))?", re.I)


def class_name(label: object) -> str:
    if isinstance(label, Enum):  # whose own text is like Fruit.APPLE
        label = label.value
    if getattr(label, "ndim", None) == 0:  # one of an array or a tensor of labels
        label = label.item()  # type: ignore[attr-defined]
    require(
        isinstance(label, str | Integral) and str(label).strip() != "",
        f"A label must be a name or a whole number, not {reprlib.repr(label)}.",
    )
    # A folder name that is not valid UTF-8 could not be written to the model file.
    name = str(label).encode(errors="backslashreplace").decode()
    require(
        len(name) <= LONGEST_NAME,
        f"The label {name[:20]!r}... has more than {LONGEST_NAME} characters. Shorten it.",
    )
    return unicodedata.normalize("NFC", name)  # macOS spells accents another way


def new_name(label: object) -> str:
    """One to give a class. A model may have others from before, which can still be renamed."""
    name = class_name(label)
    require(
        any(unicodedata.category(each) not in UNSEEN for each in BLANK.sub("", name)),
        f"The name {name!a} has nothing that can be seen. Use letters or digits.",
    )
    return name


def new_among(labels: Iterable[str], known: Sequence[str]) -> list[str]:
    """In the order that they first come."""
    taught = set(known)
    new = [new_name(name) for name in dict.fromkeys(labels) if name not in taught]
    if len(known) + len(new) > MOST_CLASSES:
        raise EverlearnError(
            f"That makes {len(known) + len(new):,} classes, and a model holds {MOST_CLASSES:,}. "
            "Check that the labels are classes, and not one for each image."
        )
    return new


def known_name(label: object, known: Sequence[str]) -> str:
    name = class_name(label)
    if name not in known:
        twins = [each for each in known if gist(each) == gist(name)]
        close = twins or get_close_matches(name, known, n=1)
        advice = f"Did you mean {close[0]!r}?" if close else "`everlearn info` lists them."
        raise EverlearnError(f"The model has no class {name!r}. {advice}")
    return name


def known_names(labels: object, known: Sequence[str]) -> set[str]:
    """Of one label, or several."""
    given = [labels] if isinstance(labels, str | Integral | Enum) else labels
    require(isinstance(given, Iterable), f"Give a class's name, or a list, not {labels!r}.")
    names, taught = map(class_name, cast(Iterable[object], given)), set(known)
    return {name if name in taught else known_name(name, known) for name in names}


def require_no_twins(
    new: Iterable[str], known: Iterable[str], advice: Callable[[str], str] = lambda _: ""
) -> None:
    """Twins would share one thing's photos. They are not joined, as "a" and "A" may be two."""
    seen = {gist(name): name for name in known}
    for name in new:
        if (twin := seen.setdefault(gist(name), name)) != name:
            raise EverlearnError(
                f"{name!r} is only another spelling of {twin!r}. If they are one class, spell them "
                f"alike. If they are two, add a word to one, as in {f'{name} (other)'!r}."
                + advice(name)
            )


def listed(names: Iterable[str]) -> str:
    """For a message, which gives only the first few."""
    names = list(names)
    more = f" and {len(names) - MOST_LISTED} more" if len(names) > MOST_LISTED else ""
    return ", ".join(map(repr, names[:MOST_LISTED])) + more


def gist(name: str) -> str:
    """What is left of a name without its case, its spacing and its invisible characters."""
    plain = DASH.sub("-", unicodedata.normalize("NFKC", name).casefold())
    plain = re.sub(r"(?<=\d),(?=\d\d?\b)", ".", plain.replace("\u2019", "'"))
    plain = "".join(each for each in plain if unicodedata.category(each) != "Cf").strip()
    if number := WHOLE_NUMBER.fullmatch(plain):
        plain = number[1] + number[2]
    signed = SIGN.sub("\N{MINUS SIGN}", plain)
    return SPACING.sub(lambda found: " " if found["between_digits"] else "", signed)


def without_secrets(address: str) -> str:
    """A URL's scheme and host alone, as cameras take passwords in any other part.

    A mistyped URL looks like a path, so a path is cut too if it has a host, a login or a query.
    """
    if scheme := ADDRESS.match(address):
        rest = address[scheme.end() :]
        # An @ after a slash may be in the password or in a later part, so nothing after it is safe.
        host = None if re.search(r"[/?#].*@", rest) else HOST.match(rest.rpartition("@")[2])
        return scheme[0] + (host[0] if host else "...")
    first, *others = Path(address).parts or [""]
    on_disk = first != "//" and os.path.exists(first)  # noqa: PTH110 (pathlib fails on a long name)
    starts_with_host = others and not on_disk and re.match(r"[^/]*\w[.:]\w|\w+//", address)
    if not (starts_with_host or re.search(r"\w\w:.*@|[=?&]", address)):
        return address
    return re.split(r"[:=?&;@]", address if on_disk else first)[0] + "..."
