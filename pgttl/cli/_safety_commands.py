"""The commands that stop a mistake, or take one back."""

import click

from pgttl._connection import value
from pgttl.cli._options import dsn_option, say, warn
from pgttl.schema._releases import connect_installed

_KEPT = """SELECT relation, sum(row_count)::bigint AS rows FROM pgttl.trash
WHERE policy = (pgttl._find(%s, 'own')).name AND settled_at
    BETWEEN coalesce(%s::timestamptz, '-infinity') AND coalesce(%s::timestamptz, 'infinity')
GROUP BY relation ORDER BY relation"""


@click.command("approve")
@click.argument("policy")
@dsn_option
def approve(policy: str, dsn: str) -> None:
    """Let the rows that are due now through the brake."""
    with connect_installed(dsn) as conn:
        rows = value(conn, "SELECT pgttl.approve(%s)", policy)
    say(f"{policy}: {rows:,} rows approved", err=False)


@click.command("undo")
@click.argument("policy")
@dsn_option
@click.option(
    "--since", metavar="TIME", help="Only batches from then on, like '2030-01-31 10:00Z'."
)
@click.option("--until", metavar="TIME", help="Only batches up to then.")
@click.option("--dry-run", is_flag=True, help="Count the kept rows; change nothing.")
def undo(policy: str, dsn: str, since: str | None, until: str | None, dry_run: bool) -> None:
    """Pause a policy, and put back the rows that it has kept."""
    with connect_installed(dsn) as conn:
        conn.execute("SELECT pgttl._find(%s, 'own')", [policy])
        if not dry_run:
            conn.add_notice_handler(warn)
            call = "CALL pgttl.undo(%s, %s::timestamptz, %s::timestamptz)"
            rows = value(conn, call, policy, since, until)
            say(f"{policy}: {rows:,} rows restored; it is paused", err=False)
        kept = conn.execute(_KEPT, [policy, since, until]).fetchall()
    if dry_run:
        lines = [f"{row['relation']}: {row['rows']:,} rows would go back" for row in kept]
        for line in list(lines) or ["No rows are kept."]:
            say(line, err=False)
    elif kept:
        raise click.exceptions.Exit(1)


@click.command("hold")
@click.argument("name")
@click.argument("table")
@dsn_option
@click.option("--condition", metavar="SQL", help="Only the rows for which this is true.")
@click.option("--reason", help="Why, for pgttl.holds and pgttl.history.")
@click.option("--duration", metavar="INTERVAL", help="End it after this long, like '90 days'.")
def hold(
    name: str, table: str, dsn: str, condition: str | None, reason: str | None, duration: str | None
) -> None:
    """Keep every policy from changing rows of a table."""
    call = "SELECT pgttl.hold(%s, %s, %s, %s, %s)"
    with connect_installed(dsn) as conn:
        conn.execute(call, [name, table, condition, reason, duration])
    say(f"{name}: placed", err=False)


@click.command("release-hold")
@click.argument("name")
@dsn_option
def release_hold(name: str, dsn: str) -> None:
    """End a hold."""
    with connect_installed(dsn) as conn:
        conn.execute("SELECT pgttl.release_hold(%s)", [name])
    say(f"{name}: released", err=False)
