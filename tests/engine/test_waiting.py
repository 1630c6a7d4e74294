"""A lock on one partition stops no other, and status says what overdue rows wait for."""

import pytest

from tests.support.db import FUTURE, PAST
from tests.support.processes import cli
from tests.support.waiting import wait_for


@pytest.fixture
def parts(db):
    """Rows 1 to 4 are due, the odd ones in t1. Another session is indexing t1."""
    db("CREATE TABLE t (id int PRIMARY KEY, expires_at timestamptz) PARTITION BY LIST (id)")
    db(
        "CREATE TABLE t1 PARTITION OF t FOR VALUES IN (1, 3);"
        " CREATE TABLE t2 PARTITION OF t DEFAULT"
    )
    db(f"INSERT INTO t SELECT generate_series(1, 4), {PAST}")
    return db


def index_t1(db):
    indexer = db.session()
    indexer("BEGIN; CREATE INDEX ON t1 (expires_at, id)")
    return indexer


@pytest.mark.parametrize("arguments", [{}, {"index": "none"}, {"unless": "id < 0"}])
def test_the_other_partitions_go_on_and_the_lock_is_named(parts, arguments):
    parts.declare(**arguments)
    indexer = index_t1(parts)
    assert parts.run() == 2
    assert parts.ids() == [1, 3]
    assert "locks kept some due rows" in parts.notices[-1]
    assert (
        parts.status().waiting_for == f"the ShareLock on public.t1, held by session {indexer.pid}"
    )
    parts.supervise()
    parts(f"INSERT INTO t VALUES (6, {PAST})")
    wait_for(lambda: parts.ids() == [1, 3])
    indexer("COMMIT")
    wait_for(lambda: parts.ids() == [])
    assert parts.status().waiting_for is None


def test_expiring_by_key_waits_only_for_the_rows_own_partition(parts):
    parts.declare()
    indexer, other = index_t1(parts), parts.session()
    parts("SET lock_timeout = '2 s'")
    assert parts.one("""SELECT pgttl.expire_if_due('t', '{"id": 2}')""") == "settled"
    waiting = parts.in_background(
        lambda: other.one("""SELECT pgttl.expire_if_due('t', '{"id": 1}')""")
    )
    parts.wait_until_blocked(other)
    indexer("COMMIT")
    assert waiting.result() == "settled"


def test_a_change_that_must_go_through_the_root_waits_for_every_partition(parts):
    parts.trigger("AFTER DELETE", "RETURN NULL;", each="FOR EACH STATEMENT")
    parts.declare()
    indexer = index_t1(parts)
    assert parts.run() == 0
    assert f"session {indexer.pid}" in parts.status().waiting_for


@pytest.mark.parametrize(
    ("statement", "named"),
    [
        ("SELECT FROM t FOR UPDATE", "a lock on a row"),
        ("LOCK t", "the AccessExclusiveLock on public.t"),
        ("LOCK t IN SHARE MODE", "the ShareLock on public.t"),
        ("LOCK holds", "the AccessExclusiveLock on public.holds"),
    ],
)
def test_a_lock_is_named_with_its_holder(db, statement, named):
    db.table(due=1)
    db("CREATE TABLE holds (id int)")
    db.declare(unless="id IN (TABLE holds)")
    holder = db.session()
    holder(f"BEGIN; {statement}")
    assert (
        db.role("monitor", "monitor").status().waiting_for
        == f"{named}, held by session {holder.pid}"
    )
    assert f"t: waiting for {named}" in cli("status", "--dsn", db.dsn).stdout


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"max_rows_per_second": 1}, "the throttle max_rows_per_second"),
        ({"max_rows_per_pass": 1, "min_interval": "1 hour"}, "the throttle min_interval"),
    ],
)
def test_a_throttle_is_named(db, settings, named):
    db.table(due=100)
    db.declare()
    db.configure(**settings)
    assert db.status().waiting_for == "a driver"
    db.supervise()
    wait_for(lambda: db.count() < 100)
    wait_for(lambda: db.status().waiting_for == named)


def test_the_window_a_back_off_and_the_next_look_are_named(db):
    db.table()
    db("CREATE TABLE child (id int REFERENCES t)")
    db.declare(wake="poll")
    db.supervise().asleep()
    db(f"INSERT INTO t VALUES (1, {FUTURE})")
    assert db.status().waiting_for is None
    db(f"UPDATE t SET expires_at = {PAST}; INSERT INTO child VALUES (1)")
    assert db.status().waiting_for == "the next look (poll_every)"
    window = db.one(f"SELECT to_char({FUTURE}, 'HH24:MI-') || to_char({FUTURE} + '1 h', 'HH24:MI')")
    db.configure(run_window=window)
    assert db.status().waiting_for.startswith("run_window, which opens at ")
    db("SELECT pgttl.configure('t', 'run_window', NULL::text)")
    wait_for(lambda: db.status().waiting_for == "the end of a back-off (retry_after)")
