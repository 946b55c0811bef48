"""`everlearn serve`"""

import socket
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Context, Option

from everlearn.cli import options, sensors
from everlearn.cli.opening import open_or_create, require_not_export
from everlearn.cli.terminal import note, say
from everlearn.errors import EverlearnError, cause_of, needing, require
from everlearn.names import without_secrets

if TYPE_CHECKING:
    from everlearn.core.load_options import LoadOptions
    from everlearn.serve.served import ServedModel

SHORTEST_TOKEN = 16


def serve(
    context: Context,
    model: sensors.Model = None,
    host: Annotated[
        str, Option(help="Any but loopback needs a token.", metavar="ADDRESS")
    ] = "127.0.0.1",
    port: Annotated[
        int, Option(help="0 takes any that is free.", min=0, max=65535, metavar="NUMBER")
    ] = 8000,
    token: Annotated[
        str | None,
        Option(
            help="A secret that every call must send.", envvar="EVERLEARN_TOKEN", metavar="TEXT"
        ),
    ] = None,
    certificate: Annotated[
        Path | None,
        Option(help="Serve HTTPS, with the certificate and key in this PEM file.", metavar="FILE"),
    ] = None,
    camera: Annotated[
        str | None,
        Option(
            help="Also watch this clip, stream or camera, and show it in the page.",
            metavar="SOURCE",
            envvar="EVERLEARN_CAMERA",
        ),
    ] = None,
    config: sensors.Config = None,
    mqtt: sensors.Mqtt = None,
    *,
    one: sensors.OneSensor,
    design: options.Design,
    hardware: options.Hardware,
) -> None:
    """Keep models loaded, to watch cameras, and to predict and learn over HTTP and from a page.

    MODEL need not exist: the first task creates it, as `learn` would.
    """
    with needing("serve", "Serving"):
        import python_multipart  # noqa: F401 (FastAPI would ask for it only later)

        from everlearn.serve.app import service
        from everlearn.serve.connections import server_of
        from everlearn.serve.guard import is_loopback
    require(not context.args, "Give one MODEL. A camera goes after --camera, in quotes.")
    require(
        token is not None or is_loopback(host),
        f"Others could reach {host or 'every address'}. Set EVERLEARN_TOKEN to a secret, such as "
        "the output of `openssl rand -hex 16`.",
    )
    require(
        token is None or (len(token) >= SHORTEST_TOKEN and all("!" <= at <= "~" for at in token)),
        f"A token needs at least {SHORTEST_TOKEN} characters: ASCII letters, digits and signs.",
    )
    from everlearn.box.box import Box

    settings = None
    if config:
        require(not _was_typed(context, "camera"), "Name the camera in the config.")
        settings = sensors.configured_box(config, model, one, mqtt)
    elif camera:
        settings = one.box(sensors.require_model(model), camera, mqtt)
    else:
        flags = [flag for flag in one.given() if flag != "--region"]
        flags += ["--mqtt"] * _was_typed(context, "mqtt")
        require(not flags, f"Give --camera too, or leave out {', '.join(flags)}.")
    open_model = partial(
        _served, design=design, options=hardware.load_options(design.backbone), region=one.region
    )

    with _listening(host, port) as listener, ExitStack() as running:
        served: ServedModel | Box
        if settings:
            served = Box(settings, open_model, endless=True)
        else:
            served = open_model(sensors.require_model(model))
        try:
            server = server_of(service(served, token), certificate)
        except OSError as error:
            raise EverlearnError(
                f"Cannot use {certificate}: {cause_of(error)}. Give it a certificate and key."
            ) from error
        if isinstance(served, Box):
            running.enter_context(served.watching())
            for sensor in served.sensors:
                if problem := sensor.problem:
                    note(f"Warning: {sensor.name}: {problem}")
        if not (certificate or is_loopback(host)):
            note("Warning: Without --certificate, the token and the photos travel unencrypted.")
        address = f"{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        say(f"Serving {config or model} at {'https' if certificate else 'http'}://{address}/")
        try:
            server.run([listener])
        except KeyboardInterrupt:
            note("Stopped.")


def _was_typed(context: Context, option: str) -> bool:
    """The environment may have a value that is meant for another command."""
    source = context.get_parameter_source(option)
    return source is not None and source.name == "COMMANDLINE"


def _served(
    path: Path, design: options.Design, options: "LoadOptions", region: str | None
) -> "ServedModel":
    from everlearn.core.model_file import ModelFile
    from everlearn.serve.served import ServedModel

    require_not_export(path)
    served = ServedModel(
        path, open_or_create(ModelFile(path), design, options, region), design.backbone, region
    )
    served.refresh()
    if not path.exists():
        note(f"There is no model at {without_secrets(str(path))} yet. The first task creates it.")
    return served


def _listening(host: str, port: int) -> socket.socket:
    ipv6 = ":" in host
    if ipv6 and not _has_ipv6():
        raise EverlearnError(
            f"Cannot listen on {host}, as this machine has no IPv6. Give --host an IPv4 address, "
            "such as 127.0.0.1, or 0.0.0.0 for all."
        )
    try:
        listener = socket.create_server(
            (host, port),
            family=socket.AF_INET6 if ipv6 else socket.AF_INET,
            dualstack_ipv6=ipv6 and socket.has_dualstack_ipv6(),  # so `::` takes IPv4 too
        )
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each answer waits 40 ms
    except OSError as error:
        raise EverlearnError(
            f"Cannot listen on {host}, port {port}: {cause_of(error)}. Change --port or --host."
        ) from error
    return listener


def _has_ipv6() -> bool:
    """`socket.has_ipv6` says only that Python was built with it."""
    try:
        socket.socket(socket.AF_INET6).close()
    except OSError:
        return False
    return True
