"""Amounts of memory, as users write them."""

import pytest

from everlearn import SettingError
from everlearn.runtime.units import parse_bytes


@pytest.mark.parametrize(
    ("text", "count"),
    [("900MB", 900_000_000), ("850MiB", 850 * 2**20), ("1.5 gb", 1_500_000_000), (4096, 4096)],
)
def test_amounts_of_memory(text, count):
    assert parse_bytes(text) == count


@pytest.mark.parametrize("text", ["900", "-1MB", "lots", "", "1,5GB", 0])
def test_doubtful_amounts_of_memory_are_refused(text):
    with pytest.raises(SettingError, match="like 900MB"):
        parse_bytes(text)
