"""Reading the manual, whose examples the tests run."""

import re

from helpers.paths import ROOT


def text_of(page):
    return (ROOT / page).read_text("utf-8")


def blocks(page, language):
    """The code of each fenced block in that language."""
    return re.findall(f"```{language}\n(.*?)```", text_of(page), re.S)
