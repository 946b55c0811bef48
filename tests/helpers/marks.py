"""Marks for the tests that need something which may be absent.

A test that needs torch must say so, and any other must pass without it. A whole file says so by
`pytest.importorskip("torch")`, above the imports that need it.
"""

import os
import shutil
import sys
from importlib.util import find_spec

import pytest

HAS_TORCH = find_spec("torch") is not None
CHROMIUM = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
FIREFOX = os.environ.get("FIREFOX") or shutil.which("firefox-esr") or shutil.which("firefox")
FROZEN_METHODS = ("auto", "slda", "ncm")

needs_torch = pytest.mark.skipif(not HAS_TORCH, reason="needs torch")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
on_posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX")


def torch_case(*values):
    """One case of a parametrised test, which is skipped without torch."""
    return pytest.param(*values, marks=needs_torch)


def torch_cases(names, *, but):
    """A case for each name. All need torch but those that are listed."""
    return [name if name in but else torch_case(name) for name in names]


def method_cases(methods):
    """A case for each method. All need torch but the frozen ones."""
    return torch_cases(methods, but=FROZEN_METHODS)
