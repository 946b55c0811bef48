"""The text of a list file, in the encodings that spreadsheets save."""

import codecs
import logging
import re
from pathlib import Path

from everlearn.errors import EverlearnError, SettingError, cause_of

MOST_BYTES = 200_000_000
WESTERN = "cp1252"
# What other code pages look like when read as the Western one: runs of accented letters, signs
# that no name has, and signs inside a word.
NOT_WESTERN = re.compile(r"[^\0-\x7f]{3}|[ƒ†‡‰¤¦¨¬¯¶\ufffd]|[^\W\d][³¹¿¼¾£¥][^\W\d]")
NOT_ASCII = re.compile(r"\w{0,20}[^\0-\x7f]\w{0,20}")
ADVICE = "Save the list as CSV UTF-8, or give the command its code page: --encoding cp1251."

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
    known = encoding or _unicode_form(data)
    try:
        return data.decode(known or "utf-8").lstrip("\ufeff")
    except LookupError as error:
        raise SettingError(f"There is no encoding {encoding!r}. {ADVICE}") from error
    except UnicodeError as error:
        if known or b"\0" in data:
            raise EverlearnError(f"{path} is not {known or 'UTF-8'} text. {ADVICE}") from error
    return _western(path, data.decode(WESTERN, "replace"))


def _unicode_form(data: bytes) -> str | None:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if data[:2].count(0) == 1:  # no mark, and a Latin letter first
        return "utf-16-le" if data[0] else "utf-16-be"
    return "utf-8" if data.startswith(codecs.BOM_UTF8) else None


def _western(path: Path, text: str) -> str:
    """A list has too few words to detect a code page by, so only the commonest is assumed."""
    if odd := NOT_WESTERN.search(text):
        line = text.count("\n", 0, odd.start()) + 1
        raise EverlearnError(f"Line {line} of {path} is not UTF-8 or Western text. {ADVICE}")
    log.warning(
        "Read %s as Windows-1252, which spells a word %r. If that is wrong: %s",
        *(path, next(NOT_ASCII.finditer(text))[0], ADVICE),
    )
    return text
