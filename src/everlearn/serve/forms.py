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
    """A form's field that was a file. The nth of them was written to `open_file(n)`."""

    name: str
    """The client's name for the file, which is only ever reported back."""


def is_form(content_type: str) -> bool:
    return content_type.lower().startswith("multipart/")


class FormReader:
    """Parses a multipart body, chunk by chunk. It keeps the texts, and passes the files on."""

    def __init__(self, content_type: str, open_file: Callable[[int], IO[bytes]]) -> None:
        """`open_file(n)` gives where to write the nth file. It may close the one before."""
        _, options = parse_options_header(content_type)
        boundary = options.get(b"boundary")
        if not boundary:
            raise HTTPException(400, "The form's Content-Type names no boundary. Add it.")
        self._open_file = open_file
        self._fields: list[tuple[str, Upload | BytesIO]] = []
        self._file_count = 0
        self._text_bytes = 0
        self._ended = False

        # Of the part that is being read. Its content goes to the file, or else to the text.
        self._header_name = bytearray()
        self._header_value = bytearray()
        self._disposition = b""
        self._file: IO[bytes] | None = None
        self._text = BytesIO()

        self._parser = MultipartParser(
            boundary,
            {
                "on_header_field": self._add_header_name,
                "on_header_value": self._add_header_value,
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
        """Each field's name and value, in order, once the whole body has been written."""
        if not self._ended:
            raise HTTPException(400, "The form is cut short. Send all of it.")
        return [
            (name, value if isinstance(value, Upload) else _decoded(value.getvalue()))
            for name, value in self._fields
        ]

    def _add_header_name(self, data: bytes, start: int, end: int) -> None:
        self._header_name += self._counted(data, start, end)

    def _add_header_value(self, data: bytes, start: int, end: int) -> None:
        self._header_value += self._counted(data, start, end)

    def _end_header(self) -> None:
        if self._header_name.lower() == b"content-disposition":
            self._disposition = bytes(self._header_value)
        self._header_name.clear()
        self._header_value.clear()

    def _begin_content(self) -> None:
        _, options = parse_options_header(self._disposition)
        self._disposition = b""
        if b"name" not in options:
            raise HTTPException(400, "A part of the form has no name. Give each one.")
        name = _decoded(options[b"name"])
        if b"filename" not in options:
            self._file = None
            self._text = BytesIO()
            self._fields.append((name, self._text))
            return
        if self._file_count == MOST_FILES:
            raise HTTPException(400, f"Send at most {MOST_FILES:,} files at a time.")
        self._fields.append((name, Upload(_decoded(options[b"filename"]))))
        self._file = self._open_file(self._file_count)
        self._file_count += 1

    def _add_content(self, data: bytes, start: int, end: int) -> None:
        if self._file is None:
            self._text.write(self._counted(data, start, end))
        else:
            self._file.write(data[start:end])

    def _counted(self, data: bytes, start: int, end: int) -> bytes:
        """A piece that is no file's content. It stays in memory, and so counts towards a limit."""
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
