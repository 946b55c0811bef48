"""Results to stdout; progress and warnings to stderr."""

import json
import logging
import re
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from datetime import timedelta

from everlearn.results import OnProgress, no_progress
from everlearn.runtime.processes import is_main

# With the line separators, and the marks that reverse the text after them.
CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
SECONDS_BETWEEN_LINES = 10
FEWEST_TO_ESTIMATE = 16
UNWRAPPED = 10**9


def say(text: str = "") -> None:
    encoding = sys.stdout.encoding or "utf-8"  # a terminal may lack the letters of a name
    _print(_inert(text).encode(encoding, "backslashreplace").decode(encoding))


def note(text: str) -> None:
    print(_inert(text), file=sys.stderr, flush=True)


def say_json(result: object) -> None:
    _print(json.dumps(result, default=asdict))


def say_table(rows: Sequence[Sequence[str]]) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table, console = Table.grid(padding=(0, 2, 0, 0)), Console(width=UNWRAPPED, color_system=None)
    for row in rows:
        table.add_row(*(Text(_inert(cell)) for cell in row))
    with console.capture() as drawn:
        console.print(table)
    for line in drawn.get().splitlines():
        say(line.rstrip())


def counted(count: int, one: str, many: str) -> str:
    return f"{count} {one if count == 1 else many}"


def _print(line: str) -> None:
    if is_main():
        print(line, flush=True)


def _inert(text: str) -> str:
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
