"""`everlearn profile`"""

from typing import TYPE_CHECKING, Annotated

from typer import Option

from everlearn.cli import options
from everlearn.cli.terminal import say, say_json, say_table
from everlearn.runtime.units import MIB, format_bytes, format_joules

if TYPE_CHECKING:
    from everlearn.bench.profile import StepCost

HEADINGS = ("step", "images", "at a time", "time", "energy", "working memory", "process peak")


def profile(
    *,
    design: options.Design,
    random_weights: Annotated[
        bool, Option("--random-weights", help="Use the backbone's shape, and download nothing.")
    ] = False,
    repeats: Annotated[int, Option(help="Timed runs of each step.", min=1, metavar="COUNT")] = 5,
    hardware: options.Hardware,
    json: options.Json = False,
) -> None:
    """Measure the time, memory and energy of training and inference here."""
    from everlearn.bench.profile import profile_model
    from everlearn.encoders.locate import DEFAULT_BACKBONE

    loaded = hardware.load_options(design.backbone).new(
        method=design.method,
        size=design.size,
        settings=options.parse_settings(design.settings),
        random=random_weights,
    )
    method = loaded.card.method
    backbone = DEFAULT_BACKBONE if design.backbone is None else design.backbone
    result = profile_model(loaded, repeats)
    if json:
        say_json({"method": method, "backbone": backbone, **vars(result)})
        return
    weights = " (random weights)" if random_weights else ""
    running = f"{result.device}, {result.precision}"
    say(f"{method} on {backbone}{weights} at size {result.size}, {running}")
    say()
    say_table([HEADINGS, *map(_row, result.steps)])
    say()
    if result.dense_multiply_adds is not None:
        count = result.dense_multiply_adds / 1e9
        say(f"Plain dense passes would take {count:.1f} G multiply-adds to predict an image.")
    say(f"Matrix products run at {result.matmul_gflops:.0f} GFLOP/s ({result.threads} threads).")


def _row(step: "StepCost") -> tuple[str, ...]:
    at_a_time = f"{step.lanes} x {step.micro_batch}"
    if step.recompute:
        at_a_time += ", recomputed"
    return (
        step.step,
        str(step.images),
        at_a_time,
        f"{step.seconds * 1000:.0f} ms",
        format_joules(step.energy_joules),
        f"{step.working_memory_bytes / MIB:.1f}MiB",
        format_bytes(step.peak_memory_bytes),
    )
