"""The commands that change policies."""

import sys
from pathlib import Path

import click

from pgttl._errors import Error
from pgttl.cli._options import dsn_option, json_option, policy_argument, say, warn
from pgttl.cli._reading_commands import show
from pgttl.schema._releases import connect_installed


@click.command("apply")
@click.argument("file", type=click.Path(path_type=Path))
@dsn_option
@json_option
@click.option(
    "--dry-run", is_flag=True, help="Show the difference and the rows due; change nothing."
)
@click.option("--prune", is_flag=True, help="Drop your policies that the file does not have.")
@click.option("--yes", is_flag=True, help="Do not ask before a drastic change.")
def apply(file: Path, dsn: str, as_json: bool, dry_run: bool, prune: bool, yes: bool) -> None:
    """Make the policies match a TOML file."""
    from pgttl.cli import _apply, _policy_file

    declarations = _policy_file.read(file)
    if sys.stdin.isatty() and not (dry_run or yes):
        drastic = _apply.drastic_changes(dsn, declarations)
        for change in drastic:
            say(change)
        if drastic and not click.confirm("Apply the file?", err=True):
            raise Error("nothing was changed")
    results = _apply.apply(dsn, declarations, dry_run=dry_run, prune=prune, say=say)
    show("applied", results, as_json)


def _switch(dsn: str, policy: str | None, call: str, done: str, *params: object) -> None:
    with connect_installed(dsn) as conn, conn.transaction():
        conn.add_notice_handler(warn)
        conn.execute(call, [policy, *params])
        for row in conn.execute("SELECT name FROM pgttl._find_all(%s, 'own')", [policy]):
            say(f"{row['name']}: {done}", err=False)


@click.command("pause")
@policy_argument
@dsn_option
@click.option("--duration", metavar="INTERVAL", help="Resume after this long, like '2 hours'.")
def pause(policy: str | None, dsn: str, duration: str | None) -> None:
    """Stop a policy, or all of yours, between batches."""
    _switch(dsn, policy, "SELECT pgttl.pause(%s, %s::interval)", "paused", duration)


@click.command("resume")
@policy_argument
@dsn_option
def resume(policy: str | None, dsn: str) -> None:
    """End the pause of a policy, or of all of yours."""
    _switch(dsn, policy, "SELECT pgttl.resume(%s)", "resumed")
