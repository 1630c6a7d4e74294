"""Tables for people. Every value is plain text to Rich, never markup."""

import json
import re
import sys
from collections.abc import Sequence

from rich import box
from rich.console import Console, Group, RenderableType
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from pgttl._connection import Row
from pgttl._errors import printable

_COLOURS = {
    "ok": "green", "paused": "cyan", "info": "cyan", "warning": "yellow", "needs_index": "yellow",
    "error": "red", "failing": "red", "broken": "red", "stalled": "red", "braked": "red",
}  # fmt: skip


def console() -> Console:
    """A pipe has no width to fit, so nothing is folded there."""
    return Console(width=None if sys.stdout.isatty() else 100_000, highlight=False)


def progress_bars() -> Progress:
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
    return Progress(
        *columns,
        TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        disable=not sys.stderr.isatty(),
    )


def _lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def _cell(column: str, item: object) -> Text:
    if isinstance(item, list):
        item = ", ".join(item) or None
    if item is None:
        return Text("-", "dim")
    if isinstance(item, int):
        return Text(f"{item:,}")
    text = str(item)
    if column in ("next_deadline", "oldest_due", "last_pass_at", "overdue_by"):
        text = re.sub(r"\.\d+|\+00:00$", "", re.sub(r"(?<=\d)T", " ", text))
    return Text(printable(text), _COLOURS.get(text, "") if column == "state" else "")


def table(rows: Sequence[Row], columns: Sequence[str]) -> Table:
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column in columns:
        numeric = any(isinstance(row[column], int) for row in rows)
        title = column.replace("_", " ")
        result.add_column(title, justify="right" if numeric else "left", overflow="fold")
    for row in rows:
        result.add_row(*(_cell(column, row[column]) for column in columns))
    return result


def status(rows: Sequence[Row]) -> RenderableType:
    if not rows:
        return Text("No policies. Declare one with pgttl.create_policy, or pgttl apply.")
    columns = "policy state next_deadline overdue_by due_estimate failing_rows settled_total"
    errors = [f"{r['policy']}: {r['last_error']}" for r in rows if r["last_error"]]
    waits = [f"{r['policy']}: waiting for {r['waiting_for']}" for r in rows if r["waiting_for"]]
    return Group(
        table(rows, columns.split()),
        Text(f"\ndriver: {rows[0]['driver'] or 'none'}; times are UTC", "dim"),
        *(Text(printable(wait), "yellow") for wait in waits),
        *(Text(printable(error), "red") for error in errors),
    )


def preview(rows: Sequence[Row]) -> RenderableType:
    return table(rows, list(rows[0])) if rows else Text("No policies.")


def explain(rows: Sequence[Row]) -> RenderableType:
    parts = []
    for row in rows:
        buffers = "" if row["buffers"] is None else f" ({row['buffers']} shared buffers)"
        parts.append(Text(printable(f"-- {row['policy']}: {row['purpose']}{buffers}"), "bold"))
        parts.append(Text(_lines(row["statement"]) + "\n", "cyan"))
        parts.append(Text(_lines(row["plan"]) + "\n"))
    return Group(*parts)


def doctor(rows: Sequence[Row]) -> RenderableType:
    parts = []
    for row in rows:
        about = f" ({row['policy']})" if row["policy"] else ""
        problem = printable(f" {row['finding']}{about}: {row['problem']}")
        parts.append(Text.assemble((row["severity"], _COLOURS[row["severity"]]), problem))
        parts.append(Text("    " + _lines(row["remedy"]).replace("\n", "\n    "), "dim"))
    return Group(*parts) if parts else Text("Nothing is wrong.", "green")


def applied(rows: Sequence[Row]) -> RenderableType:
    parts = []
    for row in rows:
        due = f"; {row['due']:,} rows would be due" if "due" in row else ""
        if row.get("newly_due") and "due" not in row:
            due = f"; makes {row['newly_due']:,} rows due"
        parts.append(Text(printable(f"{row['policy']}: {row['outcome']}{due}")))
        for key, pair in row["changed"].items():
            was, now = (json.dumps(item, ensure_ascii=False) for item in pair)
            parts.append(Text(printable(f"    {key}: {was} -> {now}"), "yellow"))
    return Group(*parts)
