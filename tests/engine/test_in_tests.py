"""settle_all and due_rows: what an application's own tests call."""

import psycopg
import pytest

from tests.support.db import PAST, refused

SETTLE_ALL = "SELECT pgttl.settle_all()"


def due(db, ahead, policy="t"):
    query = "SELECT key -> 'id' FROM pgttl.due_rows(%s, now() + %s::interval)"
    return db.column(query, policy, ahead)


def test_settle_all_takes_everything_in_the_callers_transaction(db):
    db.table(later=1)
    db.declare()
    closed = db.one("""SELECT to_char(now() AT TIME ZONE 'UTC' + '2 h', 'HH24:MI-')
        || to_char(now() AT TIME ZONE 'UTC' + '3 h', 'HH24:MI')""")
    db.configure(batch_size=7, max_rows_per_pass=20, run_window=closed)
    with db.conn.transaction(force_rollback=True):
        db(f"INSERT INTO t SELECT n, {PAST} FROM generate_series(2, 101) n")
        assert (db.one(SETTLE_ALL), db.ids(), db.count("pgttl.audit")) == (100, [1], 100)
    assert db.count("pgttl.audit") == 0


def test_settle_all_follows_one_policy_to_the_next_and_keeps_to_a_pause_and_a_hold(db):
    db.table(due=3, extra=", gone_at timestamptz")
    db.declare(deadline="gone_at", name="purge")
    db.declare(only_when="gone_at IS NULL", action="update", changes="gone_at = now()", paused=True)
    db("SELECT pgttl.hold('case', 't', 'id = 3')")
    assert db.one(SETTLE_ALL) == 0
    db("SELECT pgttl.resume('t')")
    assert (db.one(SETTLE_ALL), db.ids()) == (4, [3])


def test_settle_all_ends_under_a_recurring_timer_and_names_a_failing_row(db):
    db.table(due=2, extra=", runs int DEFAULT 0 CHECK (runs = 0 OR id = 1)")
    db.declare(action="update", changes="runs = runs + 1, expires_at = clock_timestamp()")
    assert db.one(SETTLE_ALL) == 1
    assert "could not settle 1 rows" in db.notices[-1]


def test_settle_all_stops_at_the_brake(db):
    db.table(due=20)
    db.declare()
    db.configure(brake_above=5)
    assert (db.one(SETTLE_ALL), db.count()) == (0, 20)


def test_due_rows_looks_ahead_oldest_first_and_changes_nothing(db):
    db.table(due=3, later=1)
    db.declare(after="1 day", unless="id = 2")
    db("SELECT pgttl.hold('case', 't', 'id = 3', duration => '2 days')")
    assert [due(db, ahead) for ahead in ("0", "1 day", "3 days")] == [[], [1], [1, 3, 4]]
    first = db.one("SELECT due_at FROM pgttl.due_rows('t', now() + '9 days', max_rows => 1)")
    assert first == db.one("SELECT expires_at + '1 day' FROM t WHERE id = 1")
    assert db.count() == 4


def test_due_rows_knows_each_groups_period_and_last_rows(db):
    db.table(due=6, extra=", g int GENERATED ALWAYS AS (id % 2) STORED")
    periods = "VALUES (0, interval '2 days'), (1, '5 days')"
    db.declare(after="1 day", per="g", periods=periods, keep_last=1)
    db.declare(deadline=None, name="cap", keep_last=4, order_by="id")
    assert [due(db, ahead) for ahead in ("1 day", "3 days", "1 year")] == [[], [2, 4], [2, 4, 1, 3]]
    assert sorted(due(db, "0", "cap")) == [1, 2]


def test_due_rows_names_partitions(db):
    db("""CREATE TABLE t (expires_at timestamptz) PARTITION BY RANGE (expires_at);
        CREATE TABLE a PARTITION OF t FOR VALUES FROM ('2090-01-01') TO ('2091-01-01')""")
    db.declare(action="drop_partition")
    query = "SELECT key FROM pgttl.due_rows('t', %s)"
    assert db.column(query, "2090-12-31") == []
    assert db.column(query, "2091-01-02") == [{"partition": "public.a"}]


def test_only_the_owner_sees_the_keys_and_bad_limits_are_refused(db):
    db.table(due=1)
    db.declare()
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        due(db.role("watcher", "monitor", "driver", "user"), "0")
    for arguments in ("NULL", "'infinity'", "now(), 0", "now(), 100001"):
        with refused("cannot be"):
            db(f"SELECT pgttl.due_rows('t', {arguments})")
