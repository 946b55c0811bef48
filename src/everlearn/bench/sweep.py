"""All the runs of an experiment: those not yet finished are carried out, and each is kept."""

import ast
import logging
import site
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import cache, lru_cache, partial
from importlib.metadata import version
from importlib.util import resolve_name
from pathlib import Path

from everlearn.bench.experiment import Experiment
from everlearn.bench.files import digest, file_digest
from everlearn.bench.launchers import Launcher
from everlearn.bench.records import DataProtocol, Run, RunFolder, RunJob
from everlearn.bench.summary import Summary
from everlearn.bench.tasks import read_data, split_into_tasks, write_lists
from everlearn.encoders.locate import DEFAULT_BACKBONE, locate
from everlearn.encoders.weights import refusing
from everlearn.errors import require
from everlearn.recipes.catalogue import METHODS
from everlearn.results import OnProgress
from everlearn.runtime.processes import is_main
from everlearn.runtime.runtime import Runtime

log = logging.getLogger(__name__)


def jobs_of(
    experiment: Experiment,
    out: Path,
    progress: OnProgress,
    *,
    shares_machine: bool,
    keep_models: bool,
) -> dict[RunFolder, RunJob]:
    """Data and weights are fetched here, so that what every run would fail on is found once."""
    data, weights = lru_cache(4)(partial(read_data, progress=progress)), cache(_weights_digest)
    image = cache(_image_digest)

    @cache
    def lists(protocol: DataProtocol, seed: int) -> tuple[Path, int, str]:
        data_folder = Path(protocol.data)
        read = [data_folder / "train", data_folder / "test"]
        require(
            not any(map(out.resolve().is_relative_to, read if read[0].is_dir() else [data_folder])),
            f"{out} is among the data, and would be read as a class. Give --out another place.",
        )
        tasks = split_into_tasks(data(protocol), protocol, seed)
        # By their content, so that a run also resumes where its data has another place.
        images = [[(image(at.path), at.label) for at in split] for task in tasks for split in task]
        return write_lists(tasks, out), len(tasks), digest(images)

    jobs = {}
    for label, run in experiment.runs.values():
        # A cluster's submitting machine need not have the device, so that is left to the run.
        Runtime.of(memory=run.memory, precision=run.precision)
        folder, tasks, images = lists(run.protocol, run.seed if run.protocol.shuffle else 0)
        backbone = weights(run.backbone or DEFAULT_BACKBONE)
        code = [file_digest(file, "sha256") for file in added_files(run)]
        jobs[RunFolder.of(out, run)] = RunJob(
            run=run,
            label=label,
            lists=str(folder),
            tasks=tasks,
            inputs=digest([images, backbone, version("everlearn"), *code]),
            shares_machine=shares_machine,
            keep_model=keep_models,
        )
    return jobs


def sweep(
    experiment: Experiment, jobs: dict[RunFolder, RunJob], launch: Launcher
) -> Iterator[Summary]:
    """How things stand at the start, and after each run. One that failed before is tried again."""
    finished = {folder: folder.done(job) for folder, job in jobs.items()}
    pending = [(folder, jobs[folder]) for folder, result in finished.items() if result is None]
    results = {jobs[folder].run.id: result for folder, result in finished.items() if result}
    failures: dict[str, str] = {}
    for folder, _ in pending:
        folder.require_room()
    if results:
        log.info("%d of %d runs were finished before.", len(results), len(jobs))
    for folder, job in pending if is_main() else ():
        folder.write_job(job)
        folder.failure.unlink(missing_ok=True)
        folder.traceback.unlink(missing_ok=True)
    yield Summary(experiment, results, failures)
    if not pending:
        return
    with closing(launch(pending)) as ended:
        for folder in ended:
            job = jobs[folder]
            if result := folder.done(job):
                results[job.run.id] = result
            elif is_main():
                failures[job.run.id] = folder.cause_of_failure()
                log.warning("%s failed. %s", job.label, failures[job.run.id])
            log.info("%d of %d runs have ended.", len(results) + len(failures), len(jobs))
            yield Summary(experiment, results, failures)


def _weights_digest(backbone: str) -> str:
    with refusing(backbone):
        weights = locate(backbone).weights
    return file_digest(weights, "sha256")


def _image_digest(path: str) -> str:
    try:
        return file_digest(Path(path), "sha256")[:16]
    except OSError:
        return ""  # a run reports it


def added_files(run: Run) -> list[Path]:
    """The files that add its method and define its parts, and their imports from the project."""
    parts = {type(part).__module__ for part in vars(run.recipe).values()}
    waiting = sorted({*parts, METHODS[run.method].module})
    packages, files = {name.partition(".")[0] for name in waiting}, dict[str, Path | None]()
    while waiting:
        if (name := waiting.pop()) not in files:
            file = files[name] = _own_file(name, packages)
            waiting += [name.rpartition(".")[0] or name, *(_imports(file, name) if file else ())]
    return [file for _, file in sorted(files.items()) if file]


def _own_file(module: str, packages: set[str]) -> Path | None:
    """Found without importing it. Installed libraries are left out."""
    package, *inner = module.split(".")
    if package == "everlearn":
        return None
    loaded = getattr(sys.modules.get(package), "__file__", None)
    roots = [Path(loaded).parents[Path(loaded).stem == "__init__"]] if loaded else sys.path
    libraries = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
    for root in map(Path, roots):
        place = root.joinpath(package, *inner)
        for file in (place / "__init__.py", place.with_suffix(".py")):
            if file.is_file() and (
                package in packages or not any(map(root.is_relative_to, libraries))
            ):
                return file
    return None


def _imports(file: Path, module: str) -> Iterator[str]:
    """Those inside functions too. A name after `from` may be a module itself."""
    package = module if file.stem == "__init__" else module.rpartition(".")[0]
    with suppress(SyntaxError, ImportError):  # the run reports it
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (each.name for each in node.names)
            elif isinstance(node, ast.ImportFrom):
                origin = resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{origin}.{each.name}" for each in node.names)
