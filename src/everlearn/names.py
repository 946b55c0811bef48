"""Names that users give: those of classes, and addresses that may hold a password."""

import os
import re
import reprlib
import unicodedata
from collections.abc import Callable, Collection, Iterable, Sequence
from difflib import get_close_matches
from enum import Enum
from numbers import Integral
from pathlib import Path
from typing import cast

from everlearn.errors import EverlearnError, require

LONGEST_NAME = 1000
MOST_CLASSES = 100_000
MOST_LISTED = 20

# Unicode's categories of controls, marks and spaces, and the letters that are drawn as nothing.
INVISIBLE_CATEGORIES = {"Cc", "Cf", "Me", "Mn", "Zl", "Zp", "Zs"}
BLANK_LETTER = re.compile(r"[\u115f\u1160\u2800\u3164\uffa0]")

# What may differ between two spellings of one name.
DASH = re.compile(r"[\u2010-\u2015\u2212]")
DECIMAL_COMMA = re.compile(r"(?<=\d),(?=\d\d?\b)")
# Spreadsheets drop a number's leading zeros, and tables with a gap turn 1 into 1.0.
WHOLE_NUMBER = re.compile(r"(?P<sign>-?)0*(?P<digits>\d+)(?:\.00?)?")
# A hyphen that is a sign, as in "-5" or "B-", and does not just join two words.
HYPHEN_AS_SIGN = re.compile(r"(?:^|(?<=[\s_]))-(?=\d)|-$")
SPACING = re.compile(r"(?<=\d)(?P<between_digits>[\s_-]+)(?=\d)|[\s_-]")

# The start of a URL. pathlib leaves it one slash only, and a single letter would be a drive.
ADDRESS = re.compile(r"[a-z][a-z0-9+]+:/+", re.I)
HOST_AND_PORT = re.compile(r"(\[[\da-f:.]+\]|[\w.-]+)(:\d{1,5}(?=[/?#]|$))?", re.I)
# Signs that a path is a mistyped URL: "camera.lan/live" or "rtsp//", and "me:secret@" or "?key=".
STARTS_LIKE_URL = re.compile(r"[^/]*\w[.:]\w|\w+//")
LOGIN_OR_QUERY = re.compile(r"\w\w:.*@|[=?&]")


def class_name(label: object) -> str:
    """The name that a label stands for. A label is a text or a whole number, in any wrapping."""
    if isinstance(label, Enum):  # whose own text is like Fruit.APPLE
        label = label.value
    if getattr(label, "ndim", None) == 0:  # an element of an array or a tensor of labels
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
    """The name for a new class, which must be visible. An old model's classes need not be."""
    name = class_name(label)
    categories = {unicodedata.category(character) for character in BLANK_LETTER.sub("", name)}
    require(
        bool(categories - INVISIBLE_CATEGORIES),
        f"The name {name!a} has nothing that can be seen. Use letters or digits.",
    )
    return name


def new_among(labels: Iterable[str], known: Sequence[str]) -> list[str]:
    """The names of the labels that are not known yet, in the order that they first come."""
    taught = set(known)
    new = [new_name(name) for name in dict.fromkeys(labels) if name not in taught]
    if len(known) + len(new) > MOST_CLASSES:
        raise EverlearnError(
            f"That makes {len(known) + len(new):,} classes, and a model holds {MOST_CLASSES:,}. "
            "Check that the labels are classes, and not one for each image."
        )
    return new


def known_name(label: object, known: Sequence[str]) -> str:
    """The name of the known class that a label means. If there is none, the error suggests one."""
    name = class_name(label)
    if name in known:
        return name
    twin = any_spelling(name, known)
    close = [twin] if twin else get_close_matches(name, known, n=1)
    advice = f"Did you mean {close[0]!r}?" if close else "`everlearn info` lists them."
    raise EverlearnError(f"The model has no class {name!r}. {advice}")


def any_spelling(name: str, known: Collection[str]) -> str | None:
    """The known class that has this name, or else another spelling of it."""
    if name in known:
        return name
    key = spelling_key(name)
    return next((other for other in known if spelling_key(other) == key), None)


def known_names(labels: object, known: Sequence[str]) -> set[str]:
    """The names of the known classes that one label, or several, mean."""
    given = [labels] if isinstance(labels, str | Integral | Enum) else labels
    require(isinstance(given, Iterable), f"Give a class's name, or a list, not {labels!r}.")
    names = map(class_name, cast(Iterable[object], given))
    taught = set(known)  # as `known_name` searches the whole list
    return {name if name in taught else known_name(name, known) for name in names}


def require_no_twins(
    new: Iterable[str], known: Iterable[str], advice: Callable[[str], str] = lambda _: ""
) -> None:
    """Refuse a new name that is a twin, or other spelling, of a known name or another new one.

    Twins would split one thing's photos. They are not joined, as "a" and "A" may be two things.
    """
    first_spellings = {spelling_key(name): name for name in known}
    for name in new:
        twin = first_spellings.setdefault(spelling_key(name), name)
        if twin != name:
            raise EverlearnError(
                f"{name!r} is only another spelling of {twin!r}. If they are one class, spell them "
                f"alike. If they are two, add a word to one, as in {f'{name} (other)'!r}."
                + advice(name)
            )


def spelling_key(name: str) -> str:
    """What a name's spellings share: it has no case, spacing or invisible characters."""
    key = unicodedata.normalize("NFKC", name).casefold()
    key = DASH.sub("-", key)
    key = key.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    key = DECIMAL_COMMA.sub(".", key)
    key = "".join(character for character in key if unicodedata.category(character) != "Cf")
    key = key.strip()
    if number := WHOLE_NUMBER.fullmatch(key):
        key = number["sign"] + number["digits"]
    key = HYPHEN_AS_SIGN.sub("\N{MINUS SIGN}", key)  # which the next step does not remove
    # Between digits one space stays, so that "1-12" is not "11-2".
    return SPACING.sub(lambda spacing: " " if spacing["between_digits"] else "", key)


def listed(names: Iterable[str], *, quoted: bool = True) -> str:
    """The first few names, for a message, and how many more there are."""
    names = list(names)
    more = f" and {len(names) - MOST_LISTED} more" if len(names) > MOST_LISTED else ""
    return ", ".join(map(repr if quoted else str, names[:MOST_LISTED])) + more


def without_secrets(address: str) -> str:
    """A URL or a path in a form that is safe to show.

    Of a URL only the scheme and the host stay, as cameras take passwords in any other part. A path
    stays whole, unless it looks like a mistyped URL.
    """
    if scheme := ADDRESS.match(address):
        return scheme[0] + _host_in(address[scheme.end() :])
    first, *others = Path(address).parts or [""]
    on_disk = first != "//" and os.path.exists(first)  # noqa: PTH110 (pathlib fails on a long name)
    may_start_with_host = bool(others) and not on_disk
    if LOGIN_OR_QUERY.search(address) or (may_start_with_host and STARTS_LIKE_URL.match(address)):
        shown = address if on_disk else first
        return re.split(r"[:=?&;@]", shown)[0] + "..."
    return address


def _host_in(after_scheme: str) -> str:
    # An @ after a slash may be in the password or in a later part, so nothing after it is safe.
    if re.search(r"[/?#].*@", after_scheme):
        return "..."
    host = HOST_AND_PORT.match(after_scheme.rpartition("@")[2])
    return host[0] if host else "..."
