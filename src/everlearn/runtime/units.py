"""Amounts of memory and energy as people write them."""

import re

from everlearn.errors import SettingError

MIB = 2**20
AMOUNT = re.compile(r"(?P<number>\d+(?:\.\d+)?) *(?P<prefix>[KMGT])(?P<binary>I?)B?")


def parse_bytes(amount: int | str) -> int:
    """A number of bytes, or text such as 900MB (powers of 1000) or 850MiB (of 1024)."""
    if isinstance(amount, int) and amount > 0:
        return amount
    if match := AMOUNT.fullmatch(str(amount).strip().upper()):
        base: int = 1024 if match["binary"] else 1000
        power = "KMGT".index(match["prefix"]) + 1
        return int(float(match["number"]) * base**power)
    raise SettingError(f"Cannot read {amount!r} as memory. Write it like 900MB, 850MiB or 2GB.")


def format_bytes(count: float) -> str:
    """Text that `parse_bytes` reads back."""
    return f"{count / MIB:.0f}MiB"


def format_joules(joules: float | None) -> str:
    if joules is None:
        return "not available"
    decimals = 0 if joules >= 100 else 2
    return f"{joules:,.{decimals}f} J"
