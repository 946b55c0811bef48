"""The code of a method that was added from outside, so that an edit to it repeats its runs."""

import ast
import site
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import resolve_name
from pathlib import Path

from everlearn.bench.options import Run
from everlearn.recipes.catalogue import METHODS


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
