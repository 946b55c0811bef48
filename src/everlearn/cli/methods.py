"""`everlearn methods`"""

from textwrap import wrap
from typing import Annotated

from typer import Argument

from everlearn.cli import options
from everlearn.cli.terminal import say, say_json


def methods(
    names: Annotated[
        list[str] | None, Argument(help="Only these methods.", metavar="[NAME]...")
    ] = None,
    json: options.Json = False,
) -> None:
    """List the methods, with their settings."""
    from everlearn.recipes.catalogue import all_methods, recipe_of
    from everlearn.recipes.settings import CHOSEN, kinds_of, settings_of

    known = all_methods()
    listed = {name: settings_of(recipe_of(name)) for name in names or known}
    if json:
        say_json(
            {name: {"settings": listed[name], "summary": known[name].summary} for name in listed}
        )
        return
    for name, settings in listed.items():
        say(f"{name}: {known[name].summary}")
        pairs = " ".join(f"{key}={value}" for key, value in settings.items())
        for line in wrap(pairs, 96, break_on_hyphens=False):
            say(f"    {line}")
        say()
    say("Change any with --set NAME=VALUE. The kinds of part are:")
    for slot in CHOSEN:
        say(f"    {slot}: {', '.join(kinds_of(slot))}")
