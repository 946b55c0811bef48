"""A sweep: it carries out an experiment's unfinished runs, and writes the results and report."""

import ast
import logging
import site
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, suppress
from functools import cache, lru_cache, partial
from importlib.metadata import version
from importlib.util import resolve_name
from pathlib import Path
from typing import NamedTuple

from everlearn.bench.datasets import read_data
from everlearn.bench.experiment import Experiment
from everlearn.bench.files import OutputFolder, file_digest, json_digest, json_text
from everlearn.bench.launchers import Launcher, RunJobs
from everlearn.bench.records import DataProtocol, Run, RunFolder, RunJob
from everlearn.bench.summary import Summary
from everlearn.bench.tasks import split_into_tasks, write_task_lists
from everlearn.encoders.locate import DEFAULT_BACKBONE, locate
from everlearn.encoders.weights import refusing
from everlearn.errors import needing, require
from everlearn.recipes.catalogue import METHODS
from everlearn.results import OnProgress
from everlearn.runtime.files import locked_by_main
from everlearn.runtime.processes import is_main
from everlearn.runtime.runtime import Runtime

log = logging.getLogger(__name__)


def run_sweep(
    experiment: Experiment,
    out: Path,
    launcher: Launcher,
    *,
    keep_models: bool,
    download_progress: AbstractContextManager[OnProgress],
) -> Summary:
    """Bring the folder `out` up to date. Under torchrun, only the main process writes to it.

    `download_progress` is entered only while data is fetched, as runs show their own progress.
    """
    with needing("bench", "A report"):
        from everlearn.bench.report import write_report

    outputs = OutputFolder(out)
    with locked_by_main(out / "results.json"):
        if is_main():
            outputs.require_replaceable()
        with download_progress as progress:
            jobs = _prepare_jobs(experiment, out, progress, launcher.shares_machine, keep_models)
        for summary in _run_jobs(experiment, jobs, launcher):
            if is_main():
                outputs.write("results.json", json_text(summary.as_json()))
        if is_main():
            write_report(summary, outputs)
    return summary


def _run_jobs(experiment: Experiment, jobs: RunJobs, launcher: Launcher) -> Iterator[Summary]:
    """Yield how things stand at the start and after each run. A run that failed is tried again."""
    summary = Summary(experiment, results={}, failures={})
    pending = {}
    for folder, job in jobs.items():
        if result := folder.finished_result(job):
            summary.results[job.run.id] = result
        else:
            folder.require_replaceable()
            pending[folder] = job
    if summary.results:
        log.info("%d of %d runs were finished before.", len(summary.results), len(jobs))
    if is_main():
        for folder, job in pending.items():
            folder.write_job(job)
            folder.clear_failure()
    yield summary

    if not pending:
        return
    with closing(launcher.launch(pending)) as ended_runs:
        for folder in ended_runs:
            job = jobs[folder]
            if result := folder.finished_result(job):
                summary.results[job.run.id] = result
            elif is_main():
                summary.failures[job.run.id] = folder.read_failure()
                log.warning("%s failed. %s", job.label, summary.failures[job.run.id])
            ended = len(summary.results) + len(summary.failures)
            log.info("%d of %d runs have ended.", ended, len(jobs))
            yield summary


class _TaskLists(NamedTuple):
    folder: Path
    tasks: int
    images_digest: str


def _prepare_jobs(
    experiment: Experiment, out: Path, progress: OnProgress, shares_machine: bool, keep_models: bool
) -> RunJobs:
    """Fetch and hash the data and weights, so that what would fail every run fails once, here."""
    data_of = lru_cache(maxsize=4)(partial(read_data, progress=progress))
    weights_digest = cache(_weights_digest)
    image_digest = cache(_image_digest)

    @cache
    def task_lists(protocol: DataProtocol, seed: int) -> _TaskLists:
        _require_outside_data(out, Path(protocol.data))
        tasks = split_into_tasks(data_of(protocol), protocol, seed)
        # By content and not by path, so that a run also resumes where its data has another place.
        images = [
            [(image_digest(sample.path), sample.label) for sample in split]
            for task in tasks
            for split in (task.train, task.test)
        ]
        return _TaskLists(write_task_lists(tasks, out), len(tasks), json_digest(images))

    jobs = {}
    for run_id, run in experiment.runs.items():
        # Refuses a wrong value. The device is left to the run, as a cluster's head node has none.
        Runtime.of(memory=run.memory, precision=run.precision)
        lists = task_lists(run.protocol, run.seed if run.protocol.shuffle else 0)
        weights = weights_digest(run.backbone or DEFAULT_BACKBONE)
        code = [file_digest(file) for file in added_files(run)]
        jobs[RunFolder.of(out, run)] = RunJob(
            run=run,
            label=experiment.labels[run_id],
            lists=str(lists.folder),
            tasks=lists.tasks,
            inputs=json_digest([lists.images_digest, weights, version("everlearn"), *code]),
            shares_machine=shares_machine,
            keep_model=keep_models,
        )
    return jobs


def _require_outside_data(out: Path, data: Path) -> None:
    searched = [data / "train", data / "test"] if (data / "train").is_dir() else [data]
    require(
        not any(out.resolve().is_relative_to(folder) for folder in searched),
        f"{out} is among the data, and would be read as a class. Give --out another place.",
    )


def _weights_digest(backbone: str) -> str:
    with refusing(backbone):
        weights = locate(backbone).weights
    return file_digest(weights)


def _image_digest(path: str) -> str:
    try:
        return file_digest(Path(path))[:16]
    except OSError:
        return ""  # the run will report the file


# The code of a method that was added from outside is an input too: an edit repeats its runs.


def added_files(run: Run) -> list[Path]:
    """The files that add the run's method and define its parts, and the user's that they import."""
    waiting = [type(part).__module__ for part in vars(run.recipe).values()]
    waiting.append(METHODS[run.method].module)
    adding_packages = {module.partition(".")[0] for module in waiting}
    files: dict[str, Path | None] = {}
    while waiting:
        module = waiting.pop()
        if module in files:
            continue
        file = files[module] = _source_file(module, adding_packages)
        if parent := module.rpartition(".")[0]:
            waiting.append(parent)
        if file:
            waiting += _imported_names(file, module)
    return [file for _, file in sorted(files.items()) if file]


def _source_file(module: str, adding_packages: set[str]) -> Path | None:
    """A module's file, found without importing it.

    None for everlearn, and for any installed library but the packages that add the method.
    """
    package, *inner = module.split(".")
    if package == "everlearn":
        return None
    libraries = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
    for root in _import_roots(package):
        if package not in adding_packages and any(map(root.is_relative_to, libraries)):
            continue
        place = root.joinpath(package, *inner)
        for file in (place / "__init__.py", place.with_suffix(".py")):
            if file.is_file():
                return file
    return None


def _import_roots(package: str) -> list[Path]:
    """The folder that a package was imported from, or else all that it could be imported from."""
    imported_from = getattr(sys.modules.get(package), "__file__", None)
    if not imported_from:
        return [Path(entry) for entry in sys.path]
    file = Path(imported_from)
    return [file.parent.parent if file.stem == "__init__" else file.parent]


def _imported_names(file: Path, module: str) -> Iterator[str]:
    """All that a file imports, in functions too. `from a import b` gives `a.b`, a module or not."""
    package = module if file.stem == "__init__" else module.rpartition(".")[0]
    with suppress(SyntaxError, ImportError):  # the run will report it
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                origin = resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{origin}.{alias.name}" for alias in node.names)
