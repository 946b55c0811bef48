"""An experiment's results over its seeds."""

from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any, NamedTuple

import msgspec

from everlearn.bench.experiment import Cell, Experiment
from everlearn.bench.metrics import MEASURES, RATIO, average_accuracy, measure_of
from everlearn.bench.records import Run, RunResult


class MeanAndDeviation(NamedTuple):
    mean: float
    deviation: float | None
    """The sample's, over seeds; None for one seed."""


@dataclass(frozen=True)
class Summary:
    experiment: Experiment
    results: dict[str, RunResult]
    failures: dict[str, str]
    """Both by the run's id."""

    def by_seed(self, cell: Cell) -> list[list[RunResult]]:
        """A seed counts only when all its runs do, or a sweep's average would be skewed."""
        seeds = defaultdict(list)
        for run in cell.runs:
            seeds[run.seed].append(self.results.get(run.id))
        return [list(filter(None, results)) for results in seeds.values() if all(results)]

    def figure(self, cell: Cell, key: str) -> MeanAndDeviation | None:
        measure, values = measure_of(key), []
        for results in self.by_seed(cell):
            found = [value for value in map(measure.of, results) if value is not None]
            if len(found) < len(results):
                return None
            values.append(fmean(found))
        unit = self._reference(cell, key) if key.endswith(RATIO) else 1
        if not values or not unit:
            return None
        return MeanAndDeviation(
            fmean(values) / unit, stdev(values) / unit if len(values) > 1 else None
        )

    def finished(self, cell: Cell) -> list[tuple[Run, RunResult]]:
        return [(run, self.results[run.id]) for run in cell.runs if run.id in self.results]

    @property
    def shown(self) -> list[str]:
        """The measures in its tables. A pool that has collapsed must not go unseen."""
        pools = any(each.pool_use for each in self.results.values())
        return list(dict.fromkeys([*self.experiment.show, *["pool"] * pools]))

    @property
    def caveats(self) -> list[str]:
        """What a reader must know before quoting the figures."""
        experiment, caveats = self.experiment, []
        if experiment.changes:
            whose = "the paper's" if experiment.published_in else "the experiment's"
            caveats.append(f"This is not {whose} setting: {'; '.join(experiment.changes)}.")
        runs = experiment.runs
        if any(run.protocol.validation for _, run in runs.values()):
            caveats.append("Accuracy is on a fifth of the training images, held out.")
        if any(each.environment["shares_machine"] for each in self.results.values()):
            caveats.append(
                "Runs may have shared a machine, which slows them and hides their energy."
            )
        if experiment.changes:
            caveats += _twins(experiment.cells)
        warned = (
            (runs[at][1].method, each) for at, run in self.results.items() for each in run.warnings
        )
        caveats += [f"{method}: {warning}" for method, warning in dict.fromkeys(warned)]
        caveats += self._at_chance()
        if missing := len(runs) - len(self.results):
            caveats.append(f"{missing} of {len(runs)} runs failed or have not ended.")
        return caveats

    def as_json(self) -> dict[str, Any]:
        experiment = self.experiment
        return {
            "title": experiment.title,
            "published_in": experiment.published_in or None,
            "changes": experiment.changes,
            "caveats": self.caveats,
            "summary": list(map(self._cell, experiment.cells)),
            "runs": list(map(self._run, experiment.runs.items())),
        }

    def _at_chance(self) -> list[str]:
        """One caveat for each accuracy that chance gives, which names the lines no better."""
        lines = defaultdict(list)
        for cell in self.experiment.cells:
            results = [result for _, result in self.finished(cell)]
            guessed = [
                result.chance.accuracy
                for result in results
                if result.chance and average_accuracy(result.matrix) <= result.chance.limit
            ]
            if guessed:
                column = f", column “{cell.column}”" if cell.column else ""
                some = (
                    ""
                    if len(guessed) == len(results)
                    else f" ({len(guessed)} of {len(results)} runs)"
                )
                lines[f"{fmean(guessed):.1%}"].append(cell.label + column + some)
        return [
            f"{'; '.join(names)}: Accuracy cannot be told from chance, which is {chance}."
            for chance, names in lines.items()
        ]

    def _reference(self, cell: Cell, key: str) -> float | None:
        place = (self.experiment.relative_to, cell.column)
        for other in self.experiment.cells:
            if (other.row, other.column) == place and set(other.point) <= set(cell.point):
                figure = self.figure(other, key.removesuffix(RATIO))
                return figure.mean if figure else None
        return None

    def _cell(self, cell: Cell) -> dict[str, Any]:
        figures = {key: self.figure(cell, key) for key in [*MEASURES, *self.experiment.show]}
        published = {key: value / measure_of(key).scale for key, value in cell.published.items()}
        return {
            "row": cell.row,
            "column": cell.column,
            "heading": cell.heading,
            "method": cell.runs[0].method,
            "sweep": dict(cell.point),
            "seeds": len(self.by_seed(cell)),
            **{key: figure and figure._asdict() for key, figure in figures.items()},
            "published": published,
            "runs": [run.id for run in cell.runs],
        }

    def _run(self, entry: tuple[str, Any]) -> dict[str, Any]:
        name, (label, run) = entry
        asked = {"id": name, "label": label, **msgspec.to_builtins(run)}
        if (result := self.results.get(name)) is None:
            status = "failed" if name in self.failures else "waiting"
            return asked | {"status": status, "error": self.failures.get(name)}
        scores = {key: MEASURES[key].of(result) for key in ("acc", "fgt", "f_n")}
        return asked | {"status": "finished", "error": None} | scores | msgspec.to_builtins(result)


def _twins(cells: list[Cell]) -> list[str]:
    """An option can override the very setting that tells two rows apart."""
    rows = defaultdict(list)
    for cell in cells:
        rows[cell.column, cell.runs[0].id].append(cell.row)
    twins = dict.fromkeys(" and ".join(names) for names in rows.values() if len(set(names)) > 1)
    return [f"{names} are the same run." for names in twins]
