"""The tests mirror the package, and share code only through `helpers`."""

import ast

from helpers.paths import ROOT

TESTS, PACKAGE = ROOT / "tests", ROOT / "src" / "everlearn"


def imported_names(file):
    """The dotted name of everything that a file imports. A relative one begins with a dot."""
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = "." * node.level + (node.module or "")
            yield from (f"{module}.{alias.name}" for alias in node.names)


def test_each_folder_of_tests_is_named_for_a_package():
    packages = {file.parent.name for file in PACKAGE.glob("*/__init__.py")}
    folders = {file.relative_to(TESTS).parts[0] for file in TESTS.glob("*/**/*.py")}
    assert folders - packages - {"data", "helpers", "project"} == set()


def test_no_test_imports_another():
    test_modules = {file.stem for file in TESTS.rglob("test_*.py")} | {"conftest"}
    imports = [
        (file.relative_to(TESTS).as_posix(), name)
        for file in TESTS.rglob("*.py")
        for name in imported_names(file)
        if test_modules.intersection(name.split("."))
    ]
    assert imports == []
