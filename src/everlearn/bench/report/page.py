"""The report: one page that needs no other file, with its tables and figures beside it."""

import base64
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import matplotlib
from jinja2 import Environment, StrictUndefined

from everlearn.bench.experiment import Cell
from everlearn.bench.outputs import FIGURES, Outputs
from everlearn.bench.records import RunFolder, text_bytes
from everlearn.bench.report import tables
from everlearn.bench.report.plots import STYLE, Plotter
from everlearn.bench.summary import Summary
from everlearn.runtime.units import format_bytes

TEMPLATE = Path(__file__).with_name("page.html")


def write_report(summary: Summary, out: Outputs) -> None:
    forms = {"csv": tables.as_csv, "md": tables.as_markdown, "tex": tables.as_latex}
    for suffix, form in forms.items():
        out.write(f"results.{suffix}", text_bytes(form(summary)))
    out.remove_figures()  # those of the last report
    columns = zip(tables.tables_of(summary), tables.columns_of(summary).values(), strict=True)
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
    summary: Summary, cells: list[Cell], out: Outputs, column: int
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
