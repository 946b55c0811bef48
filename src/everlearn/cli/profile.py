"""`everlearn profile`"""

from typing import Annotated

from typer import Option

from everlearn.cli import options
from everlearn.cli.opening import Running
from everlearn.cli.terminal import say, say_json, say_table
from everlearn.runtime.units import MIB, format_bytes, format_joules


def profile(
    method: options.Method = None,
    backbone: options.Backbone = None,
    random_weights: Annotated[
        bool, Option("--random-weights", help="Use the backbone's shape, and download nothing.")
    ] = False,
    size: options.Size = None,
    settings: options.Settings = None,
    repeats: Annotated[int, Option(help="Timed runs of each step.", min=1, metavar="COUNT")] = 5,
    memory: options.Memory = None,
    precision: options.Precision = None,
    device: options.Device = "auto",
    json: options.Json = False,
) -> None:
    """Measure the time, memory and energy of training and inference here."""
    from everlearn.bench.profile import profile_model
    from everlearn.core.loaded_model import LoadedModel
    from everlearn.encoders.locate import DEFAULT_BACKBONE
    from everlearn.recipes.catalogue import DEFAULT_METHOD

    method = DEFAULT_METHOD if method is None else method
    backbone = DEFAULT_BACKBONE if backbone is None else backbone
    loaded = LoadedModel.new(
        Running(device=device, memory=memory, precision=precision).runtime(),
        backbone=backbone,
        method=method,
        size=size,
        settings=options.parse_settings(settings),
        random=random_weights,
    )
    result = profile_model(loaded, repeats)
    if json:
        say_json({"method": method, "backbone": backbone, **vars(result)})
        return
    weights = " (random weights)" if random_weights else ""
    running = f"{result.device}, {result.precision}"
    say(f"{method} on {backbone}{weights} at size {result.size}, {running}")
    say()
    rows = [("step", "images", "at a time", "time", "energy", "working memory", "process peak")]
    rows += [
        (
            step.step,
            str(step.images),
            f"{step.lanes} x {step.micro_batch}{', recomputed' if step.recompute else ''}",
            f"{step.seconds * 1000:.0f} ms",
            format_joules(step.energy_joules),
            f"{step.working_memory_bytes / MIB:.1f}MiB",
            format_bytes(step.peak_memory_bytes),
        )
        for step in result.steps
    ]
    say_table(rows)
    say()
    if result.dense_multiply_adds is not None:
        count = result.dense_multiply_adds / 1e9
        say(f"Plain dense passes would take {count:.1f} G multiply-adds to predict an image.")
    say(f"Matrix products run at {result.matmul_gflops:.0f} GFLOP/s ({result.threads} threads).")
