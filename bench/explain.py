"""`make bench`: each statement that pgttl runs, with its plan, and a budget of buffers."""

import re
import sys
from dataclasses import dataclass
from functools import partial

import click

from bench import rules
from bench.backlog import TRANSITION
from bench.lab import buffers_read
from pgttl._connection import Connection, connect, value
from pgttl.schema import _installer
from pgttl.schema._sources import Sources
from tests.support.server import Server

_CLOSED = 40_000
_BUDGETS = {"next deadline": 2, "pick": 5}
_PARAMETERS = "timestamptz, oid, tid[], text[], int"


@dataclass(frozen=True)
class Fixture:
    title: str
    column: str
    written: str  # the column's value for the instant "at"
    policy: str


def _lapsing(title: str, column: str, written: str, deadline: str = "v", more: str = "") -> Fixture:
    return Fixture(title, column, written, f"$${deadline}$${TRANSITION}{more}")


_SHOWN = (
    _lapsing("Decisions", "timestamptz", "at"),
    Fixture(
        "Retention",
        "timestamptz",
        "at",
        "'v', after => '7 days', only_when => $$status IN ('open', 'dead')$$",
    ),
)
_ZONE = ", time_zone => 'Europe/Berlin'"
_TYPES = (
    _lapsing("timestamp", "timestamp", "at", more=_ZONE),
    _lapsing("date", "date", "at", more=_ZONE),
    _lapsing("after => '1 month'", "timestamptz", "at", more=", after => '1 month'"),
    *(
        _lapsing(
            f"epoch {unit}, {kind}",
            kind,
            f"extract(epoch FROM at) * {scale}",
            more=f", epoch_unit => '{unit}'",
        )
        for unit, scale, kind in (
            ("s", 1, "float8"),
            ("ms", 1e3, "bigint"),
            ("us", 1e6, "numeric"),
            ("ns", 1e9, "bigint"),
        )
    ),
    _lapsing("ISO 8601 text", "text", "to_json(at) #>> '{}'"),
    _lapsing("ISO 8601 in JSON", "jsonb", "jsonb_build_object('at', at)", "v ->> 'at'"),
    _lapsing("domain", "moment", "at"),
    _lapsing("pgttl.plus", "timestamptz", "at", "pgttl.plus(v, id * interval '1 s')"),
)


def _build(conn: Connection, fixture: Fixture, closed: int) -> None:
    """Closed history, and one open row that is not due."""
    conn.execute(
        f"""SELECT pgttl.drop_policy('t', missing_ok => true); DROP TABLE IF EXISTS t;
        CREATE TABLE t (id bigint PRIMARY KEY, status text, v {fixture.column});
        SELECT pgttl.create_policy('t', {fixture.policy});
        INSERT INTO t SELECT n, CASE n WHEN 0 THEN 'open' ELSE 'closed' END, {fixture.written}
        FROM generate_series(0, {closed}) AS n,
        LATERAL (SELECT now() + CASE n WHEN 0 THEN interval '2 days' ELSE -n * interval '1 min' END)
            AS x (at)"""
    )
    conn.execute("VACUUM ANALYZE t")


def _plan(conn: Connection, purpose: str, statement: str) -> str:
    """Runs a statement for real and rolls it back. A change is given the open row, as if due."""
    row = conn.execute("SELECT tableoid, ctid::text FROM t WHERE id = 0").fetchall()[0]
    moment = "now()" if purpose in _BUDGETS else "now() + '1 year'"
    arguments = f"""{moment}, {row["tableoid"]}, '{{"{row["ctid"]}"}}', '{{}}', 100"""
    conn.execute(f"DEALLOCATE ALL; PREPARE shown ({_PARAMETERS}) AS {statement}")
    for _ in range(2):
        with conn.transaction(force_rollback=True):
            lines = conn.execute(
                f"EXPLAIN (ANALYZE, BUFFERS) EXECUTE shown ({arguments})"
            ).fetchall()
    return "\n".join(line["QUERY PLAN"] for line in lines)


def _without_index(conn: Connection, purpose: str, statement: str) -> str:
    index = value(conn, "SELECT indexname FROM pg_indexes WHERE indexname LIKE 'pgttl%'")
    with conn.transaction(force_rollback=True):
        conn.execute(f"DROP INDEX {index}")
        return _plan(conn, purpose, statement)


def _show(conn: Connection, fixture: Fixture) -> None:
    click.echo(f"\n== {fixture.title}: {_CLOSED:,} closed rows, one open\n")
    click.echo(f"SELECT pgttl.create_policy('t', {fixture.policy});")
    for row in conn.execute("SELECT * FROM pgttl.explain('t')").fetchall():
        purpose, statement = row["purpose"], row["statement"]
        click.echo(f"\n-- {purpose}\n{statement};\n")
        if purpose in _BUDGETS:
            click.echo(f"{row['plan']}\n\n-- {purpose}, with no partial index")
            click.echo(_without_index(conn, purpose, statement))
        else:
            click.echo(_plan(conn, purpose, statement))


def _measure(conn: Connection) -> dict[str, int]:
    query = "SELECT purpose, buffers FROM pgttl.explain('t') WHERE buffers IS NOT NULL"
    found = {row["purpose"]: row["buffers"] for row in conn.execute(query)}
    settle = partial(conn.execute, "SELECT pgttl.settle('t')")
    settle()
    found["idle pass"] = buffers_read(conn, settle)
    return found


def _show_rule(conn: Connection, title: str, tables: str, policy: str) -> None:
    click.echo(f"\n== {title}\n\n{policy};")
    conn.execute("""SELECT pgttl.drop_policy('t', missing_ok => true);
        DROP TABLE IF EXISTS t, tenants, lines, notes""")
    conn.execute(f"{tables}; {policy}")
    conn.execute("VACUUM ANALYZE")
    for row in conn.execute("SELECT * FROM pgttl.explain('t')").fetchall():
        click.echo(f"\n-- {row['purpose']}\n{row['statement']};\n\n{row['plan']}")


def _buffers_a_tenant(conn: Connection) -> list[float]:
    """Shows the rules for groups and children too, on a tenth of what bench-compare has."""
    _show_rule(conn, "10,000 groups of 10", rules.threads(10_000), rules.KEEP_LAST)
    _show_rule(conn, "Two levels of children", rules.orders(10_000), rules.CHILDREN)
    found = []
    for rows in (200_000, 2_000_000):
        tables = rules.tenants(200, rows, due=False)
        _show_rule(conn, f"200 tenants, {rows:,} rows", tables, rules.PERIODS)
        found.append(rules.buffers_a_tenant(conn))
    return found


def main() -> None:
    budgets = _BUDGETS | {"idle pass": 5}
    lines, failed = [], False
    with Server({"fsync": "off", "autovacuum": "off"}) as server:
        conn = connect(server.new_database("bench"))
        _installer.install_release(conn, Sources(), print)
        conn.execute("CREATE DOMAIN moment AS timestamptz")
        for fixture in (*_SHOWN, *_TYPES):
            _build(conn, fixture, _CLOSED)
            small = _measure(conn)
            statement = value(conn, "SELECT statement FROM pgttl.explain('t')")
            plan = _without_index(conn, "next deadline", statement)
            unindexed = sum(map(int, re.findall(r"=(\d+)", re.findall(r"Buffers: (.*)", plan)[0])))
            if fixture in _SHOWN:
                _show(conn, fixture)
            _build(conn, fixture, _CLOSED * 10)
            large = _measure(conn)
            over = any(not 0 < large[name] <= small[name] <= most for name, most in budgets.items())
            failed = failed or over
            cells = "".join(f"{f'{small[name]} / {large[name]}':>15}" for name in budgets)
            lines.append(f"{fixture.title:<20}{cells}{unindexed:>10}  {'OVER BUDGET' * over}")
        a_tenant = _buffers_a_tenant(conn)
        conn.close()
    click.echo(f"\n== Shared buffers with {_CLOSED:,} / {_CLOSED * 10:,} closed rows\n")
    click.echo(" " * 20 + "".join(f"{name:>15}" for name in budgets) + "  no index")
    click.echo(f"{'budget':<20}" + "".join(f"{most:>15}" for most in budgets.values()))
    click.echo("\n".join(map(str.rstrip, lines)))
    click.echo("\nA tenant, with 1,000 / 10,000 rows (budget 5): {:.1f} / {:.1f}".format(*a_tenant))
    sys.exit(failed or max(a_tenant) > 5)


if __name__ == "__main__":
    main()
