"""The report: its tables as CSV, Markdown and LaTeX, and one page that needs no other file."""

import base64
import csv
import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib
from jinja2 import Environment, StrictUndefined

from everlearn.bench.experiment import Cell
from everlearn.bench.files import FIGURES, OutputFolder, text_bytes
from everlearn.bench.metrics import measure_of
from everlearn.bench.plots import STYLE, Plotter
from everlearn.bench.records import RunFolder
from everlearn.bench.summary import Summary
from everlearn.runtime.units import format_bytes

PUBLISHED = "published"
LATEX = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"},
    **{"±": r"$\pm$", "λ": r"$\lambda$", "\N{GREEK SMALL LETTER RHO}": r"$\rho$", "τ": r"$\tau$"},
}


@dataclass(frozen=True)
class Table:
    name: str
    size_and_epochs: str
    """The second line of its heading. It is empty until a run has finished."""
    headings: list[str]
    rows: list[list[str]]

    @property
    def title(self) -> str:
        """Its heading on one line."""
        return f"{self.name} ({self.size_and_epochs})" if self.size_and_epochs else self.name


def columns_of(summary: Summary) -> dict[str, list[Cell]]:
    cells = summary.experiment.cells
    names = dict.fromkeys(cell.column for cell in cells)
    return {name: [cell for cell in cells if cell.column == name] for name in names}


def tables_of(summary: Summary) -> list[Table]:
    return [_table(summary, cells) for cells in columns_of(summary).values()]


def _table(summary: Summary, cells: Sequence[Cell]) -> Table:
    seeds = [len(summary.by_seed(cell)) for cell in cells]
    columns = [["Method", *(cell.label for cell in cells)], ["Seeds", *map(str, seeds)]]
    for key in summary.shown:
        measure = measure_of(key)
        columns.append([measure.heading, *(_text(summary, cell, key) for cell in cells)])
        if any(key in cell.published for cell in cells):
            given = (cell.published.get(key) for cell in cells)
            figures = ("-" if each is None else f"{each:.{measure.decimals}f}" for each in given)
            columns.append([PUBLISHED, *figures])
    headings, *rows = map(list, zip(*columns, strict=True))
    # A row may have data of its own.
    name = "; ".join(dict.fromkeys(cell.heading for cell in cells))
    return Table(name, _size_and_epochs(summary, cells), headings, rows)


def _size_and_epochs(summary: Summary, cells: Sequence[Cell]) -> str:
    """As the runs had them. Rows may differ in both, and not every method trains."""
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


def _text(summary: Summary, cell: Cell, key: str) -> str:
    measure = measure_of(key)
    if (figure := summary.figure(cell, key)) is None:
        if summary.by_seed(cell):
            return measure.absent
        return "failed" if any(run.id in summary.failures for run in cell.runs) else "waiting"
    parts = [f"{each * measure.scale:.{measure.decimals}f}" for each in figure if each is not None]
    # Counts do not vary, and a deviation of nothing would only clutter them.
    return " ± ".join(parts if figure.deviation or "flops" not in key else parts[:1])


def caption(summary: Summary) -> str:
    experiment = summary.experiment
    source = experiment.published_in if any(cell.published for cell in experiment.cells) else ""
    several = any(len(summary.by_seed(cell)) > 1 for cell in experiment.cells)
    lines = [
        f"{experiment.title}.",
        *["Mean and deviation over seeds."] * several,
        *summary.caveats,
    ]
    return " ".join([*lines, *([f"Published figures are from {source}."] if source else [])])


def as_csv(summary: Summary) -> str:
    """Bare numbers in the units of the headings, and an empty cell where there is none."""
    text, keys = io.StringIO(), summary.shown
    writer = csv.writer(text, lineterminator="\n")
    kinds = ("", " deviation", f" {PUBLISHED}")
    headings = [measure_of(key).heading + kind for key in keys for kind in kinds]
    writer.writerow(["Method", "Column", "Seeds", *headings, "Caveats"])
    for cell in summary.experiment.cells:
        figures: list[float | None] = []
        for key in keys:
            ours = summary.figure(cell, key) or (None, None)
            figures += [each and round(each * measure_of(key).scale, 4) for each in ours]
            figures.append(cell.published.get(key))
        names = [_no_formula(each) for each in (cell.label, cell.heading)]
        writer.writerow([*names, len(summary.by_seed(cell)), *figures, " ".join(summary.caveats)])
    return text.getvalue()


def _no_formula(text: str) -> str:
    return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text


def as_markdown(summary: Summary) -> str:
    def plain(text: str) -> str:
        return re.sub(r"([\\`*|<\[&$]|\b_|_\b)", r"\\\1", " ".join(text.split()))

    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(map(plain, cells)) + " |"

    parts = [plain(caption(summary))]
    for table in tables_of(summary):
        rule = "|---|" + "--:|" * (len(table.headings) - 1)
        parts.append(f"**{plain(table.title)}**")
        parts.append("\n".join([line(table.headings), rule, *map(line, table.rows)]))
    return "\n\n".join(parts) + "\n"


def as_latex(summary: Summary) -> str:
    def plain(text: str) -> str:
        return "".join(LATEX.get(letter, letter) for letter in " ".join(text.split()))

    def line(cells: Sequence[str]) -> str:
        return " & ".join(map(plain, cells)) + r" \\"

    lines = [r"% Needs \usepackage{booktabs}."]
    for table in tables_of(summary):
        named = f"{caption(summary)} {table.title}."
        lines += [r"\begin{table*}", r"\centering\small", rf"\caption{{{plain(named)}}}"]
        lines += [rf"\begin{{tabular}}{{l{'r' * (len(table.headings) - 1)}}}", r"\toprule"]
        lines += [line(table.headings), r"\midrule", *map(line, table.rows), r"\bottomrule"]
        lines += [r"\end{tabular}", r"\end{table*}"]
    return "\n".join(lines) + "\n"


TEMPLATE = Path(__file__).with_name("report.html.jinja")


def write_report(summary: Summary, out: OutputFolder) -> None:
    forms = {"csv": as_csv, "md": as_markdown, "tex": as_latex}
    for suffix, form in forms.items():
        out.write(f"results.{suffix}", text_bytes(form(summary)))
    out.remove_figures()  # those of the last report
    columns = zip(tables_of(summary), columns_of(summary).values(), strict=True)
    with matplotlib.rc_context(STYLE):
        sections = [
            (table, list(_figures(summary, cells, out, number)))
            for number, (table, cells) in enumerate(columns, 1)
        ]
    runs = summary.experiment.runs
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    page = environment.from_string(TEMPLATE.read_text("utf-8")).render(
        experiment=summary.experiment,
        caveats=summary.caveats,
        sections=sections,
        failures=[(runs[name][0], error) for name, error in summary.failures.items()],
        setting=_setting(summary),
    )
    out.write("report.html", text_bytes(page))


def _figures(
    summary: Summary, cells: list[Cell], out: OutputFolder, column: int
) -> Iterator[tuple[str, str]]:
    """Each one's caption, and its image as a URL."""
    for number, plot in enumerate(Plotter(summary, cells).plots(), 1):
        name = f"{FIGURES}/{column}-{number}-{plot.name}"
        for kind in ("svg", "pdf"):
            plot.figure.savefig(drawn := io.BytesIO(), format=kind)
            out.write(f"{name}.{kind}", drawn.getvalue())
        yield plot.caption, _embedded(out.folder / f"{name}.svg", "svg+xml")
    for cell in cells:
        run = cell.runs[0]
        if run.id in summary.results and (file := RunFolder.of(out.folder, run).patches).exists():
            kept = (
                f"{run.settings['tokens']} sampling keeps, dropping {run.settings['tokens.drop']:g}"
            )
            caption = f"{cell.label}: test images, and the patches that one draw of {kept} of them."
            yield caption, _embedded(file, "png")
            break


def _embedded(file: Path, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(file.read_bytes()).decode()}"


def _setting(summary: Summary) -> dict[str, list[str]]:
    """For each fact, the values that the runs had."""
    facts: dict[str, dict[str, Any]] = {}
    for name, result in summary.results.items():
        run, given = summary.experiment.runs[name][1], result.environment
        machine, data = given["hardware"], Path(run.protocol.data).name
        images = sum(task.images for task in result.tasks)
        found = {
            "Data": f"{data}, {len(result.matrix[-1])} tasks by {run.protocol.by}, "
            f"{images:,} training images",
            "Backbone": f"{given['backbone']} at {given['size']} pixels in {given['precision']} "
            f"(hash {given['backbone_sha256'][:12]})",
            "Seeds": run.seed,
            "Epochs": run.settings["training.epochs"] if result.trained else None,
            "Hardware": f"{machine['gpu'] or machine['processor']}, {machine['threads']} threads, "
            f"{machine['instructions']}, {format_bytes(machine['memory_bytes'])}, "
            f"{machine['system']}",
            "Energy meter": result.tasks[0].energy_meter or "not available",
            "Software": ", ".join(map(" ".join, given["versions"].items())),
        }
        for fact, value in found.items():
            if value is not None:
                facts.setdefault(fact, {})[str(value)] = None
    return {fact: list(values) for fact, values in facts.items()}
