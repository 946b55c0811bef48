"""`everlearn merge`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from everlearn.cli import options
from everlearn.cli.info import info_json
from everlearn.cli.opening import require_not_export
from everlearn.cli.terminal import counted, say, say_json, show_progress
from everlearn.errors import require


def merge(
    out: Annotated[Path, Argument(help="The merged model's file.", metavar="OUT")],
    models: Annotated[list[Path], Argument(help="The models to merge.", metavar="MODEL...")],
    base: Annotated[
        list[Path] | None,
        Option(
            help="For models of 0.2.0: an earlier one that they share, or a folder of such.",
            metavar="MODEL",
        ),
    ] = None,
    *,
    checking: options.Checking,
    skip_faulty: Annotated[
        bool, Option("--skip-faulty", help="If the check fails, merge without the tasks at fault.")
    ] = False,
    encoding: options.Encoding = None,
    backbone: options.MovedBackbone = None,
    region: options.Region = None,
    hardware: options.Hardware,
    json: options.Json = False,
) -> None:
    """Make one model that knows what all of these have learned.

    The models are left as they are. An OUT that exists is replaced only if it loses nothing that
    it has learned. No backbone is needed, except to --check.
    """
    from everlearn.core.check_report import describe_check, require_passed
    from everlearn.core.model_file import merge_into
    from everlearn.model.file_format import FORMAT, format_of
    from everlearn.model.merge import MergeInput, inputs_in

    for path in (out, *models):
        require_not_export(path)
    for path in models:
        format_of(path)  # a wrong path must not leave a lock file
        require(
            not (out.exists() and out.samefile(path)),
            f"{out} is one of the models, which a merge never changes. Give OUT another name.",
        )
    check = checking.field_check(encoding, skip_faulty=skip_faulty)
    with show_progress(quiet=check is None) as progress:
        merged, report = merge_into(
            out,
            [MergeInput.of(path) for path in models],
            inputs_in(base or ()),
            options=hardware.load_options(backbone),
            check=check,
            region=region,
            progress=progress,
        )
    if json:
        say_json(info_json(merged, FORMAT) | {"check": report})
    require_passed(report, merged)
    if json:
        return
    if report:
        say(describe_check(report))
    card = merged.card
    say(
        f"{out} is version {card.version}. It knows "
        f"{counted(len(card.classes), 'class', 'classes')} from "
        f"{counted(card.tasks, 'task', 'tasks')}."
    )
