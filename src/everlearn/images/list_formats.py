"""The text of a list file, in the encodings that spreadsheets save."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

from everlearn.errors import EverlearnError, SettingError, cause_of
from everlearn.names import class_name

MOST_BYTES = 200_000_000
# A list has too few words to tell one code page from another: offered more, chardet takes a
# quarter of French and Spanish lists for Greek, Cyrillic or Central European.
UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
WESTERN = "cp1252"
ADVICE = "Save the list as CSV UTF-8, or give the command its code page, as in --encoding cp1251."

log = logging.getLogger(__name__)


def read_text(path: Path, encoding: str | None) -> str:
    try:
        with path.open("rb") as file:
            if path.stat().st_size > MOST_BYTES:
                raise EverlearnError(
                    f"{path} is larger than the {MOST_BYTES // 10**6} MB that a list may be. "
                    "Split it into tasks."
                )
            data = file.read(MOST_BYTES)
    except OSError as error:
        raise EverlearnError(f"Cannot read {path}: {cause_of(error)}.") from error
    if not (form := encoding or _encoding_of(data)):
        raise EverlearnError(
            f"{path} is not a text file. Give a folder, a list saved as CSV UTF-8, or an image or "
            "a clip with --label NAME."
        )
    try:
        text = data.decode(form).lstrip("\ufeff")
    except LookupError as error:
        raise SettingError(f"There is no encoding {encoding!r}. {ADVICE}") from error
    except UnicodeError as error:
        raise EverlearnError(f"{path} is not {form} text. {ADVICE}") from error
    if form == WESTERN and not encoding:
        log.warning("Read %s as Windows-1252. If its names come out wrong: %s", path, ADVICE)
    return text


def _encoding_of(data: bytes) -> str | None:
    import chardet  # here, as only a list needs it

    found = chardet.detect(
        data, include_encodings=[*UNICODE, WESTERN], max_bytes=MOST_BYTES, compat_names=False
    )
    return found["encoding"]


def read_names(path: Path, known: Sequence[str], encoding: str | None) -> list[str]:
    """One on each line, as typed or as a spreadsheet saves a column."""
    exact, names = set(known), []
    for line in re.split(r"[\r\n]+", read_text(path, encoding)):
        name = class_name(line) if line.strip() else ""
        if name not in exact:
            name = name.replace("\xa0", " ").strip(",; \t")
            quoted = len(name) > 1 and name[0] == name[-1] == '"'
            name = name[1:-1].replace('""', '"') if quoted else name
        names += [name] if name else []
    if not names:
        raise EverlearnError(f"{path} names no class. Put one on each line.")
    return names
