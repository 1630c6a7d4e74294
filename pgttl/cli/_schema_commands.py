"""The commands that put pgttl into a database, and take it out."""

from pathlib import Path

import click

from pgttl._connection import connect, value
from pgttl.cli._options import dsn_option, say
from pgttl.schema import _installer
from pgttl.schema._releases import INSTALLED
from pgttl.schema._sources import Sources

_ADVICE = """To have mistakes stopped, and be able to take them back, set a brake and undo:
    SELECT pgttl.configure(NULL, 'brake_above', '25%');
    SELECT pgttl.configure(NULL, 'undo_for', '3 days');"""


@click.command("install")
@dsn_option
@click.option("--sql", "prints", is_flag=True, help="Print the script, and connect to nothing.")
def install(dsn: str, prints: bool) -> None:
    """Install pgttl into a database, or upgrade it."""
    if prints:
        click.echo(Sources().statement(), nl=False)
        return
    warnings: list[str] = []
    with connect(dsn) as conn:
        is_first = not value(conn, INSTALLED)
        say(_installer.install_release(conn, Sources(), warnings.append), err=False)
    for warning in warnings:
        say(f"warning: {warning}", err=False)
    if is_first:
        click.echo(_ADVICE)


@click.command("install-extension")
@click.option("--pg-config", default="pg_config", help="The pg_config of the server.")
@click.option("--to", type=click.Path(path_type=Path), help="Write to this folder instead.")
def install_extension(pg_config: str, to: Path | None) -> None:
    """Write the files for CREATE EXTENSION pgttl."""
    say(_installer.write_extension(Sources(), to, pg_config), err=False)


@click.command("uninstall")
@dsn_option
@click.option("--force", is_flag=True, help="Drop the policies too.")
def uninstall(dsn: str, force: bool) -> None:
    """Remove pgttl and its audit. Your tables stay."""
    with connect(dsn) as conn:
        say(_installer.uninstall(conn, force=force), err=False)
