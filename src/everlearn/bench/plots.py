"""The figures of one column of an experiment."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle
from statistics import fmean
from textwrap import fill
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.ticker import MaxNLocator, NullFormatter, ScalarFormatter

from everlearn.bench.experiment import Cell
from everlearn.bench.metrics import MEASURES
from everlearn.bench.records import RunResult
from everlearn.bench.summary import Summary

STYLE: dict[Any, Any] = {
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": 9,
    "font.size": 9,
    "grid.alpha": 0.3,
    "legend.frameon": False,
    "lines.markersize": 4.5,
    "pdf.fonttype": 42,
    "svg.hashsalt": "everlearn",
    "text.parse_math": False,
}
# Okabe and Ito's colours, which stay apart for readers with poor colour vision.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
MARKERS = "os^DvPX<>*"
WIDTH = 8.6  # inches
MAX_LINES = 24
MAX_NUMBERED_COLUMNS = 12  # a wider heat map has no room for its numbers
MAX_DRIFT_PANELS = 3
ACCURACY = MEASURES["acc"].heading


@dataclass(frozen=True)
class Plot:
    name: str
    caption: str
    figure: Figure


class Plotter:
    """Draws the figures of one column, in all of which a cell keeps its colour and marker."""

    def __init__(self, summary: Summary, cells: Sequence[Cell]) -> None:
        self.summary = summary
        self.styles = _line_styles(cell.label for cell in cells)
        self.cells = [cell for cell in cells if summary.by_seed(cell)]

    def plots(self) -> Iterator[Plot]:
        """Each figure that the results have something to show in."""
        show = self.summary.experiment.show
        if swept := [cell for cell in self.cells if cell.point]:
            yield self._sweep_maps(swept)
            swept_names = {tuple(name for name, _ in cell.point) for cell in swept}
            if len(swept_names) == 1 and len(swept[0].point) == 1:
                yield self._sweep_lines(swept)
        if "acc" in show and 0 < len(self.cells) <= MAX_LINES:
            if stepwise := [cell for cell in self.cells if len(self._results(cell)[0].matrix) > 1]:
                yield self._accuracy_curves()
                yield self._accuracy_matrices(stepwise)
            yield self._accuracy_against_cost()
            if any(len(self._results(cell)[0].tasks) > 1 for cell in self.cells):
                yield self._cost_by_task()
        for key in show:
            if key in ("batch_latency", "training_flops") and self._cells_with(key):
                yield self._bars(key)
        for cell in self.cells:
            if any(self._results(cell)[0].drift):
                yield self._drift(cell)

    def _results(self, cell: Cell) -> list[RunResult]:
        return [result for results in self.summary.by_seed(cell) for result in results]

    def _scaled(self, cell: Cell, key: str) -> tuple[float, float]:
        """A measure's mean and deviation, in the unit that is shown."""
        average = self.summary.average(cell, key)
        assert average is not None
        scale = MEASURES[key].scale
        return average.mean * scale, (average.deviation or 0) * scale

    def _cells_with(self, key: str) -> list[Cell]:
        return [cell for cell in self.cells if self.summary.average(cell, key)]

    def _accuracy_curves(self) -> Plot:
        figure, [axes] = _panels(1, columns=1, height=3.4)
        for cell in self.cells:
            results = self._results(cell)
            style = self.styles[cell.label]
            tasks = [len(row) for row in results[0].matrix]
            curves = 100 * np.array([list(map(fmean, result.matrix)) for result in results])
            mean = curves.mean(axis=0)
            spread = curves.std(axis=0, ddof=1 if len(curves) > 1 else 0)
            axes.plot(tasks, mean, label=cell.label, linewidth=1.3, **style)
            axes.fill_between(
                tasks, mean - spread, mean + spread, color=style["color"], alpha=0.15, linewidth=0
            )
        axes.set(xlabel="Tasks learned", ylabel=ACCURACY)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid()
        _legend(figure, axes)
        caption = "Mean accuracy on the tasks so far, after each task. Bands are one deviation."
        return Plot("accuracy", caption, figure)

    def _accuracy_matrices(self, cells: list[Cell]) -> Plot:
        columns = 2 if len(cells) in (1, 2, 4) else 3
        figure, panels = _panels(len(cells), columns=columns, height=2.6)
        for cell, axes in zip(cells, panels, strict=True):
            matrices = [result.matrix for result in self._results(cell)]
            tasks = len(matrices[0])
            means = np.full((tasks, tasks), np.nan)
            for task, rows in enumerate(zip(*matrices, strict=True)):
                means[task, : task + 1] = 100 * np.mean(rows, axis=0)
            numbers = [str(task + 1) for task in range(tasks)]
            image = _heat_map(axes, means, numbers, numbers, decimals=0, vmin=0, vmax=100)
            title = fill(cell.label, width=96 // columns)
            axes.set(title=title, xlabel="Task tested", ylabel="After task")
        figure.colorbar(image, ax=panels, label="Accuracy (%)", shrink=0.8, aspect=30)
        caption = "The accuracy matrix. A column that darkens downwards is a task being forgotten."
        return Plot("matrix", caption, figure)

    def _accuracy_against_cost(self) -> Plot:
        keys = ["seconds", "memory"]
        for key in ("flops", "training_flops"):
            if key in self.summary.experiment.show and self._cells_with(key):
                keys.append(key)
        figure, panels = _panels(len(keys), columns=3 if len(keys) == 3 else 2, height=3)
        for key, axes in zip(keys, panels, strict=True):
            costs = []
            for cell in self._cells_with(key):
                x, xerr = self._scaled(cell, key)
                y, yerr = self._scaled(cell, "acc")
                style = self.styles[cell.label]
                axes.errorbar(x, y, yerr, xerr, ecolor=style["color"], elinewidth=0.8, fmt="none")
                axes.plot(x, y, label=cell.label, linestyle="", markersize=6, **style)
                costs.append(x)
            if max(costs) > 20 * min(costs):
                axes.set_xscale("log")
                axes.xaxis.set(major_formatter=ScalarFormatter(), minor_formatter=NullFormatter())
            else:
                axes.set_xlim(0, 1.1 * max(costs))
            axes.set(xlabel=MEASURES[key].heading, ylabel=ACCURACY)
            axes.grid()
        _legend(figure, panels[0])
        return Plot("cost", "Final accuracy against cost. Up and to the left is better.", figure)

    def _cost_by_task(self) -> Plot:
        figure, panels = _panels(2, columns=2, height=3)
        fields = {"seconds": "seconds", "memory": "peak_memory_bytes"}
        for (key, field), axes in zip(fields.items(), panels, strict=True):
            for cell in self.cells:
                results = self._results(cell)
                costs = [[getattr(task, field) for task in result.tasks] for result in results]
                means = MEASURES[key].scale * np.mean(costs, axis=0)
                if len(means) > 1:
                    tasks = np.arange(len(means)) + 1
                    axes.plot(tasks, means, label=cell.label, **self.styles[cell.label])
            axes.set(xlabel="Task", ylabel=MEASURES[key].heading)
            axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
            axes.grid()
        _legend(figure, panels[0])
        return Plot("growth", "What each task costs, as the model grows.", figure)

    def _bars(self, key: str) -> Plot:
        cells = self._cells_with(key)
        figure, [axes] = _panels(1, columns=1, height=0.9 + 0.28 * len(cells))
        means, spreads = zip(*(self._scaled(cell, key) for cell in cells), strict=True)
        colours = [self.styles[cell.label]["color"] for cell in cells]
        bars = axes.barh([cell.label for cell in cells], means, xerr=spreads, color=colours)
        axes.bar_label(bars, fmt=f"%.{MEASURES[key].decimals}f", padding=4)
        axes.invert_yaxis()
        axes.set(xlabel=MEASURES[key].heading)
        return Plot(key, f"{MEASURES[key].heading}, by method.", figure)

    def _sweep_maps(self, cells: list[Cell]) -> Plot:
        """Heat maps of accuracy: rows by values for one setting, or a map for each row for two."""
        maps: dict[tuple[str, str, str], dict[tuple[str, str], float]] = defaultdict(dict)
        for cell in cells:
            xlabel, x = cell.point[0]
            ylabel, y = cell.point[1] if len(cell.point) > 1 else ("", cell.row)
            title = cell.row if ylabel else ""
            accuracy, _ = self._scaled(cell, "acc")
            maps[title, xlabel, ylabel][x, y] = accuracy
        figure, panels = _panels(len(maps), columns=min(2, len(maps)), height=3)
        for ((title, xlabel, ylabel), accuracies), axes in zip(maps.items(), panels, strict=True):
            xs = list(dict.fromkeys(x for x, _ in accuracies))
            ys = list(dict.fromkeys(y for _, y in accuracies))
            grid = np.array([[accuracies.get((x, y), np.nan) for x in xs] for y in ys])
            image = _heat_map(axes, grid, xs, ys, decimals=1)
            axes.set(title=title, xlabel=xlabel, ylabel=ylabel)
            figure.colorbar(image, ax=axes, label=ACCURACY)
        return Plot("sweep", "Final accuracy over the swept settings.", figure)

    def _sweep_lines(self, cells: list[Cell]) -> Plot:
        """Accuracy over the one swept setting, with a line for each row."""
        figure, [axes] = _panels(1, columns=1, height=3.2)
        rows = dict.fromkeys(cell.row for cell in cells)
        for row, style in _line_styles(rows).items():
            row_cells = [cell for cell in cells if cell.row == row]
            means, spreads = zip(*(self._scaled(cell, "acc") for cell in row_cells), strict=True)
            values = [value for cell in row_cells for _, value in cell.point]
            axes.errorbar(values, means, spreads, label=row, capsize=2, **style)
        [(setting, _)] = cells[0].point
        axes.set(xlabel=setting, ylabel=ACCURACY)
        axes.grid()
        _legend(figure, axes)
        return Plot("sweep-lines", "The same as lines. Bars are one deviation.", figure)

    def _drift(self, cell: Cell) -> Plot:
        """A panel for every second task, with a line for every second task after it."""
        drifts = [result.drift for result in self._results(cell)]
        count = len(drifts[0])
        tasks = range(0, count - 1, 2)[:MAX_DRIFT_PANELS]
        figure, panels = _panels(len(tasks), columns=len(tasks), height=2.9, sharey=True)
        for task, axes in zip(tasks, panels, strict=True):
            for later in range(task + 2, count, 2) or [count - 1]:
                distances = np.mean([drift[later][task] for drift in drifts], axis=0)
                blocks = np.arange(len(distances)) + 1
                colour = COLOURS[later // 2 % len(COLOURS)]
                label = f"after task {later + 1}"
                axes.plot(blocks, distances, label=label, color=colour, marker="o")
            axes.set(title=f"Images of task {task + 1}", xlabel="Block")
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
            axes.grid()
            axes.legend()
        panels[0].set(ylabel="1 - cosine")
        caption = f"{cell.label}: how far class tokens move from where their own task left them."
        return Plot("drift", caption, figure)


def _line_styles(labels: Iterable[str]) -> dict[str, dict[str, Any]]:
    styles = zip(labels, cycle(COLOURS), cycle(MARKERS), strict=False)
    return {label: {"color": colour, "marker": marker} for label, colour, marker in styles}


def _panels(
    count: int, *, columns: int, height: float, sharey: bool = False
) -> tuple[Figure, list[Axes]]:
    """A figure with so many panels, each `height` inches high."""
    rows = math.ceil(count / columns)
    figure = Figure((WIDTH, rows * height), layout="constrained")
    panels = list(figure.subplots(rows, columns, squeeze=False, sharey=sharey).flat)
    for spare in panels[count:]:
        spare.remove()
    return figure, panels[:count]


def _legend(figure: Figure, axes: Axes) -> None:
    """A legend below the figure, in as many columns as its longest label leaves room for."""
    handles, labels = axes.get_legend_handles_labels()
    longest = max(map(len, labels), default=0)
    columns = max(1, min(6, 100 // (8 + longest)))
    figure.legend(handles, labels, loc="outside lower center", ncols=columns)


def _heat_map(
    axes: Axes,
    values: np.ndarray,
    xs: list[str],
    ys: list[str],
    *,
    decimals: int,
    vmin: float | None = None,
    vmax: float | None = None,
) -> AxesImage:
    image = axes.imshow(values, cmap="viridis", vmin=vmin, vmax=vmax, aspect="auto")
    step = math.ceil(len(xs) / MAX_NUMBERED_COLUMNS)
    axes.set_xticks(range(len(xs))[::step], xs[::step])
    axes.set_yticks(range(len(ys))[::step], ys[::step])
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)
    if len(xs) > MAX_NUMBERED_COLUMNS:
        return image
    bright = np.interp(0.6, (0, 1), image.get_clim())  # above this, black text reads better
    size = 6 if len(xs) > 7 else 8
    for (y, x), value in np.ndenumerate(values):
        if not np.isnan(value):
            colour = "black" if value > bright else "white"
            axes.text(x, y, f"{value:.{decimals}f}", ha="center", va="center", c=colour, size=size)
    return image
