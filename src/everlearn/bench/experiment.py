"""Experiments as data: a table of rows and columns, each cell of which is some runs."""

from dataclasses import dataclass
from functools import cached_property

from everlearn.bench.options import Run


@dataclass(frozen=True)
class Cell:
    row: str
    column: str
    point: tuple[tuple[str, str], ...]
    """The swept settings and their values."""
    runs: list[Run]
    published: dict[str, float]
    heading: str
    """Of its table: the data that it runs on, and its column."""
    same_data: bool
    """Whether that is the experiment's own data, which the column may be named after."""

    @property
    def label(self) -> str:
        return ", ".join([self.row, *(f"{name}={value}" for name, value in self.point)])


@dataclass(frozen=True)
class Experiment:
    title: str
    note: str
    published_in: str
    show: list[str]
    relative_to: str | None
    cells: list[Cell]
    changes: list[str]
    """How these runs depart from the file's."""

    @cached_property
    def runs(self) -> dict[str, tuple[str, Run]]:
        """Each once, by its id, with a label."""
        runs: dict[str, tuple[str, Run]] = {}
        for cell in self.cells:
            column = cell.column if cell.same_data else cell.column and f"column “{cell.column}”"
            for run in cell.runs:
                label = ", ".join(filter(None, [cell.label, column, f"seed {run.seed}"]))
                runs.setdefault(run.id, (label, run))
        return runs
