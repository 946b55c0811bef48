"""`everlearn bench`"""

import signal
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from everlearn.cli import options
from everlearn.cli.terminal import counted, say, say_json, say_table, show_progress
from everlearn.errors import EverlearnError, needing, require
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
    from everlearn.bench.experiment import built_in_experiments, experiment_of

    if listing:
        return (
            say_json(built_in_experiments())
            if json
            else say_table(list(built_in_experiments().items()))
        )
    given = {
        "data": data if copy and data in PUBLIC_SETS else _place(data),
        **{"copy": _place(copy), "backbone": _place(backbone)},
        **{"tasks": tasks, "by": by, "seeds": _seeds(seeds), "shuffle": shuffle},
        **{"classes": classes, "images": images, "test_images": test_images},
        **{"validation": validation or None, "final_only": final_only or None},
        **{"encoding": encoding, "strict": strict or None},
        **{"size": size, "set": settings or None, "sweep": sweep or None, "epochs": epochs},
        **{"memory": memory, "precision": precision, "device": device},
    }
    given = {name: value for name, value in given.items() if value is not None}
    chosen = experiment_of(experiment, _items(method), given)
    if dry_run:
        return _list_runs(chosen, out, json)
    summary = _sweep(chosen, out, jobs, slurm, keep_models)
    if is_main():
        _say_results(summary, out, json)
    return None


def bench_run(folder: Path) -> None:
    """One run of a sweep, which starts this in a process of its own."""
    from everlearn.bench.records import RunFolder
    from everlearn.bench.run import execute_run

    job = RunFolder(folder).job()
    with show_progress(quiet=job.shares_machine, lines=False) as progress:
        execute_run(RunFolder(folder), job, progress)


def _place(name: str | None) -> str | None:
    """What is on disk goes before a public name, and must be found from any folder."""
    return str(Path(name).resolve()) if name and Path(name).exists() else name


def _items(text: str | None) -> list[str]:
    return [] if text is None else text.replace(",", " ").split()


def _seeds(text: str | None) -> list[int] | None:
    seeds = _items(text)
    require(all(map(str.isdecimal, seeds)), f"--seeds takes numbers such as 0,1,2, not {text!r}.")
    return None if text is None else list(map(int, seeds))


def _list_runs(experiment: "Experiment", out: Path, json: bool) -> None:
    from everlearn.bench.estimate import estimated_seconds
    from everlearn.bench.records import RunFolder

    labels, runs = zip(*experiment.runs.values(), strict=True)
    done = [RunFolder.of(out, run).finished(None) is not None for run in runs]
    rows = list(zip(labels, map(round, estimated_seconds(runs)), done, strict=True))
    left = sum(seconds for _, seconds, finished in rows if not finished)
    if json:
        built_in_experiments = [
            dict(zip(("label", "seconds", "finished"), row, strict=True)) for row in rows
        ]
        say_json({"runs": built_in_experiments, "seconds": left, "changes": experiment.changes})
        return
    say_table(
        [(label, "finished" if over else str(timedelta(0, time))) for label, time, over in rows]
    )
    count = counted(done.count(False), "run", "runs")
    say(f"{count} to go, in roughly {timedelta(0, left)} on this machine, one at a time.")


def _sweep(
    experiment: "Experiment", out: Path, jobs: int, slurm: list[str] | None, keep_models: bool
) -> "Summary":
    with needing("bench", "A report"):
        from everlearn.bench.report import write_report
    from everlearn.bench.files import OutputFolder, json_text, text_bytes
    from everlearn.bench.launchers import launcher_for
    from everlearn.bench.sweep import jobs_of, sweep
    from everlearn.runtime.files import locked_by_main

    launch, shared = launcher_for(jobs, options.parse_settings(slurm, "--slurm"))
    # As Ctrl-C, so that `kill` stops the runs as well and does not leave them to work on unseen.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with locked_by_main(out / "results.json"):
        outputs = OutputFolder(out)
        if is_main():
            outputs.require_room()
        with show_progress(unit="bytes") as progress:
            planned = jobs_of(
                experiment, out, progress, shares_machine=shared, keep_models=keep_models
            )
        for summary in sweep(experiment, planned, launch):
            if is_main():
                outputs.write("results.json", text_bytes(json_text(summary.as_json())))
        if is_main():
            write_report(summary, outputs)
    return summary


def _say_results(summary: "Summary", out: Path, json: bool) -> None:
    from everlearn.bench.report import caption, tables_of

    if json:
        say_json(summary.as_json())
    else:
        say(caption(summary))
        for table in tables_of(summary):
            say("", table.name)
            if table.size_and_epochs:
                say(table.size_and_epochs)
            say_table([table.headings, *table.rows])
        say()
        say(f"The report is {out / 'report.html'}.")
    if failed := len(summary.failures):
        raise EverlearnError(
            f"{counted(failed, 'run', 'runs')} failed, as the report says. The same command tries "
            "again what is missing."
        )
