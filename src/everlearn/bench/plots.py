"""The figures of one column of an experiment."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle
from statistics import fmean
from textwrap import fill
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter, ScalarFormatter

from everlearn.bench.experiment import Cell
from everlearn.bench.metrics import MEASURES
from everlearn.bench.records import RunResult
from everlearn.bench.summary import Summary

STYLE: dict[Any, Any] = {
    **{"font.size": 9, "axes.titlesize": 9, "legend.frameon": False, "text.parse_math": False},
    **{"axes.spines.top": False, "axes.spines.right": False, "grid.alpha": 0.3},
    **{"pdf.fonttype": 42, "svg.hashsalt": "everlearn", "lines.markersize": 4.5},
}
# Okabe and Ito's, which stay apart for readers with poor colour vision.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
MARKERS = "os^DvPX<>*"
WIDTH = 8.6
MOST_LINES, MOST_NUMBERS, MOST_DRIFT_PANELS = 24, 12, 3
ACCURACY = MEASURES["acc"].heading


@dataclass(frozen=True)
class Plot:
    name: str
    caption: str
    figure: Figure


class Plotter:
    def __init__(self, summary: Summary, cells: Sequence[Cell]) -> None:
        self.summary = summary
        looks = zip(cells, cycle(COLOURS), cycle(MARKERS), strict=False)
        self.looks: dict[str, Any] = {
            cell.label: {"color": hue, "marker": mark} for cell, hue, mark in looks
        }
        self.cells = [cell for cell in cells if summary.by_seed(cell)]

    def plots(self) -> Iterator[Plot]:
        if swept := [cell for cell in self.cells if cell.point]:
            yield from self._sweeps(swept)
        if "acc" in self.summary.experiment.show and 0 < len(self.cells) <= MOST_LINES:
            if any(len(self._results(cell)[0].matrix) > 1 for cell in self.cells):
                yield self._curves()
                yield self._matrices()
            yield self._trade_offs()
            if any(len(self._results(cell)[0].tasks) > 1 for cell in self.cells):
                yield self._growth()
        for key in self.summary.experiment.show:
            if key in ("batch_latency", "training_flops") and self._measured(key):
                yield self._bars(key)
        yield from (self._drift(cell) for cell in self.cells if any(self._results(cell)[0].drift))

    def _results(self, cell: Cell) -> list[RunResult]:
        return [result for seed in self.summary.by_seed(cell) for result in seed]

    def _shown(self, cell: Cell, key: str) -> tuple[float, float]:
        figure, scale = self.summary.figure(cell, key), MEASURES[key].scale
        assert figure is not None
        return figure.mean * scale, (figure.deviation or 0) * scale

    def _measured(self, key: str) -> list[Cell]:
        return [cell for cell in self.cells if self.summary.figure(cell, key)]

    def _curves(self) -> Plot:
        figure, [axes] = _panels(1, 1, 3.4)
        for cell in self.cells:
            results, look = self._results(cell), self.looks[cell.label]
            tasks = [len(row) for row in results[0].matrix]
            curves = 100 * np.array([list(map(fmean, result.matrix)) for result in results])
            mean, spread = curves.mean(axis=0), curves.std(axis=0, ddof=min(1, len(curves) - 1))
            axes.plot(tasks, mean, label=cell.label, linewidth=1.3, **look)
            band = (tasks, mean - spread, mean + spread)
            axes.fill_between(*band, color=look["color"], alpha=0.15, linewidth=0)
        axes.set(xlabel="Tasks learned", ylabel=ACCURACY)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid()
        _legend(figure, axes)
        caption = "Mean accuracy on the tasks so far, after each task. Bands are one deviation."
        return Plot("accuracy", caption, figure)

    def _matrices(self) -> Plot:
        cells = [cell for cell in self.cells if len(self._results(cell)[0].matrix) > 1]
        across = 2 if len(cells) in (1, 2, 4) else 3
        figure, panels = _panels(len(cells), across, 2.6)
        for cell, axes in zip(cells, panels, strict=True):
            matrices = [result.matrix for result in self._results(cell)]
            means = np.full((count := len(matrices[0]), count), np.nan)
            for task, rows in enumerate(zip(*matrices, strict=True)):
                means[task, : task + 1] = 100 * np.mean(rows, axis=0)
            numbers = [str(task + 1) for task in range(count)]
            image = _heat(axes, means, numbers, numbers, (0, 100), decimals=0)
            axes.set(
                title=fill(cell.label, 96 // across), xlabel="Task tested", ylabel="After task"
            )
        figure.colorbar(image, ax=panels, label="Accuracy (%)", shrink=0.8, aspect=30)
        caption = "The accuracy matrix. A column that darkens downwards is a task being forgotten."
        return Plot("matrix", caption, figure)

    def _trade_offs(self) -> Plot:
        counted = [
            key for key in ("flops", "training_flops") if key in self.summary.experiment.show
        ]
        keys = ["seconds", "memory", *filter(self._measured, counted)]
        figure, panels = _panels(len(keys), 3 if len(keys) == 3 else 2, 3)
        for key, axes in zip(keys, panels, strict=True):
            for cell in self._measured(key):
                (x, across), (y, up) = self._shown(cell, key), self._shown(cell, "acc")
                look = self.looks[cell.label]
                axes.errorbar(x, y, up, across, ecolor=look["color"], elinewidth=0.8, fmt="none")
                axes.plot(x, y, label=cell.label, linestyle="", markersize=6, **look)
            costs = [self._shown(cell, key)[0] for cell in self._measured(key)]
            if max(costs) > 20 * min(costs):
                axes.set_xscale("log")
                axes.xaxis.set(major_formatter=ScalarFormatter(), minor_formatter=NullFormatter())
            else:
                axes.set_xlim(0, 1.1 * max(costs))
            axes.set(xlabel=MEASURES[key].heading, ylabel=ACCURACY)
            axes.grid()
        _legend(figure, panels[0])
        return Plot("cost", "Final accuracy against cost. Up and to the left is better.", figure)

    def _growth(self) -> Plot:
        figure, panels = _panels(2, 2, 3)
        fields = {"seconds": "seconds", "memory": "peak_memory_bytes"}
        for (key, field), axes in zip(fields.items(), panels, strict=True):
            for cell in self.cells:
                costs = [[getattr(at, field) for at in run.tasks] for run in self._results(cell)]
                if len(means := MEASURES[key].scale * np.mean(costs, axis=0)) > 1:
                    tasks = np.arange(len(means)) + 1
                    axes.plot(tasks, means, label=cell.label, **self.looks[cell.label])
            axes.set(xlabel="Task", ylabel=MEASURES[key].heading)
            axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
            axes.grid()
        _legend(figure, panels[0])
        return Plot("growth", "What each task costs, as the model grows.", figure)

    def _bars(self, key: str) -> Plot:
        cells = self._measured(key)
        figure, [axes] = _panels(1, 1, 0.9 + 0.28 * len(cells))
        means, spreads = zip(*(self._shown(cell, key) for cell in cells), strict=True)
        colours = [self.looks[cell.label]["color"] for cell in cells]
        bars = axes.barh([cell.label for cell in cells], means, xerr=spreads, color=colours)
        axes.bar_label(bars, fmt=f"%.{MEASURES[key].decimals}f", padding=4)
        axes.invert_yaxis()
        axes.set(xlabel=MEASURES[key].heading)
        return Plot(key, f"{MEASURES[key].heading}, by method.", figure)

    def _sweeps(self, cells: list[Cell]) -> Iterator[Plot]:
        """A map of rows by values for one setting, and one of each row's values for two."""
        maps: dict[tuple[str, str, str], dict[tuple[str, str], float]] = {}
        for cell in cells:
            (across, x), (down, y) = (*cell.point, ("", cell.row))[:2]
            title = cell.row if down else ""
            maps.setdefault((title, across, down), {})[y, x] = self._shown(cell, "acc")[0]
        figure, panels = _panels(len(maps), min(2, len(maps)), 3)
        for ((title, across, down), values), axes in zip(maps.items(), panels, strict=True):
            ys, xs = (list(dict.fromkeys(names)) for names in zip(*values, strict=True))
            grid = np.array([[values.get((y, x), np.nan) for x in xs] for y in ys])
            image = _heat(axes, grid, xs, ys, (None, None), decimals=1)
            axes.set(title=title, xlabel=across, ylabel=down)
            figure.colorbar(image, ax=axes, label=ACCURACY)
        yield Plot("sweep", "Final accuracy over the swept settings.", figure)
        if (
            len({tuple(name for name, _ in cell.point) for cell in cells})
            == len(cells[0].point)
            == 1
        ):
            yield self._sweep_lines(cells)

    def _sweep_lines(self, cells: list[Cell]) -> Plot:
        figure, [axes] = _panels(1, 1, 3.2)
        rows = dict.fromkeys(cell.row for cell in cells)
        for row, colour, marker in zip(rows, cycle(COLOURS), cycle(MARKERS), strict=False):
            own = [cell for cell in cells if cell.row == row]
            means, spreads = zip(*(self._shown(cell, "acc") for cell in own), strict=True)
            values = [cell.point[0][1] for cell in own]
            axes.errorbar(values, means, spreads, label=row, color=colour, marker=marker, capsize=2)
        axes.set(xlabel=cells[0].point[0][0], ylabel=ACCURACY)
        axes.grid()
        _legend(figure, axes)
        return Plot("sweep-lines", "The same as lines. Bars are one deviation.", figure)

    def _drift(self, cell: Cell) -> Plot:
        drifts = [result.drift for result in self._results(cell)]
        count = len(drifts[0])
        tasks = range(0, count - 1, 2)[:MOST_DRIFT_PANELS]
        figure, panels = _panels(len(tasks), len(tasks), 2.9, sharey=True)
        for task, axes in zip(tasks, panels, strict=True):
            for later in range(task + 2, count, 2) or [count - 1]:
                distances = np.mean([drift[later][task] for drift in drifts], axis=0)
                look: dict[str, Any] = {"color": COLOURS[later // 2 % len(COLOURS)], "marker": "o"}
                blocks = np.arange(len(distances)) + 1
                axes.plot(blocks, distances, label=f"after task {later + 1}", **look)
            axes.set(title=f"Images of task {task + 1}", xlabel="Block")
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
            axes.grid()
            axes.legend()
        panels[0].set(ylabel="1 - cosine")
        caption = f"{cell.label}: how far class tokens move from where their own task left them."
        return Plot("drift", caption, figure)


def _panels(count: int, across: int, height: float, **options: Any) -> tuple[Figure, list[Axes]]:
    down = math.ceil(count / across)
    figure = Figure((WIDTH, down * height), layout="constrained")
    panels = list(figure.subplots(down, across, squeeze=False, **options).flat)
    for spare in panels[count:]:
        spare.remove()
    return figure, panels[:count]


def _legend(figure: Figure, axes: Axes) -> None:
    handles, labels = axes.get_legend_handles_labels()
    across = max(1, min(6, 100 // (8 + max(map(len, labels), default=0))))
    figure.legend(handles, labels, loc="outside lower center", ncols=across)


def _heat(
    axes: Axes,
    values: np.ndarray,
    xs: list[str],
    ys: list[str],
    limits: tuple[float | None, float | None],
    decimals: int,
) -> Any:
    image = axes.imshow(values, cmap="viridis", vmin=limits[0], vmax=limits[1], aspect="auto")
    bright = np.interp(0.6, (0, 1), image.get_clim())
    every = math.ceil(len(xs) / MOST_NUMBERS)
    axes.set_xticks(range(len(xs))[::every], xs[::every])
    axes.set_yticks(range(len(ys))[::every], ys[::every])
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)
    for (y, x), value in np.ndenumerate(values) if every == 1 else ():
        if not np.isnan(value):
            colour, size = "black" if value > bright else "white", 6 if len(xs) > 7 else 8
            axes.text(x, y, f"{value:.{decimals}f}", ha="center", va="center", c=colour, size=size)
    return image
