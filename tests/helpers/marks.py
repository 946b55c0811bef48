"""Marking the tests that need torch. Any other test must pass without it.

A whole file is marked by `pytest.importorskip("torch")`, above the imports that need it.
"""

import sys
from importlib.util import find_spec

import pytest

HAS_TORCH = find_spec("torch") is not None
needs_torch = pytest.mark.skipif(not HAS_TORCH, reason="needs torch")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs V4L2, or GnuTLS in PyAV")


def torch_case(*values, **options):
    """One case of a parametrised test, which is skipped without torch."""
    return pytest.param(*values, marks=needs_torch, **options)


def torch_cases(names, *, but):
    """A case for each name. All need torch but those that are listed."""
    return [name if name in but else torch_case(name) for name in names]
