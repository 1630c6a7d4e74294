"""One owner's database, to compare before and after a restore or an upgrade."""

from tests.support.db import FUTURE, PAST
from tests.support.waiting import wait_for


def populate(db):
    """Policies of several kinds with audit, failures, events and settings, on shifted attnums."""
    db(
        "CREATE TABLE t (junk int, id int PRIMARY KEY, expires_at timestamptz);"
        " ALTER TABLE t DROP junk"
    )
    db("CREATE TABLE docs (id int PRIMARY KEY, doc jsonb); CREATE TABLE kept (LIKE docs)")
    db("CREATE TABLE gone (expires_at timestamptz); CREATE TABLE child (id int REFERENCES t)")
    db(
        f"INSERT INTO t VALUES (1, {PAST}), (2, {PAST}), (3, {FUTURE});"
        " INSERT INTO child VALUES (2)"
    )
    db.declare()
    db.declare("docs", "doc ->> 'at'", action="archive", archive_to="kept")
    db.declare("gone")
    db.configure(batch_size=7)
    db.configure(None, retry_after="1 hour")
    db("SELECT pgttl.subscribe('s', emit_deletes => true), pgttl.create_live_view('t', 'live')")
    db("DROP TABLE gone")
    assert db.run() == 1


def stored(db):
    views = ("policies", "audit", "batches", "events", "subscriptions", "failures")
    return [db.column(f"SELECT v::text FROM pgttl.{view} v ORDER BY 1") for view in views]


def assert_works(db):
    assert [db.status(name).state for name in ("docs", "gone")] == ["ok", "broken"]
    db.supervise().asleep()
    db(
        f"""INSERT INTO t VALUES (4, {PAST});
        INSERT INTO docs VALUES (5, '{{"at": "2000-01-01"}}')"""
    )
    wait_for(lambda: db.audited() == [1, 4, 5])
    assert db.ids("live") == [3]
    assert db.ids("kept") == [5]
    assert db.status().settled_total == 2
    assert db.count("pgttl.failures") == 1
    db.declare(name="new", after="1 day")
