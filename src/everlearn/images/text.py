"""The text of a list file, in the encodings that spreadsheets save."""

import json
import logging
import re
from collections.abc import Sequence
from pathlib import Path

from everlearn.errors import EverlearnError, SettingError, cause_of
from everlearn.names import class_name

MOST_BYTES = 200_000_000
# What other code pages look like when read as the Western one: runs of accented letters, signs
# that no name has, and signs inside a word. Libraries that detect encodings need more words than
# a list has: they misread short lists, even some in UTF-8.
NOT_WESTERN = re.compile(r"[^\0-\x7f]{3}|[ƒ†‡‰¤¦¨¬¯¶\ufffd]|[^\W\d][³¹¿¼¾£¥][^\W\d]")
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
    form = encoding or json.detect_encoding(data)  # which form of Unicode, by its first bytes
    if not encoding and "\0" in data[:1000].decode(form, "ignore"):
        raise EverlearnError(f"{path} is not a text file. Give a folder, or a list saved as CSV.")
    try:
        return data.decode(form).lstrip("\ufeff")
    except LookupError as error:
        raise SettingError(f"There is no encoding {encoding!r}. {ADVICE}") from error
    except UnicodeError as error:
        if encoding or form != "utf-8":
            raise EverlearnError(f"{path} is not {form} text. {ADVICE}") from error
    text = data.decode("cp1252", "replace")
    if odd := NOT_WESTERN.search(text):
        line = text.count("\n", 0, odd.start()) + 1
        raise EverlearnError(f"Line {line} of {path} is not UTF-8 or Western text. {ADVICE}")
    word = next(word for word in re.split(r"[\t\n\r ,;|]", text) if not word.isascii())
    log.warning(
        "Read %s as Windows-1252, which spells a word %r. If that is wrong: %s", path, word, ADVICE
    )
    return text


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
