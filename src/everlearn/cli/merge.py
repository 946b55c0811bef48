"""`everlearn merge`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from everlearn.cli import options
from everlearn.cli.info import described
from everlearn.cli.opening import Running, gate_of, require_not_exported
from everlearn.cli.terminal import counted, say, say_json, show_progress
from everlearn.errors import require
from everlearn.runtime.files import holds_nothing, locked


def merge(
    out: Annotated[Path, Argument(help="The merged model's file.", metavar="OUT")],
    models: Annotated[list[Path], Argument(help="The models to merge.", metavar="MODEL...")],
    base: Annotated[
        list[Path] | None,
        Option(
            help="An earlier model that they share, or a folder of such. May be repeated.",
            metavar="MODEL",
        ),
    ] = None,
    check: options.Check = None,
    max_drop: options.MaxDrop = None,
    encoding: options.Encoding = None,
    backbone: options.MovedBackbone = None,
    region: options.Region = None,
    memory: options.Memory = None,
    precision: options.Precision = None,
    device: options.Device = "auto",
    json: options.Json = False,
) -> None:
    """Make one model that knows what all of these have learned.

    The models are left as they are. An OUT that exists is replaced only if it loses nothing that
    it has learned. No backbone is needed, except to --check.
    """
    from everlearn.merging import merge as merging
    from everlearn.model.file_format import FORMAT, ModelFiles, format_of

    for path in (out, *models):
        require_not_exported(path)
    for path in models:
        format_of(path)  # a wrong path must not leave a lock file
        require(
            not (out.exists() and out.samefile(path)),
            f"{out} is one of the models, which a merge never changes. Give OUT another name.",
        )
    running = Running(
        backbone=backbone, device=device, memory=memory, precision=precision, region=region
    )
    gate, report = gate_of(check, max_drop, encoding), None
    sources, bases = list(map(merging.Source.of, models)), merging.sources_in(base or ())
    with locked(out):
        old = None if holds_nothing(out) else merging.Source.of(out)
        model = merging.merge(sources, bases, replacing=old)
        if gate:
            loaded = running.load(out, model)
            with show_progress() as progress:
                report = gate.after_merge(loaded, [*sources, *filter(None, [old])], progress)
        if report is None or report.passed:
            ModelFiles().write(out, running.moved(model), overwrite=True)
    if json:
        say_json(described(model, FORMAT) | {"check": report})
    if report:
        from everlearn.core.check import require_passed, summary

        require_passed(report)
        if not json:
            say(summary(report))
    if not json:
        card = model.card
        say(
            f"{out} is version {card.version}. It knows "
            f"{counted(len(card.classes), 'class', 'classes')} from "
            f"{counted(card.tasks, 'task', 'tasks')}."
        )
