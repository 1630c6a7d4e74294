"""due_when: any condition, with a deadline or without."""

import pytest

from tests.support.db import FUTURE, refused
from tests.support.installing import restore
from tests.support.waiting import wait_for

ORPHAN = "NOT EXISTS (SELECT FROM uses WHERE uses.t_id = t.id)"


@pytest.fixture
def db(db):
    """Rows 1 to 3 are past their deadline, and 4 is not. Only 1 is in use."""
    db.table(due=3, later=1)
    db("CREATE TABLE uses (t_id int REFERENCES t ON DELETE CASCADE); INSERT INTO uses VALUES (1)")
    return db


@pytest.mark.parametrize(("deadline", "gone"), [("expires_at", [2]), (None, [2, 4])])
def test_it_works_wherever_a_policy_does(db, deadline, gone):
    db.declare(deadline=deadline, due_when=ORPHAN, unless="id = 3")
    db("SELECT pgttl.create_live_view('t', 'live')")
    live, before = db.ids("live"), db.one("SELECT pgttl.fingerprint('t')")
    assert db.one("SELECT due, held FROM pgttl.preview('t')") == (len(gone), 1)
    assert (db.status().state, db.status().due_estimate) == ("stalled", len(gone))
    assert db.count("pgttl.explain('t') WHERE statement ~ 'uses'") == 4
    assert set(db.findings()) == {"no_driver", "unindexed_foreign_key"}
    expire = "SELECT pgttl.expire_if_due('t', jsonb_build_object('id', %s::int))"
    assert [db.one(expire, key) for key in (1, 3)] == ["not_due", "held"]
    assert db.run() == len(gone)
    assert (db.audited(), db.ids(), db.one("SELECT pgttl.fingerprint('t')")) == (gone, live, before)
    assert db.one("""SELECT pgttl.expire_now('t', '{"id": 1}', 'asked')""") == "settled"


def test_null_is_not_due(db):
    db(f"UPDATE t SET expires_at = CASE id WHEN 2 THEN {FUTURE} END WHERE id < 3")
    db.declare(deadline=None, due_when="expires_at < 'now'")
    db.run()
    assert db.audited() == [3]


def test_a_use_that_is_being_added_keeps_the_row(db):
    db.declare(deadline=None, due_when=ORPHAN)
    writer = db.session()
    writer("BEGIN; INSERT INTO uses VALUES (2)")
    expiring = db.session()
    verdict = db.in_background(
        lambda: expiring.one("""SELECT pgttl.expire_if_due('t', '{"id": 2}')""")
    )
    db.wait_until_blocked(expiring)
    assert db.run() == 2
    writer("COMMIT")
    assert (verdict.result(), db.run(), db.ids()) == ("not_due", 0, [1, 2])


def test_a_supervisor_polls(db):
    db.declare(deadline=None, due_when=ORPHAN)
    db.configure(poll_every="200 ms", min_interval="0")
    db.supervise()
    wait_for(lambda: db.ids() == [1])
    db("DELETE FROM uses")
    wait_for(lambda: db.ids() == [])


def test_it_keeps_its_meaning_through_a_new_column_and_a_dump(db, bare):
    db.declare(deadline=None, due_when="NOT EXISTS (SELECT FROM uses WHERE t_id = id)")
    db("ALTER TABLE uses ADD id int")
    restore(db, bare, "plain")
    bare.run()
    assert bare.ids() == [1]


def test_an_old_snapshot_is_refused(db):
    db.declare(deadline=None, due_when=ORPHAN)
    db("BEGIN ISOLATION LEVEL REPEATABLE READ")
    with refused("REPEATABLE READ", hint="READ COMMITTED"):
        db.settle()


@pytest.mark.parametrize(
    ("due_when", "problem", "hint"),
    [
        (None, "no deadline was given", "keep_last and due_when"),
        ("id", "must be one condition", "after WHERE"),
        ("id = 1) OR (true", "does not compile", ""),
        ("NOT EXISTS (SELECT FROM uses WHERE t_id = t_id)", "names no column", "t.id"),
    ],
)
def test_slips_are_refused_with_the_fix(db, due_when, problem, hint):
    with refused(problem, hint):
        db.declare(deadline=None, due_when=due_when)
