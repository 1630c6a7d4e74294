"""The first block of code in each section of a page, by the section's title."""

import re

from tests.support.machine import ROOT


def _first_blocks(page):
    text = (ROOT / "docs" / page).read_text()
    return dict(re.findall(r"^## (.*?)\n.*?^```\w+\n(.*?)^```", text, re.M | re.S))


RECIPES = _first_blocks("recipes.md")
EXAMPLES = _first_blocks("applications.md")
