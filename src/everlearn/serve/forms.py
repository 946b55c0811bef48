"""Reading a form as it arrives, with each file written straight to where its route wants it.

Starlette's reader holds small files in memory and puts the rest in /tmp, which may be memory too.
"""

from collections.abc import Callable
from dataclasses import dataclass
from io import BytesIO
from typing import IO

from fastapi import HTTPException
from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

MOST_FILES = 1000
MOST_TEXT_BYTES = 2 * 10**6


@dataclass(frozen=True)
class Upload:
    """A file of a form. They come in the order of their places."""

    name: str
    """The client's, which is only ever reported back."""


def is_form(content_type: str) -> bool:
    return content_type.lower().startswith("multipart/")


class FormReader:
    def __init__(self, content_type: str, file_at: Callable[[int], IO[bytes]]) -> None:
        """`file_at` gives the file to write for a place. It may close the one before."""
        if not (boundary := parse_options_header(content_type)[1].get(b"boundary")):
            raise HTTPException(400, "The form's Content-Type names no boundary. Add it.")
        self._file_at, self._files, self._text_bytes = file_at, 0, 0
        self._fields: list[tuple[str, Upload | BytesIO]] = []
        self._header, self._value, self._disposition = bytearray(), bytearray(), b""
        self._file: IO[bytes] | None = None
        self._text, self._ended = BytesIO(), False
        self._parser = MultipartParser(
            boundary,
            {
                "on_header_field": lambda *piece: self._header.extend(self._counted(*piece)),
                "on_header_value": lambda *piece: self._value.extend(self._counted(*piece)),
                "on_header_end": self._end_header,
                "on_headers_finished": self._begin_content,
                "on_part_data": self._add_content,
                "on_end": self._end,
            },
        )

    def write(self, chunk: bytes) -> None:
        try:
            self._parser.write(chunk)
        except FormParserError as error:
            raise HTTPException(400, "The form is malformed. Send multipart/form-data.") from error

    def fields(self) -> list[tuple[str, Upload | str]]:
        """Once all of it has been written."""
        if not self._ended:
            raise HTTPException(400, "The form is cut short. Send all of it.")
        return [
            (name, value if isinstance(value, Upload) else _decoded(value.getvalue()))
            for name, value in self._fields
        ]

    def _end_header(self) -> None:
        if self._header.lower() == b"content-disposition":
            self._disposition = bytes(self._value)
        self._header.clear()
        self._value.clear()

    def _begin_content(self) -> None:
        options, self._disposition = parse_options_header(self._disposition)[1], b""
        if b"name" not in options:
            raise HTTPException(400, "A part of the form has no name. Give each one.")
        name = _decoded(options[b"name"])
        if b"filename" not in options:
            self._file, self._text = None, BytesIO()
            self._fields.append((name, self._text))
            return
        if self._files == MOST_FILES:
            raise HTTPException(400, f"Send at most {MOST_FILES:,} files at a time.")
        self._fields.append((name, Upload(_decoded(options[b"filename"]))))
        self._file = self._file_at(self._files)
        self._files += 1

    def _add_content(self, data: bytes, start: int, end: int) -> None:
        if self._file is None:
            self._text.write(self._counted(data, start, end))
        else:
            self._file.write(data[start:end])

    def _counted(self, data: bytes, start: int, end: int) -> bytes:
        """Whatever is not a file's content stays in memory, and so has a limit of its own."""
        self._text_bytes += end - start
        if self._text_bytes > MOST_TEXT_BYTES:
            raise HTTPException(400, "The form has too much text. Send each image as a file.")
        return data[start:end]

    def _end(self) -> None:
        self._ended = True


def _decoded(text: bytes) -> str:
    try:
        return text.decode()
    except UnicodeDecodeError:
        return text.decode("latin-1")
