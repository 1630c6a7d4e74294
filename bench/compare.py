"""`make bench-compare`: pgttl beside what a user would pick instead, on one server, in turn."""

import os
import platform
import re
import statistics
from pathlib import Path

import click
import psutil

from bench import backlog, lag, writers
from bench.lab import SETTINGS, Lab, Result, Samples
from pgttl._server import Server

_DOCS = Path(__file__).parent.parent / "docs"
_HEAD = "| Work | pgttl | Beside | Its figure | Ratio | Target |\n|---|---|---|---|---|---|"
_COMPARISONS = {
    function.__name__: function
    for function in (
        backlog.deletes, backlog.transitions, backlog.partitions, writers.writes,
        writers.bystanders, lag.lone, lag.busy, lag.idle, backlog.growth, lag.many_policies,
        backlog.footprint,
    )
}  # fmt: skip


def _line(result: Result) -> str:
    target = result.target + {True: ": met", False: ": **missed**", None: ""}[result.met]
    cells = (result.work, result.ours, result.beside, result.theirs, result.ratio, target)
    return f"| {' | '.join(cells)} |"


def _machine(lab: Lab) -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    version = lab.server.tool("postgres", "-V").split()[2]
    processor = named[1] if named else platform.machine()
    memory = psutil.virtual_memory().total / 2**30
    return (
        f"PostgreSQL {version} on {os.cpu_count()} cores ({processor}) and {memory:.0f} GiB,"
        f" shared by the server and its clients.\nMedians of {lab.rounds} rounds"
        f" (writes: {2 * lab.rounds}; growth: {min(lab.rounds, 3)}), with the range in brackets."
    )


def _draw(plots: dict[str, Samples]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 3.2), layout="constrained")
    *bars, curve = figure.subplots(1, 3)
    for axes, title in zip(bars, ("Backlog, heap order", "Backlog, scattered"), strict=True):
        for name, rates in reversed(plots[title].items()):
            middle = statistics.median(rates)
            error = [[middle - min(rates)], [max(rates) - middle]]
            axes.barh(name, middle, xerr=error, color="C0" if "pgttl" in name else "0.7")
        axes.set(title=title, xlabel="thousand rows a second")
    for name, lags in plots["lag"].items():
        curve.ecdf(lags, label=name, color="C0" if name == "pgttl" else "0.5")
    curve.set(title="Lone deadlines", xlabel="lag, ms", ylabel="share settled", xscale="log")
    curve.legend()
    figure.savefig(_DOCS / "performance.png", dpi=90)


@click.command()
@click.argument("only", nargs=-1, type=click.Choice(list(_COMPARISONS)))
@click.option("--rounds", default=5, type=click.IntRange(1))
@click.option("--scale", default=1.0, help="A share of the usual row counts, for a quick run.")
@click.option("--write", is_flag=True, help="Put the table and the plots into docs/.")
def main(only: tuple[str, ...], rounds: int, scale: float, write: bool) -> None:
    if write and (only or scale != 1):
        raise click.UsageError("--write records a whole run at full scale")
    with Server(SETTINGS) as server:
        lab = Lab(server, rounds, scale)
        lines = [_machine(lab), "", _HEAD]
        click.echo("\n".join(lines))
        for name in only or _COMPARISONS:
            for result in _COMPARISONS[name](lab):
                lines.append(_line(result))
                click.echo(lines[-1])
    if write:
        _draw(lab.plots)
        page = _DOCS / "performance.md"
        before, _, after = re.split(r"<!-- /?measured -->", page.read_text())
        table = "\n".join(lines)
        page.write_text(f"{before}<!-- measured -->\n{table}\n<!-- /measured -->{after}")


if __name__ == "__main__":
    main()
