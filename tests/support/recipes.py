"""The first block of code in each section of docs/recipes.md, by its title."""

import re

from tests.support.machine import ROOT

PAGE = (ROOT / "docs/recipes.md").read_text()
RECIPES = dict(re.findall(r"^## (.*?)\n.*?^```\w+\n(.*?)^```", PAGE, re.M | re.S))
