"""Marks for the tests that need something which may be absent."""

from importlib.util import find_spec

import pytest

needs_torch = pytest.mark.skipif(not find_spec("torch"), reason="needs torch")
