"""`everlearn bench`"""

import signal
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from everlearn.cli import options
from everlearn.cli.terminal import counted, say, say_json, say_table, show_progress
from everlearn.errors import EverlearnError, require
from everlearn.runtime.processes import is_main

if TYPE_CHECKING:
    from everlearn.bench.experiment import Experiment
    from everlearn.bench.summary import Summary


def _text(help: str, metavar: str, *names: str) -> Any:
    return Option(*names, help=help, metavar=metavar)


def _count(help: str) -> Any:
    return Option(help=help, min=1, metavar="COUNT")


def bench(
    data: Annotated[
        str | None,
        Argument(
            help="A folder, a list, or cifar100, imagenet-r, cub200, domainnet or digits.",
            metavar="[DATA]",
        ),
    ] = None,
    method: Annotated[
        str | None, _text("Methods to compare, or all. Default: auto.", "A,B")
    ] = None,
    out: Annotated[Path, _text("Where the results go, and resume from.", "DIR")] = Path("results"),
    experiment: Annotated[
        str | None, _text("A paper's table, or a TOML file. Other options override it.", "NAME")
    ] = None,
    listing: Annotated[bool, Option("--list", help="List the papers' experiments.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="List the runs, and estimate.")] = False,
    tasks: Annotated[int | None, _count("Default: 10, or one for each domain.")] = None,
    by: Annotated[str | None, _text("Tasks by class (the default) or by domain.", "WHAT")] = None,
    seeds: Annotated[str | None, _text("Default: 0.", "0,1,2", "--seeds", "--seed")] = None,
    shuffle: Annotated[
        bool | None, Option(help="Whether seeds but 0 shuffle the order.", show_default=False)
    ] = None,
    classes: Annotated[int | None, _count("Use only the first classes.")] = None,
    images: Annotated[int | None, _count("The most training images of a class.")] = None,
    test_images: Annotated[int | None, _count("The most test images of a class.")] = None,
    validation: Annotated[
        bool, Option("--validation", help="Score on a fifth of the training images.")
    ] = False,
    final_only: Annotated[
        bool, Option("--final-only", help="Test only at the end, and measure no forgetting.")
    ] = False,
    copy: Annotated[str | None, _text("Your own copy of a named set.", "PATH")] = None,
    encoding: options.Encoding = None,
    strict: options.Strict = False,
    backbone: options.Backbone = None,
    size: options.Size = None,
    settings: Annotated[
        list[str] | None,
        _text(
            "For one method, or all that have it. May be repeated.", "[METHOD:]NAME=VALUE", "--set"
        ),
    ] = None,
    sweep: Annotated[
        list[str] | None, _text("Run each value of a setting. May be repeated.", "NAME=A,B")
    ] = None,
    epochs: options.Epochs = None,
    memory: options.Memory = None,
    precision: Annotated[str | None, _text("auto, float32, int8 or bfloat16.", "NAME")] = None,
    device: Annotated[str | None, _text("auto, cpu, cuda or cuda:N.", "NAME")] = None,
    keep_models: Annotated[
        bool, Option("--keep-models", help="Keep each run's final model in its folder.")
    ] = False,
    jobs: Annotated[int, _count("Runs at a time here, which then share the machine.")] = 1,
    slurm: Annotated[
        list[str] | None,
        _text("Run on Slurm, with this option of sbatch. May be repeated.", "NAME=VALUE"),
    ] = None,
    json: options.Json = False,
) -> None:
    """Compare methods task by task, or repeat a paper's experiment.

    Writes results.json, report.html and tables into DIR. The same command resumes a sweep.
    """
    from everlearn.bench.datasets import PUBLIC_SETS
    from everlearn.bench.experiment import load_experiment

    if listing:
        _list_experiments(json)
        return
    is_copy_of_public_set = copy and data in PUBLIC_SETS  # even if a folder has the set's name
    given = {
        "data": data if is_copy_of_public_set else _resolve_if_on_disk(data),
        "copy": _resolve_if_on_disk(copy),
        "backbone": _resolve_if_on_disk(backbone),
        "tasks": tasks,
        "by": by,
        "seeds": _parse_seeds(seeds),
        "shuffle": shuffle,
        "classes": classes,
        "images": images,
        "test_images": test_images,
        "validation": validation or None,
        "final_only": final_only or None,
        "encoding": encoding,
        "strict": strict or None,
        "size": size,
        "set": settings or None,
        "sweep": sweep or None,
        "epochs": epochs,
        "memory": memory,
        "precision": precision,
        "device": device,
    }
    overrides = {name: value for name, value in given.items() if value is not None}
    chosen = load_experiment(experiment, _split_list(method), overrides)
    if dry_run:
        _list_runs(chosen, out, json)
        return

    from everlearn.bench.launchers import choose_launcher
    from everlearn.bench.sweep import run_sweep

    launcher = choose_launcher(jobs, options.parse_settings(slurm, "--slurm"))
    # Treat `kill` as Ctrl-C, so that it stops the runs too and does not leave them working unseen.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    progress = show_progress(unit="bytes")
    summary = run_sweep(chosen, out, launcher, keep_models=keep_models, download_progress=progress)
    if is_main():
        _say_results(summary, out, json)


def bench_run(folder: Path) -> None:
    """One run of a sweep, which starts this in a process of its own."""
    from everlearn.bench.records import RunFolder
    from everlearn.bench.run import execute_run

    run_folder = RunFolder(folder)
    job = run_folder.read_job()
    with show_progress(quiet=job.shares_machine, lines=False) as progress:
        execute_run(run_folder, job, progress)


def _resolve_if_on_disk(name: str | None) -> str | None:
    """A path wins over a public name, and is made absolute so that a run finds it anywhere."""
    return str(Path(name).resolve()) if name and Path(name).exists() else name


def _split_list(text: str | None) -> list[str]:
    return [] if text is None else text.replace(",", " ").split()


def _parse_seeds(text: str | None) -> list[int] | None:
    if text is None:
        return None
    seeds = _split_list(text)
    require(all(map(str.isdecimal, seeds)), f"--seeds takes numbers such as 0,1,2, not {text!r}.")
    return [int(seed) for seed in seeds]


def _list_experiments(json: bool) -> None:
    from everlearn.bench.experiment import built_in_experiments

    titles = built_in_experiments()
    if json:
        say_json(titles)
    else:
        say_table(list(titles.items()))


def _list_runs(experiment: "Experiment", out: Path, json: bool) -> None:
    from everlearn.bench.estimate import estimate_runs

    runs = estimate_runs(experiment, out)
    unfinished = [run for run in runs if not run.finished]
    seconds = sum(run.seconds for run in unfinished)
    if json:
        rows = [run._asdict() for run in runs]
        say_json({"runs": rows, "seconds": seconds, "changes": experiment.changes})
        return
    say_table([(run.label, "finished" if run.finished else _clock(run.seconds)) for run in runs])
    count = counted(len(unfinished), "run", "runs")
    say(f"{count} to go, in roughly {_clock(seconds)} on this machine, one at a time.")


def _clock(seconds: int) -> str:
    return str(timedelta(seconds=seconds))


def _say_results(summary: "Summary", out: Path, json: bool) -> None:
    from everlearn.bench.report import caption_of, result_tables

    if json:
        say_json(summary.as_json())
    else:
        say(caption_of(summary))
        for table in result_tables(summary):
            say("", table.name)
            if table.size_and_epochs:
                say(table.size_and_epochs)
            say_table([table.headings, *table.rows])
        say()
        say(f"The report is {out / 'report.html'}.")
    if summary.failures:
        failed = counted(len(summary.failures), "run", "runs")
        raise EverlearnError(
            f"{failed} failed, as the report says. The same command tries again what is missing."
        )
