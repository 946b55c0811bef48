"""Draws the README's plot from the table of every method in docs/results.md."""

import argparse
import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from everlearn.bench.plots import COLOURS, STYLE, WIDTH

DOCS = Path(__file__).parent.parent / "docs"
PANELS = {
    "ACC": "Accuracy, %",
    "seconds a task": "Seconds a task",
    "peak MiB": "Peak memory, MiB",
}


def table():
    section = (DOCS / "results.md").read_text("utf-8").split("## Every method")[1]
    lines = re.search(r"(^\|.*\n)+", section, re.M)[0].splitlines()
    header, _, *rows = (
        [cell.replace("`", "").strip() for cell in line.split("|")] for line in lines
    )
    return [dict(zip(header, row, strict=True)) for row in rows]


def draw(rows, file):
    rows = sorted(rows, key=lambda row: float(row["ACC"]))
    methods = [row["method"] for row in rows]
    colours = [COLOURS[0] if method.startswith("auto") else "#b8bec6" for method in methods]
    figure = Figure((WIDTH, 0.4 + 0.17 * len(rows)), layout="constrained")
    for axes, column in zip(figure.subplots(1, len(PANELS), sharey=True), PANELS, strict=True):
        cells = [row[column] for row in rows]
        bars = axes.barh(methods, [float(cell.replace(",", "")) for cell in cells], color=colours)
        axes.bar_label(bars, cells, padding=2, fontsize=8)
        axes.set_title(PANELS[column], loc="left")
        axes.set_xticks([])
        axes.margins(x=0.2, y=0.01)
        axes.spines["bottom"].set_visible(False)
        axes.tick_params(length=0)
    figure.savefig(file, metadata={"Date": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", default=DOCS / "methods.svg")
    with matplotlib.rc_context({**STYLE, "svg.fonttype": "none"}):
        draw(table(), parser.parse_args().file)
