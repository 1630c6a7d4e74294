"""Finding one key in the audit, and finding the tables that need a policy."""

from collections.abc import Iterator
from functools import partial

from bench.lab import Lab, Result, expect, timed, versus
from pgttl._connection import Connection, value
from pgttl._statements import literal
from pgttl.cli._suggest import policy_file

# The key's columns, their values for row n, and the row to find.
_KEYS = {
    "a bigint key": ("id bigint", "n", "n = {rows} / 2"),
    "the key 7, which begins many others": ("id bigint", "n", "n = 7"),
    "a uuid key": ("id uuid", "md5(n::text)::uuid", "n = {rows} / 2"),
    "a key of two columns": ("tenant int, id text", "n % 100, 'order-' || n", "n = {rows} / 2"),
}


def _seconds_for_one_row(conn: Connection, rows: str) -> float:
    return timed(lambda: expect(conn, f"SELECT count(*) FROM {rows}", 1))


def lookup(lab: Lab) -> Iterator[Result]:
    rows = lab.rows(1_000_000)
    for title, (columns, values, wanted) in _KEYS.items():
        names = ", ".join(column.split()[0] for column in columns.split(","))
        script = f"""CREATE TABLE t ({columns}, n int, at timestamptz, PRIMARY KEY ({names}));
            INSERT INTO t SELECT {values}, n, now() FROM generate_series(1, {rows}) AS n;
            SELECT pgttl.create_policy('t', 'at', after => '0', index => 'none')"""
        with lab.database(script) as conn:
            found = f"SELECT {names} FROM t WHERE {wanted.format(rows=rows)}"
            key = literal(value(conn, f"SELECT to_json(x)::text FROM ({found}) AS x"))
            expect(conn, "CALL pgttl.run()", rows)
            ways = {
                "lookup": f"pgttl.lookup('t', {key})",
                "view": f"pgttl.audit WHERE policy = 't' AND key = {key}",
            }
            got = lab.in_turn({n: partial(_seconds_for_one_row, conn, q) for n, q in ways.items()})
        ours, theirs = ([seconds * 1000 for seconds in got[name]] for name in ways)
        work = f"One of {rows:,} audited rows, {title}"
        yield versus(work, ours, "reading the view", theirs, "ms", lower_by=20)


def suggest(lab: Lab) -> Iterator[Result]:
    count = lab.rows(1000)
    tables = {f"sessions_{n}": lab.rows(2_000_000) if n < 10 else 2000 for n in range(count)}
    script = "".join(
        f"""CREATE TABLE {table} AS SELECT n AS id, md5(n::text) AS token,
            now() + (n % 100 - 50) * interval '1 day' AS expires_at
            FROM generate_series(1, {rows}) AS n;"""
        for table, rows in tables.items()
    )
    with lab.database(script) as conn:

        def suggest_all() -> None:
            if (found := policy_file(conn).count("\n[[policy]]")) != count:
                raise RuntimeError(f"suggest found {found} of {count} tables")

        def count_all() -> None:
            for table in tables:
                conn.execute(f"SELECT count(*) FROM {table} WHERE expires_at < now()")

        got = lab.in_turn({"ours": lambda: timed(suggest_all), "count": lambda: timed(count_all)})
    work = f"suggest on {count:,} tables, ten of them with {lab.rows(2_000_000):,} rows"
    yield versus(work, got["ours"], "counting each one's expired rows", got["count"], "s")
