"""Writes what `make bench-compare` measured into docs/: the table's rows and the plots."""

import re
import statistics
from collections.abc import Callable
from itertools import chain
from pathlib import Path

from matplotlib.figure import Figure

from bench.lab import Samples

DOCS = Path(__file__).parent.parent / "docs"
HEAD = "| Part | Work | pgttl | Beside | Its figure | Ratio | Target |\n|" + "---|" * 7


def table(machine: str, order: list[str], part: str, rows: list[str]) -> None:
    """Replaces one part's rows. Rows from another machine or method are dropped."""
    page = DOCS / "performance.md"
    before, old, after = re.split(r"<!-- /?measured -->", page.read_text())
    kept = old.splitlines() if machine in old else []
    parts = {name: [row for row in kept if row.startswith(f"| {name} |")] for name in order}
    parts[part] = rows
    body = "\n".join([machine, "", HEAD, *chain(*parts.values())])
    page.write_text(f"{before}<!-- measured -->\n{body}\n<!-- /measured -->{after}")


def _backlog(plots: dict[str, Samples]) -> None:
    figure = Figure(figsize=(10, 2.8), layout="constrained")
    titles = ("Backlog, heap order", "Backlog, scattered")
    for axes, title in zip(figure.subplots(1, 2, sharex=True), titles, strict=True):
        for name, rates in reversed(plots[title].items()):
            middle = statistics.median(rates)
            error = [[middle - min(rates)], [max(rates) - middle]]
            axes.barh(name, middle, xerr=error, color="C0" if "pgttl" in name else "0.7")
        axes.set(title=title, xlabel="thousand rows a second")
    figure.savefig(DOCS / "backlog.png", dpi=90)


def _lag(plots: dict[str, Samples]) -> None:
    figure = Figure(figsize=(6, 2.8), layout="constrained")
    axes = figure.subplots()
    for name, lags in plots["lag"].items():
        axes.ecdf(lags, label=name, color="C0" if name == "pgttl" else "0.5")
    axes.set(title="Lone deadlines", xlabel="lag, ms", ylabel="share settled", xscale="log")
    axes.legend()
    figure.savefig(DOCS / "lag.png", dpi=90)


PLOTS: dict[str, Callable[[dict[str, Samples]], None]] = {"deletes": _backlog, "lone": _lag}
