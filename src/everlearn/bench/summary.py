"""An experiment's results, averaged over its seeds, with the caveats that go with them."""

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
    """The sample standard deviation over seeds, or None for one seed."""


@dataclass(frozen=True)
class Summary:
    experiment: Experiment
    results: dict[str, RunResult]
    """The finished runs' results, by their ids."""
    failures: dict[str, str]
    """The failed runs' errors, by their ids."""

    def by_seed(self, cell: Cell) -> list[list[RunResult]]:
        """The results of each seed whose runs have all finished, as others would skew a mean."""
        ids_by_seed = defaultdict(list)
        for run in cell.runs:
            ids_by_seed[run.seed].append(run.id)
        return [
            [self.results[run_id] for run_id in ids]
            for ids in ids_by_seed.values()
            if all(run_id in self.results for run_id in ids)
        ]

    def finished(self, cell: Cell) -> list[tuple[Run, RunResult]]:
        return [(run, self.results[run.id]) for run in cell.runs if run.id in self.results]

    def average(self, cell: Cell, key: str) -> MeanAndDeviation | None:
        """A measure over the cell's seeds, or None if any of its runs lacks that measure."""
        measure = measure_of(key)
        seed_means = []
        for results in self.by_seed(cell):
            values = [value for value in map(measure.of, results) if value is not None]
            if len(values) < len(results):
                return None
            seed_means.append(fmean(values))
        divisor = self._reference_mean(cell, key) if key.endswith(RATIO) else 1
        if not seed_means or not divisor:
            return None
        deviation = stdev(seed_means) / divisor if len(seed_means) > 1 else None
        return MeanAndDeviation(fmean(seed_means) / divisor, deviation)

    def _reference_mean(self, cell: Cell, key: str) -> float | None:
        """What a ratio is divided by: the mean of the row `relative_to`, in the same column."""
        for other in self.experiment.cells:
            is_reference = other.row == self.experiment.relative_to and other.column == cell.column
            if is_reference and set(other.point) <= set(cell.point):
                average = self.average(other, key.removesuffix(RATIO))
                return average.mean if average else None
        return None

    @property
    def shown(self) -> list[str]:
        """The keys of the measures in its tables."""
        keys = list(self.experiment.show)
        if any(result.pool_use for result in self.results.values()):
            keys.append("pool")  # a pool that has collapsed must not go unseen
        return list(dict.fromkeys(keys))

    @property
    def caveats(self) -> list[str]:
        """What a reader must know before quoting the figures."""
        experiment = self.experiment
        runs = experiment.runs
        caveats = []
        if experiment.changes:
            whose = "the paper's" if experiment.published_in else "the experiment's"
            caveats.append(f"This is not {whose} setting: {'; '.join(experiment.changes)}.")
        if any(run.protocol.validation for run in runs.values()):
            caveats.append("Accuracy is on a fifth of the training images, held out.")
        if any(result.environment["shares_machine"] for result in self.results.values()):
            caveats.append(
                "Runs may have shared a machine, which slows them and hides their energy."
            )
        if experiment.changes:
            caveats += self._same_run_caveats()
        caveats += self._warning_caveats()
        caveats += self._chance_caveats()
        if missing := len(runs) - len(self.results):
            caveats.append(f"{missing} of {len(runs)} runs failed or have not ended.")
        return caveats

    def _same_run_caveats(self) -> list[str]:
        """Name the rows that became one run, when an option overrode what told them apart."""
        rows_by_run = defaultdict(list)
        for cell in self.experiment.cells:
            rows_by_run[cell.column, cell.runs[0].id].append(cell.row)
        names = [" and ".join(rows) for rows in rows_by_run.values() if len(set(rows)) > 1]
        return [f"{rows} are the same run." for rows in dict.fromkeys(names)]

    def _warning_caveats(self) -> list[str]:
        warnings = [
            f"{self.experiment.runs[run_id].method}: {warning}"
            for run_id, result in self.results.items()
            for warning in result.warnings
        ]
        return list(dict.fromkeys(warnings))

    def _chance_caveats(self) -> list[str]:
        """Name the cells with a run that did no better than chance, for each level of chance."""
        names_by_level = defaultdict(list)
        for cell in self.experiment.cells:
            results = [result for _, result in self.finished(cell)]
            levels = [
                result.chance.accuracy
                for result in results
                if result.chance and average_accuracy(result.matrix) <= result.chance.limit
            ]
            if not levels:
                continue
            name = cell.label
            if cell.column:
                name += f", column “{cell.column}”"
            if len(levels) < len(results):
                name += f" ({len(levels)} of {len(results)} runs)"
            names_by_level[f"{fmean(levels):.1%}"].append(name)
        return [
            f"{'; '.join(names)}: Accuracy cannot be told from chance, which is {level}."
            for level, names in names_by_level.items()
        ]

    def as_json(self) -> dict[str, Any]:
        """The content of results.json."""
        experiment = self.experiment
        return {
            "title": experiment.title,
            "published_in": experiment.published_in or None,
            "changes": experiment.changes,
            "caveats": self.caveats,
            "summary": [self._cell_as_json(cell) for cell in experiment.cells],
            "runs": [self._run_as_json(run_id) for run_id in experiment.runs],
        }

    def _cell_as_json(self, cell: Cell) -> dict[str, Any]:
        averages = {key: self.average(cell, key) for key in [*MEASURES, *self.experiment.show]}
        published = {key: value / measure_of(key).scale for key, value in cell.published.items()}
        return {
            "row": cell.row,
            "column": cell.column,
            "heading": cell.heading,
            "method": cell.runs[0].method,
            "sweep": dict(cell.point),
            "seeds": len(self.by_seed(cell)),
            **{key: average._asdict() if average else None for key, average in averages.items()},
            "published": published,
            "runs": [run.id for run in cell.runs],
        }

    def _run_as_json(self, run_id: str) -> dict[str, Any]:
        asked = {"id": run_id, "label": self.experiment.labels[run_id]}
        asked |= msgspec.to_builtins(self.experiment.runs[run_id])
        result = self.results.get(run_id)
        if result is None:
            status = "failed" if run_id in self.failures else "waiting"
            return asked | {"status": status, "error": self.failures.get(run_id)}
        scores = {key: MEASURES[key].of(result) for key in ("acc", "fgt", "f_n")}
        return asked | {"status": "finished", "error": None} | scores | msgspec.to_builtins(result)
