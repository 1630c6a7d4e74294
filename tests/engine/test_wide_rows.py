"""A batch is bounded in bytes, however narrow the rows before it were."""

import re
from pathlib import Path

import pytest

from tests.support.db import PAST
from tests.support.machine import need

WIDE = {
    "text": "repeat(md5(n::text), 3000)",
    "bytea": "repeat(md5(n::text), 3000)::bytea",
    "jsonb": "to_jsonb(repeat(md5(n::text), 3000))",
}
USES = {
    "capture": {"capture": ["body"]},
    "archive": {"action": "archive", "archive_to": "kept"},
    "call": {"action": "call", "routine": "handle"},
}


@pytest.mark.parametrize(
    ("kind", "use"), [*((kind, "capture") for kind in WIDE), ("text", "archive"), ("text", "call")]
)
@pytest.mark.parametrize("index", ["auto", "none"])
def test_wide_rows_behind_narrow_ones_go_in_small_batches(db, kind, use, index):
    db.table(due=3000, extra=f", body {kind}")
    db(f"""INSERT INTO t SELECT n, {PAST} + interval '1 minute', {WIDE[kind]}
           FROM generate_series(3001, 3300) n""")
    db("""CREATE TABLE kept (LIKE t); CREATE FUNCTION handle(t[]) RETURNS void LANGUAGE sql
          AS 'DELETE FROM t WHERE id IN (SELECT id FROM unnest($1))'""")
    db.declare(index=index, **USES[use])
    assert db.run() == 3300
    widest = """SELECT max(rows) FROM (SELECT count(*) AS rows FROM pgttl.audit
        WHERE (key -> 'id')::int > 3000 GROUP BY batch) AS x"""
    assert db.one(widest) * 96_000 <= 8 * 2**20
    assert db.audited() == list(range(1, 3301))


def test_a_plain_delete_is_bounded_by_what_is_stored(db):
    db.table(due=3000, extra=", body text")
    db("ALTER TABLE t ALTER body SET STORAGE EXTERNAL")
    db(f"INSERT INTO t SELECT n, now(), {WIDE['text']} FROM generate_series(3001, 3300) n")
    db.declare()
    assert db.run() == 3300
    assert (
        db.count("(SELECT DISTINCT batch FROM pgttl.audit WHERE (key -> 'id')::int > 3000) x") >= 4
    )


@pytest.mark.slow
def test_a_backend_stays_under_256_mb_for_rows_of_10_mb(db):
    status = Path(f"/proc/{db.pid}/status")
    need(status.exists(), "/proc")
    writer = db.session()
    writer.table(due=3000, extra=", body text")
    writer(
        "INSERT INTO t SELECT n, now(), repeat(md5(n::text), 320000)"
        " FROM generate_series(3001, 3020) n"
    )
    writer.declare(capture=["body"])
    writer("SELECT pgttl.subscribe('s', emit_deletes => true)")
    assert db.run() == 3020
    assert int(re.search(r"VmHWM:\s*(\d+)", status.read_text())[1]) < 256 * 1024
