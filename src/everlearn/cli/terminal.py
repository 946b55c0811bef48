"""Results to stdout; progress and warnings to stderr."""

import json
import logging
import re
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from itertools import zip_longest

from everlearn.results import OnProgress, no_progress
from everlearn.runtime.processes import is_main

# With the line separators, and the marks that reverse the text after them.
CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
SECONDS_BETWEEN_LINES = 10
FEWEST_TO_ESTIMATE = 16


def say(*lines: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"  # a terminal may lack the letters of a name
    _print(
        "\n".join(map(_escape_controls, lines))
        .encode(encoding, "backslashreplace")
        .decode(encoding)
    )


def note(text: str) -> None:
    print(_escape_controls(text), file=sys.stderr, flush=True)


def say_json(result: object) -> None:
    _print(json.dumps(result, default=vars))


def say_table(rows: Sequence[Sequence[str]]) -> None:
    """Not as a table of rich's, which takes seconds over thousands of rows."""
    from rich.cells import cell_len

    cells = [list(map(_escape_controls, row)) for row in rows]
    widths = [max(map(cell_len, column)) for column in zip_longest(*cells, fillvalue="")]

    def line(row: list[str]) -> str:
        pairs = zip(row, widths, strict=False)
        return "".join(cell + " " * (width - cell_len(cell) + 2) for cell, width in pairs).rstrip()

    say(*map(line, cells))


def counted(count: int, one: str, many: str) -> str:
    return f"{count} {one if count == 1 else many}"


def _print(line: str) -> None:
    if is_main():
        print(line, flush=True)


def _escape_controls(text: str) -> str:
    """File and class names may hold escape codes, which must not take effect."""
    return CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(("Warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())


@contextmanager
def show_log() -> Iterator[None]:
    log, handler = logging.getLogger("everlearn"), _Notes()
    log.setLevel(logging.INFO if is_main() else logging.ERROR)
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)


@contextmanager
def show_progress(
    *, unit: str = "images", quiet: bool = False, lines: bool = True
) -> Iterator[OnProgress]:
    """A bar on a terminal, and otherwise a plain line each epoch and every few seconds."""
    quiet = quiet or not is_main()
    if quiet or not sys.stderr.isatty():
        yield _Lines(unit) if lines and not quiet else no_progress
        return
    from rich import progress
    from rich.console import Console

    with progress.Progress(
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(compact=True),
        progress.TextColumn("left"),
        console=Console(stderr=True),
        transient=True,
        refresh_per_second=4,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task("starting", total=None)

        def update(activity: str, done: int, total: int) -> None:
            bar.update(task, description=activity, completed=done, total=total)
            if done == total:  # what follows has a pace of its own
                bar.reset(task)

        yield update


class _Lines:
    def __init__(self, unit: str) -> None:
        self.unit = unit
        self.started = self.written = time.monotonic()
        self.activity: str | None = None

    def __call__(self, activity: str, done: int, total: int) -> None:
        now = time.monotonic()
        if self.activity not in (None, activity) or now - self.written >= SECONDS_BETWEEN_LINES:
            left = timedelta(seconds=round((now - self.started) * (total - done) / done))
            # The first few also bear the time that it takes to start.
            ending = f", {left} left" if done >= min(total, FEWEST_TO_ESTIMATE) else ""
            note(f"{activity}: {done}/{total} {self.unit}{ending}")
            self.written = now
        self.activity = activity
        if done == total:
            self.started = now
