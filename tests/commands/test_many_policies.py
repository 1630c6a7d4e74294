"""What one policy costs does not grow with the number of the others."""

import pytest

CALLS = "SELECT coalesce(sum(calls), 0)::int FROM pg_stat_xact_user_functions"
CATALOG_ROWS = """SELECT sum(seq_tup_read + idx_tup_fetch)::int FROM pg_stat_xact_sys_tables
    WHERE relname = 'pg_constraint'"""


@pytest.fixture
def db(db):
    db.superuser()(f"ALTER DATABASE {db.name} SET track_functions = 'all'")
    return db.session()


def add_policies(db, numbers):
    for n in numbers:
        db(f"CREATE TABLE t{n} (id int PRIMARY KEY, expires_at timestamptz, status text)")
        db.declare(f"t{n}", only_when="status = 'open'")


def cost(db, statement, counter=CALLS):
    with db.conn.transaction(force_rollback=True):
        before = db.one(counter)
        db(statement)
        return db.one(counter) - before


def test_each_policy_adds_as_many_calls_to_doctor_as_the_one_before(db):
    counted = []
    for first in (0, 10, 20):
        add_policies(db, range(first, first + 10))
        counted.append(cost(db.session(), "SELECT FROM pgttl.doctor()"))
    assert 0 < counted[2] - counted[1] <= counted[1] - counted[0]


def test_doctor_does_not_read_every_constraint_for_each_policy(db):
    add_policies(db, range(20))
    for n in range(10):
        columns = ", ".join(f"c{k} int CHECK (c{k} > 0)" for k in range(200))
        db(f"CREATE TABLE other{n} ({columns})")
    assert 0 < cost(db.session(), "SELECT FROM pgttl.doctor()", CATALOG_ROWS) < 5 * 2000


def test_dropping_a_policy_makes_no_call_for_those_on_other_tables(db):
    add_policies(db, range(2))
    few = cost(db.session(), "SELECT pgttl.drop_policy('t0')")
    add_policies(db, range(2, 20))
    assert 0 < cost(db.session(), "SELECT pgttl.drop_policy('t0')") <= few


def test_doctor_keeps_no_lock_on_a_policys_table(db):
    db.table()
    db.declare()
    with db.conn.transaction():
        db.findings()
        assert db.count("pg_locks WHERE relation = 't'::regclass") == 0
