"""Fixtures for the tests of training."""

import pytest
from helpers.models import KNOWN_ANSWERS
from safetensors.torch import load_file


@pytest.fixture(scope="session")
def known():
    """The inputs and results of the methods' authors' own programs."""
    return load_file(KNOWN_ANSWERS)
