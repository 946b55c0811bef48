"""The `everlearn` command: its subcommands, and how failures end."""

import os
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from everlearn.cli import (
    amend,
    bench,
    demo,
    export,
    info,
    learn,
    merge,
    methods,
    predict,
    profile,
    serve,
    watch,
)
from everlearn.cli.options import with_groups
from everlearn.cli.terminal import note, show_log
from everlearn.errors import AmbiguousFolder, EverlearnError, SettingError

COMMANDS: dict[str, Callable[..., None]] = {
    "learn": learn.learn,
    "predict": predict.predict,
    "eval": predict.evaluate,
    "watch": watch.watch,
    "info": info.info,
    "forget": amend.forget,
    "rename": amend.rename,
    "unlearn": amend.unlearn,
    "relabel": amend.relabel,
    "restore": amend.restore,
    "undo": amend.undo,
    "calibrate": amend.calibrate,
    "merge": merge.merge,
    "export": export.export,
    "serve": serve.serve,
    "methods": methods.methods,
    "bench": bench.bench,
    "profile": profile.profile,
    "demo": demo.demo,
}
"""In the order that `--help` lists them."""
INTERRUPTED = 130

# Plain help: Rich's takes longer to import than everything else here.
app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for name, command in COMMANDS.items():
    app.command(name)(with_groups(command))
app.command(hidden=True)(bench.bench_run)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(version("everlearn"))
        raise typer.Exit


@app.callback(no_args_is_help=True)
def everlearn(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
    files: Annotated[
        list[Path] | None,
        typer.Option(
            "--import",
            help="A Python file that adds a method. May be repeated.",
            envvar="EVERLEARN_IMPORT",
            metavar="FILE",
            exists=True,
            resolve_path=True,
        ),
    ] = None,
) -> None:
    """Teach an image classifier new classes on this device, without keeping old images."""
    if files:  # by the environment, so that the processes of `bench` have them too
        os.environ["EVERLEARN_IMPORT"] = os.pathsep.join(map(str, files))


def run() -> int:
    """Run the command line, and return its exit status."""
    warnings.filterwarnings("ignore", module="PIL")  # we say ourselves what is wrong with an image
    try:
        with show_log():
            app(prog_name="everlearn")
    except SystemExit as end:
        if end.code == INTERRUPTED:
            note("Interrupted. Every file is whole, and the same `learn` or `bench` resumes.")
        return int(end.code or 0)
    except AmbiguousFolder as error:
        note(f"Error: {error.with_commands(sys.argv[1:])}")
        return 1
    except (EverlearnError, OSError) as error:
        note(f"Error: {error}")
        return 2 if isinstance(error, SettingError) else 1
    return 0


def main() -> None:
    status = run()
    # A normal exit unloads any torch, whose CUDA build then touches enough memory to break a cap.
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
