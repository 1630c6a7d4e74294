"""The commands that only read."""

import json
import sys
import time

import click

from pgttl._connection import SAFE_PATH, Connection, Row, value
from pgttl.cli._options import dsn_option, json_option, policy_argument
from pgttl.schema._releases import connect_installed


def _rows(conn: Connection, query: str, *params: object) -> list[Row]:
    """Through JSON, since Python's datetime cannot hold every timestamp."""
    with conn.transaction():
        conn.execute(SAFE_PATH)
        conn.execute("SET LOCAL TimeZone = 'UTC'; SET LOCAL IntervalStyle = postgres")
        rows: list[Row] | None = value(conn, f"SELECT json_agg(x) FROM ({query}) AS x", *params)
    return rows or []


def show(report: str, rows: list[Row], as_json: bool) -> None:
    from pgttl.cli import _reports

    if as_json:
        click.echo(json.dumps(rows, indent=2))
    else:
        _reports.console().print(getattr(_reports, report)(rows))


def _per_policy(report: str, dsn: str, policy: str | None, as_json: bool) -> None:
    query = f"""SELECT p.name AS policy, r.*
        FROM pgttl._find_all(%s, 'watch') AS p, pgttl.{report}(p.name) AS r"""
    with connect_installed(dsn) as conn:
        show(report, _rows(conn, query, policy), as_json)


@click.command("status")
@policy_argument
@dsn_option
@json_option
@click.option("--watch", is_flag=True, help="Refresh every second, until Ctrl-C.")
def status(policy: str | None, dsn: str, as_json: bool, watch: bool) -> None:
    """Show how each policy stands."""
    from rich.live import Live

    from pgttl.cli import _reports

    query = """SELECT * FROM pgttl.status
        WHERE policy = ANY (ARRAY(SELECT name FROM pgttl._find_all(%s, 'watch'))) ORDER BY policy"""
    with connect_installed(dsn) as conn:
        if not watch:
            show("status", _rows(conn, query, policy), as_json)
            return
        console = _reports.console()
        live = Live(console=console, auto_refresh=False)
        try:
            while True:
                rows = _rows(conn, query, policy)
                if as_json:
                    click.echo(json.dumps(rows))
                elif console.is_terminal:
                    live.start()
                    live.update(_reports.status(rows), refresh=True)
                else:
                    console.print(_reports.status(rows))
                time.sleep(1)
        except KeyboardInterrupt:
            pass
        finally:
            live.stop()


@click.command("preview")
@policy_argument
@dsn_option
@json_option
def preview(policy: str | None, dsn: str, as_json: bool) -> None:
    """Count the rows that are due, and change nothing."""
    _per_policy("preview", dsn, policy, as_json)


@click.command("explain")
@policy_argument
@dsn_option
@json_option
def explain(policy: str | None, dsn: str, as_json: bool) -> None:
    """Show each statement that a policy runs, with its plan."""
    _per_policy("explain", dsn, policy, as_json)


@click.command("doctor")
@dsn_option
@json_option
def doctor(dsn: str, as_json: bool) -> None:
    """Say what is wrong, with the remedy. Exits 1 on trouble."""
    with connect_installed(dsn) as conn:
        rows = _rows(conn, "SELECT * FROM pgttl.doctor()")
    show("doctor", rows, as_json)
    sys.exit(any(row["severity"] != "info" for row in rows))
