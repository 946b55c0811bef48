"""The report: its tables as CSV, Markdown and LaTeX, and one page that needs no other file."""

import base64
import csv
import io
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import matplotlib
from jinja2 import Environment, StrictUndefined

from everlearn.bench.experiment import Cell
from everlearn.bench.files import FIGURES_FOLDER, OutputFolder
from everlearn.bench.metrics import measure_of
from everlearn.bench.plots import STYLE, Plotter
from everlearn.bench.records import Run, RunFolder, RunResult
from everlearn.bench.summary import Summary
from everlearn.runtime.units import format_bytes

TEMPLATE = Path(__file__).with_name("report.html.jinja")
PUBLISHED = "published"
LATEX_ESCAPES = {sign: f"\\{sign}" for sign in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
    "±": r"$\pm$",
    "λ": r"$\lambda$",
    "\N{GREEK SMALL LETTER RHO}": r"$\rho$",
    "τ": r"$\tau$",
}


def write_report(summary: Summary, out: OutputFolder) -> None:
    out.write("results.csv", _as_csv(summary))
    out.write("results.md", _as_markdown(summary))
    out.write("results.tex", _as_latex(summary))
    out.remove_figures()  # an earlier report may have had others
    with matplotlib.rc_context(STYLE):
        sections = [
            (_table(summary, cells), list(_figures(summary, cells, out, number)))
            for number, cells in enumerate(_cells_by_column(summary), 1)
        ]
    labels = summary.experiment.labels
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    page = environment.from_string(TEMPLATE.read_text("utf-8")).render(
        experiment=summary.experiment,
        caveats=summary.caveats,
        sections=sections,
        failures=[(labels[run_id], error) for run_id, error in summary.failures.items()],
        setting=_setting(summary),
    )
    out.write("report.html", page)


# Tables


@dataclass(frozen=True)
class ResultTable:
    """One column of an experiment as text, with a row for each cell."""

    name: str
    size_and_epochs: str
    """The second line of its heading. It is empty until a run has finished."""
    headings: list[str]
    rows: list[list[str]]

    @property
    def title(self) -> str:
        """Its heading on one line."""
        return f"{self.name} ({self.size_and_epochs})" if self.size_and_epochs else self.name


def result_tables(summary: Summary) -> list[ResultTable]:
    return [_table(summary, cells) for cells in _cells_by_column(summary)]


def caption_of(summary: Summary) -> str:
    """The text above the tables: the title, the caveats and the source of published figures."""
    experiment = summary.experiment
    sentences = [f"{experiment.title}."]
    if any(len(summary.by_seed(cell)) > 1 for cell in experiment.cells):
        sentences.append("Mean and deviation over seeds.")
    sentences += summary.caveats
    if experiment.published_in and any(cell.published for cell in experiment.cells):
        sentences.append(f"Published figures are from {experiment.published_in}.")
    return " ".join(sentences)


def _cells_by_column(summary: Summary) -> list[list[Cell]]:
    columns = defaultdict(list)
    for cell in summary.experiment.cells:
        columns[cell.column].append(cell)
    return list(columns.values())


def _table(summary: Summary, cells: Sequence[Cell]) -> ResultTable:
    headings = ["Method", "Seeds"]
    rows = [[cell.label, str(len(summary.by_seed(cell)))] for cell in cells]
    for key in summary.shown:
        headings.append(measure_of(key).heading)
        for row, cell in zip(rows, cells, strict=True):
            row.append(_measured_text(summary, cell, key))
        if any(key in cell.published for cell in cells):
            headings.append(PUBLISHED)
            for row, cell in zip(rows, cells, strict=True):
                row.append(_published_text(cell, key))
    name = "; ".join(dict.fromkeys(cell.heading for cell in cells))  # a row may have its own data
    return ResultTable(name, _size_and_epochs(summary, cells), headings, rows)


def _measured_text(summary: Summary, cell: Cell, key: str) -> str:
    measure = measure_of(key)
    average = summary.average(cell, key)
    if average is None:
        if summary.by_seed(cell):
            return measure.absent
        return "failed" if any(run.id in summary.failures for run in cell.runs) else "waiting"
    mean = f"{average.mean * measure.scale:.{measure.decimals}f}"
    # FLOPs are counted, so they seldom vary, and "± 0.00" would only clutter them.
    if average.deviation is None or (average.deviation == 0 and "flops" in key):
        return mean
    return f"{mean} ± {average.deviation * measure.scale:.{measure.decimals}f}"


def _published_text(cell: Cell, key: str) -> str:
    if key not in cell.published:
        return "-"
    return f"{cell.published[key]:.{measure_of(key).decimals}f}"


def _size_and_epochs(summary: Summary, cells: Sequence[Cell]) -> str:
    """The image sizes and epochs that the finished runs had. Not every method trains."""
    finished = [pair for cell in cells for pair in summary.finished(cell)]
    if not finished:
        return ""
    sizes = {result.environment["size"] for _, result in finished}
    epochs = {run.recipe.training.epochs for run, result in finished if result.trained}
    if not epochs:
        return f"{_either(sizes)} pixels, no epochs of training"
    return f"{_either(sizes)} pixels, {_either(epochs)} {'epoch' if epochs == {1} else 'epochs'}"


def _either(numbers: set[int]) -> str:
    return " or ".join(map(str, sorted(numbers)))


def _as_csv(summary: Summary) -> str:
    """Bare numbers in the units of the headings, and an empty field where there is none."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    keys = summary.shown
    suffixes = ("", " deviation", f" {PUBLISHED}")
    headings = [measure_of(key).heading + suffix for key in keys for suffix in suffixes]
    writer.writerow(["Method", "Column", "Seeds", *headings, "Caveats"])
    for cell in summary.experiment.cells:
        numbers: list[float | None] = []
        for key in keys:
            for value in summary.average(cell, key) or (None, None):
                numbers.append(round(value * measure_of(key).scale, 4) if value else value)
            numbers.append(cell.published.get(key))
        names = [_no_formula(cell.label), _no_formula(cell.heading)]
        writer.writerow([*names, len(summary.by_seed(cell)), *numbers, " ".join(summary.caveats)])
    return text.getvalue()


def _no_formula(text: str) -> str:
    """Quote a field that a spreadsheet would run as a formula."""
    return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text


def _as_markdown(summary: Summary) -> str:
    def escape(text: str) -> str:
        return re.sub(r"([\\`*|<\[&$]|\b_|_\b)", r"\\\1", " ".join(text.split()))

    def line(fields: Sequence[str]) -> str:
        return "| " + " | ".join(map(escape, fields)) + " |"

    paragraphs = [escape(caption_of(summary))]
    for table in result_tables(summary):
        rule = "|---|" + "--:|" * (len(table.headings) - 1)
        paragraphs.append(f"**{escape(table.title)}**")
        paragraphs.append("\n".join([line(table.headings), rule, *map(line, table.rows)]))
    return "\n\n".join(paragraphs) + "\n"


def _as_latex(summary: Summary) -> str:
    def escape(text: str) -> str:
        return "".join(LATEX_ESCAPES.get(letter, letter) for letter in " ".join(text.split()))

    def line(fields: Sequence[str]) -> str:
        return " & ".join(map(escape, fields)) + r" \\"

    lines = [r"% Needs \usepackage{booktabs}."]
    for table in result_tables(summary):
        caption = escape(f"{caption_of(summary)} {table.title}.")
        alignment = "l" + "r" * (len(table.headings) - 1)
        lines += [
            r"\begin{table*}",
            r"\centering\small",
            r"\caption{" + caption + "}",
            r"\begin{tabular}{" + alignment + "}",
            r"\toprule",
            line(table.headings),
            r"\midrule",
            *map(line, table.rows),
            r"\bottomrule",
            r"\end{tabular}",
            r"\end{table*}",
        ]
    return "\n".join(lines) + "\n"


# The page's figures and its list of the setting


def _figures(
    summary: Summary, cells: list[Cell], out: OutputFolder, column: int
) -> Iterator[tuple[str, str]]:
    """Write one column's figures, and yield each one's caption and its image as a data URL."""
    for number, plot in enumerate(Plotter(summary, cells).plots(), 1):
        name = f"{FIGURES_FOLDER}/{column}-{number}-{plot.name}"
        for kind in ("svg", "pdf"):
            drawn = io.BytesIO()
            plot.figure.savefig(drawn, format=kind)
            out.write(f"{name}.{kind}", drawn.getvalue())
        yield plot.caption, _data_url(out.path / f"{name}.svg", "svg+xml")
    for cell in cells:
        run = cell.runs[0]
        patches = RunFolder.of(out.path, run).patches
        if run.id in summary.results and patches.exists():
            caption = (
                f"{cell.label}: test images, and the patches that one draw of "
                f"{run.settings['tokens']} sampling keeps, dropping "
                f"{run.settings['tokens.drop']:g} of them."
            )
            yield caption, _data_url(patches, "png")
            break  # one such picture is enough


def _data_url(file: Path, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(file.read_bytes()).decode()}"


def _setting(summary: Summary) -> dict[str, list[str]]:
    """For each fact about a run, the different values that the runs had."""
    values: dict[str, list[str]] = defaultdict(list)
    for run_id, result in summary.results.items():
        for fact, value in _facts(summary.experiment.runs[run_id], result).items():
            if value is not None and str(value) not in values[fact]:
                values[fact].append(str(value))
    return dict(values)


def _facts(run: Run, result: RunResult) -> dict[str, object]:
    environment = result.environment
    machine = environment["hardware"]
    images = sum(task.images for task in result.tasks)
    return {
        "Data": (
            f"{Path(run.protocol.data).name}, {len(result.matrix[-1])} tasks by {run.protocol.by}, "
            f"{images:,} training images"
        ),
        "Backbone": (
            f"{environment['backbone']} at {environment['size']} pixels in "
            f"{environment['precision']} (hash {environment['backbone_sha256'][:12]})"
        ),
        "Seeds": run.seed,
        "Epochs": run.settings["training.epochs"] if result.trained else None,
        "Hardware": (
            f"{machine['gpu'] or machine['processor']}, {machine['threads']} threads, "
            f"{machine['instructions']}, {format_bytes(machine['memory_bytes'])}, "
            f"{machine['system']}"
        ),
        "Energy meter": result.tasks[0].energy_meter or "not available",
        "Software": ", ".join(map(" ".join, environment["versions"].items())),
    }
