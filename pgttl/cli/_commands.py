"""The command `pgttl`. Exit codes: 0 fine, 1 trouble, 2 bad usage.

Rich is imported only by the commands that print with it, which keeps the supervisor small.
"""

import io
import json
import os
import socket
import sys
import time
from pathlib import Path
from typing import Any

import click
import psycopg

from pgttl import __version__, _logs
from pgttl._connection import SAFE_PATH, Connection, Row, connect, connect_installed, label, value
from pgttl._errors import Error, UsageError, describe, printable
from pgttl.schema import _installer
from pgttl.schema._sources import Sources

__all__ = ["main"]

_DSN_HELP = "A libpq connection string or URL. By default, libpq's environment."
_dsn = click.option("--dsn", default="", help=_DSN_HELP)
_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
_policy = click.argument("policy", required=False)


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (Error, psycopg.Error, UnicodeError) as error:
            click.echo(f"pgttl: {describe(error)}", err=True)
            ctx.exit(2 if isinstance(error, UsageError) else 1)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="pgttl")
def main() -> None:
    """Row expiry and retention for stock PostgreSQL."""
    # Work that has committed must not look failed because the terminal lacks a name's letters.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


@main.command("install")
@_dsn
def _install(dsn: str) -> None:
    """Install pgttl into a database, or upgrade it."""
    with connect(dsn) as conn:
        click.echo(_installer.install(conn, Sources()))


@main.command("install-extension")
@click.option("--pg-config", default="pg_config", help="The pg_config of the server.")
@click.option("--to", type=click.Path(path_type=Path), help="Write to this folder instead.")
def _install_extension(pg_config: str, to: Path | None) -> None:
    """Write the files for CREATE EXTENSION pgttl."""
    click.echo(_installer.write_extension(Sources(), to, pg_config))


@main.command("uninstall")
@_dsn
@click.option("--force", is_flag=True, help="Drop the policies too.")
def _uninstall(dsn: str, force: bool) -> None:
    """Remove pgttl and its audit. Your tables stay."""
    with connect(dsn) as conn:
        click.echo(_installer.uninstall(conn, force=force))


def _address(_ctx: object, _param: object, text: str | None) -> tuple[str, int] | None:
    if text is None:
        return None
    host, _, port = text.rpartition(":")
    if not (port.isascii() and port.isdigit() and len(port) <= 5 and int(port) < 65536):
        raise click.BadParameter("write it like 127.0.0.1:9187")
    return host.strip("[]") or "127.0.0.1", int(port)


@main.command("run")
@click.option("--dsn", "dsns", multiple=True, help=_DSN_HELP + " Repeat it for more databases.")
@click.option("--once", is_flag=True, help="Make one pass, print JSON, and exit.")
@click.option("--listen", metavar="HOST:PORT", callback=_address, help="Serve metrics and health.")
@click.option(
    "--heartbeat",
    metavar="SECONDS",
    type=click.FloatRange(0.1, 86400),
    is_flag=False,
    flag_value=30,
    help="Check an idle connection this often.",
)
@click.option("--origin", is_flag=True, help="Tag batches with the replication origin ttl_expire.")
@click.option("--node", metavar="NAME", help="A lasting name among supervisors that share shards.")
@click.option("--log-format", type=click.Choice(["text", "json"]), default="text")
def _run(
    dsns: tuple[str, ...],
    once: bool,
    listen: tuple[str, int] | None,
    heartbeat: float | None,
    origin: bool,
    node: str | None,
    log_format: str,
) -> None:
    """Settle rows at their deadlines, until stopped."""
    from pgttl.supervisor import _once, _service, _supervisor

    databases = list(dict.fromkeys(dsns)) or [""]
    if len(set(map(label, databases))) < len(databases):
        raise UsageError("two --dsn name the same database. Pass each once")
    if once and (listen or heartbeat):
        raise UsageError("--once exits after one pass, so it takes no --listen or --heartbeat")
    _logs.configure(as_json=log_format == "json")
    if once:
        report = _once.run_once(databases, origin=origin)
        click.echo(json.dumps(report))
        if "error" in report:
            raise Error(report["error"])
        sys.exit(0 if report["success"] else 1)
    if len(databases) > 1:
        node = node or f"{socket.gethostname()}:{os.getpid()}"
    _service.serve(databases, _supervisor.Options(heartbeat, origin, node), listen)


def _rows(conn: Connection, query: str, *params: object) -> list[Row]:
    """Through JSON, since Python's datetime cannot hold every timestamp."""
    with conn.transaction():
        conn.execute(SAFE_PATH)
        conn.execute("SET LOCAL TimeZone = 'UTC'; SET LOCAL IntervalStyle = postgres")
        rows: list[Row] | None = value(conn, f"SELECT json_agg(x) FROM ({query}) AS x", *params)
    return rows or []


def _show(report: str, rows: list[Row], as_json: bool) -> None:
    from pgttl.cli import _reports

    if as_json:
        click.echo(json.dumps(rows, indent=2))
    else:
        _reports.console().print(getattr(_reports, report)(rows))


def _per_policy(report: str, dsn: str, policy: str | None, as_json: bool) -> None:
    query = f"""SELECT p.name AS policy, r.*
        FROM pgttl._find_all(%s, 'watch') AS p, pgttl.{report}(p.name) AS r"""
    with connect_installed(dsn) as conn:
        _show(report, _rows(conn, query, policy), as_json)


@main.command("status")
@_policy
@_dsn
@_json
@click.option("--watch", is_flag=True, help="Refresh every second, until Ctrl-C.")
def _status(policy: str | None, dsn: str, as_json: bool, watch: bool) -> None:
    """Show how each policy stands."""
    from rich.live import Live

    from pgttl.cli import _reports

    query = """SELECT * FROM pgttl.status
        WHERE policy = ANY (ARRAY(SELECT name FROM pgttl._find_all(%s, 'watch'))) ORDER BY policy"""
    with connect_installed(dsn) as conn:
        if not watch:
            _show("status", _rows(conn, query, policy), as_json)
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


@main.command("preview")
@_policy
@_dsn
@_json
def _preview(policy: str | None, dsn: str, as_json: bool) -> None:
    """Count the rows that are due, and change nothing."""
    _per_policy("preview", dsn, policy, as_json)


@main.command("explain")
@_policy
@_dsn
@_json
def _explain(policy: str | None, dsn: str, as_json: bool) -> None:
    """Show each statement that a policy runs, with its plan."""
    _per_policy("explain", dsn, policy, as_json)


@main.command("doctor")
@_dsn
@_json
def _doctor(dsn: str, as_json: bool) -> None:
    """Say what is wrong, with the remedy. Exits 1 on trouble."""
    with connect_installed(dsn) as conn:
        rows = _rows(conn, "SELECT * FROM pgttl.doctor()")
    _show("doctor", rows, as_json)
    sys.exit(any(row["severity"] != "info" for row in rows))


@main.command("apply")
@click.argument("file", type=click.Path(path_type=Path))
@_dsn
@_json
@click.option(
    "--dry-run", is_flag=True, help="Show the difference and the rows due; change nothing."
)
@click.option("--prune", is_flag=True, help="Drop your policies that the file does not have.")
def _apply(file: Path, dsn: str, as_json: bool, dry_run: bool, prune: bool) -> None:
    """Make the policies match a TOML file."""
    from pgttl.cli._apply import apply
    from pgttl.cli._policy_file import read

    def say(text: str) -> None:
        click.echo(printable(text), err=True)

    _show("applied", apply(dsn, read(file), dry_run=dry_run, prune=prune, say=say), as_json)


def _switch(dsn: str, policy: str | None, call: str, done: str, *params: object) -> None:
    with connect_installed(dsn) as conn, conn.transaction():
        conn.execute(call, [policy, *params])
        for row in conn.execute("SELECT name FROM pgttl._find_all(%s, 'own')", [policy]):
            click.echo(printable(f"{row['name']}: {done}"))


@main.command("pause")
@_policy
@_dsn
@click.option("--duration", metavar="INTERVAL", help="Resume after this long, like '2 hours'.")
def _pause(policy: str | None, dsn: str, duration: str | None) -> None:
    """Stop a policy, or all of yours, after the running batch."""
    _switch(dsn, policy, "SELECT pgttl.pause(%s, %s::interval)", "paused", duration)


@main.command("resume")
@_policy
@_dsn
def _resume(policy: str | None, dsn: str) -> None:
    """End the pause of a policy, or of all of yours."""
    _switch(dsn, policy, "SELECT pgttl.resume(%s)", "resumed")


@main.command("demo")
@click.option("--dsn", help="Use this database, in a scratch schema, and start no server.")
def _demo(dsn: str | None) -> None:
    """Watch rows expire on a throwaway PostgreSQL."""
    from pgttl.cli._demo import demo

    demo(dsn)
