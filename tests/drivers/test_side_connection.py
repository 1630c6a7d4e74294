"""A slow policy is stepped on a second connection, and the others go on meanwhile."""

import json

import pytest

from pgttl._connection import label
from pgttl.supervisor._supervisor import rank
from tests.support.db import FUTURE, PAST, Latch
from tests.support.processes import cli
from tests.support.waiting import stays, wait_for

pytestmark = pytest.mark.slow

BLOCKED = """SELECT pid FROM pg_stat_activity
    WHERE datname = current_database() AND wait_event = 'advisory'"""


class Guard:
    """A guard of t that waits for as long as it is shut, and then holds the negative keys."""

    def __init__(self, db):
        self._holder = db.session()
        db("""CREATE FUNCTION guard(int) RETURNS boolean LANGUAGE sql SET lock_timeout = 0
              AS $$ SELECT pg_advisory_xact_lock_shared(42); SELECT $1 < 0 $$""")
        db.declare(unless="guard(id)")
        self.shut()

    def shut(self):
        self._holder("SELECT pg_advisory_lock(42)")

    def open(self):
        self._holder("SELECT pg_advisory_unlock(42)")


class Trigger(Latch):
    """The same in a trigger, so that only its batches are slow."""

    def __init__(self, db):
        db.declare()
        super().__init__(db)

    def shut(self):
        self._holder("SELECT pg_advisory_lock(42)")


@pytest.fixture
def db(db):
    db.table()
    db("CREATE TABLE u (LIKE t INCLUDING ALL)")
    return db


@pytest.fixture
def guard(db):
    """The policy t is declared first, and is stuck in its guard. Each of t and u has a row due."""
    guard = Guard(db)
    db.declare("u")
    add(db, "t", "u")
    return guard


def add(db, *tables, key=1):
    for table in tables:
        db(f"INSERT INTO {table} VALUES ({key}, {PAST})")


def emptied(db, table):
    wait_for(lambda: db.ids(table) == [])


def leader(db):
    return db.one("SELECT pgttl._leader()")


def blocked_aside(db):
    return wait_for(lambda: db.column(f"{BLOCKED} AND pid <> pgttl._leader()"))[0]


def blocked_on_main(db):
    wait_for(lambda: db.column(BLOCKED) == [leader(db)])


def step_in_flight(db):
    query = f"SELECT pid, query_start FROM pg_stat_activity WHERE pid IN ({BLOCKED})"
    return db.rows(query)


@pytest.mark.parametrize("slow", [Guard, Trigger])
def test_a_write_that_comes_during_a_slow_step_does_not_wait_for_it(db, slow):
    latch = slow(db)
    db.declare("u")
    supervisor = db.supervise().asleep()
    add(db, "t")
    blocked_on_main(db)
    add(db, "u")
    emptied(db, "u")
    blocked_aside(db)
    add(db, "u", key=2)
    emptied(db, "u")
    latch.open()
    emptied(db, "t")
    assert db.audited() == [1, 1, 2]
    supervisor.assert_quiet()
    assert {entry["event"] for entry in supervisor.log()} == {"leading", "settled"}


@pytest.mark.parametrize("others", [[], ["u"]])
def test_a_step_is_left_alone_while_nothing_else_waits(db, others):
    guard = Guard(db)
    for table in others:
        db.declare(table)
        db(f"INSERT INTO {table} VALUES (1, {FUTURE})")
    db.supervise().asleep()
    add(db, "t")
    blocked_on_main(db)
    assert stays(lambda: step_in_flight(db), 2.5)
    guard.open()
    emptied(db, "t")


def test_a_cancelled_step_is_repeated_as_a_change_with_its_ranges(db):
    Guard(db)
    db.declare("u")
    db.supervise().asleep()
    db(f"SELECT pgttl._set_gate(1, NULL); INSERT INTO t VALUES (1, {PAST})")
    db(f"NOTIFY pgttl, 'write 1 {-(2**62)} {2**62}'")
    blocked_on_main(db)
    add(db, "u")
    query = db.one("SELECT query FROM pg_stat_activity WHERE pid = %s", blocked_aside(db))
    assert "'change'" in query
    assert f"[{-(2**62)},{2**62}]" in query


@pytest.mark.parametrize(
    ("payload", "step"), [("write 1 5 6", "%'write'%[5,6]%"), ("change 1", "%written_at%'change'%")]
)
def test_a_notification_during_a_side_step_is_not_lost(db, guard, payload, step):
    db(f"UPDATE t SET expires_at = {FUTURE}")
    db.supervise()
    side = blocked_aside(db)
    db("SELECT pg_notify('pgttl', %s)", payload)
    assert len(stays(lambda: step_in_flight(db))) == 1
    guard.open()
    last = "SELECT query FROM pg_stat_activity WHERE pid = %s AND query LIKE %s"
    wait_for(lambda: db.rows(last, side, step))


def test_it_stays_aside_while_its_passes_are_slow_and_returns_when_they_are_quick(db):
    latch = Trigger(db)
    db.declare("u")
    add(db, "t", "u")
    supervisor = db.supervise()
    blocked_aside(db)
    for key in (2, 3):
        stays(lambda: db.count("t"), 1.1)
        latch.open()
        emptied(db, "t")
        supervisor.asleep()
        latch.shut()
        add(db, "t", key=key)
        assert latch.reached() != leader(db)
    latch.open()
    emptied(db, "t")
    add(db, "t", key=4)
    emptied(db, "t")
    supervisor.asleep()
    latch.shut()
    add(db, "t", key=5)
    assert latch.reached() == leader(db)


def test_a_policy_that_keeps_overrunning_is_retried_only_on_the_side(db, guard):
    db.configure(retry_after="50 ms")
    supervisor = db.supervise(dsn=db.session(options="-c statement_timeout=700").dsn)
    assert supervisor.wait_for("held up")["policy"] == "t"
    seen = set()

    def overran_four_times():
        seen.update(db.column(BLOCKED))
        return db.one("SELECT max(error_count) FROM pgttl._progress") >= 4

    wait_for(overran_four_times)
    assert seen
    assert leader(db) not in seen
    assert supervisor.log("reconnecting") == []
    guard.open()
    emptied(db, "t")


def test_two_slow_policies_share_the_side(db, guard):
    db("CREATE TABLE v (LIKE t)")
    db.declare("v", unless="guard(id)")
    supervisor = db.supervise()
    blocked_aside(db)
    add(db, "v")
    wait_for(lambda: leader(db) in db.column(BLOCKED))
    add(db, "u", key=2)
    emptied(db, "u")
    assert len(supervisor.last_statement()) == 2
    guard.open()
    emptied(db, "t")
    emptied(db, "v")


def test_a_poller_goes_on_beside_a_slow_step(db):
    guard = Guard(db)
    db.declare("u")
    frozen = db.supervise().asleep()
    db.supervise(dsn=db.role("driver", "driver").dsn, role="following")
    frozen.freeze()
    add(db, "u")
    emptied(db, "u")
    db("SELECT pgttl._set_gate(1, NULL), pgttl._set_alarm(-10)")
    add(db, "t")
    watcher = db.superuser()
    wait_for(lambda: watcher.column(BLOCKED))
    add(db, "u", key=2)
    emptied(db, "u")
    wait_for(lambda: step_in_flight(watcher))
    assert stays(lambda: step_in_flight(watcher), 2.5), "it outlasts the follower's checks"
    guard.open()
    emptied(db, "t")


@pytest.mark.parametrize("slow", [Guard, Trigger])
def test_one_pass_settles_the_others_first_and_reports_both(db, slow):
    latch = slow(db)
    db.declare("u")
    add(db, "t", "u")
    running = db.in_background(lambda: cli("run", "--once", "--dsn", db.dsn))
    emptied(db, "u")
    assert db.ids() == [1]
    latch.open()
    report = json.loads(running.result().stdout)
    assert report["success"]
    assert [(each["policy"], each["settled"]) for each in report["policies"]] == [
        ("t", 1),
        ("u", 1),
    ]


def test_one_pass_ends_though_the_cancelled_policy_has_nothing_to_settle(db, guard):
    db("UPDATE t SET id = -1")
    running = db.in_background(lambda: cli("run", "--once", "--dsn", db.dsn))
    emptied(db, "u")
    guard.open()
    assert json.loads(running.result(15).stdout)["settled"] == 1


def test_one_pass_names_a_policy_that_overruns_on_the_side(db, guard):
    done = cli("run", "--once", "--dsn", db.session(options="-c statement_timeout=3000").dsn)
    slow, sound = json.loads(done.stdout)["policies"]
    assert (done.returncode, slow["state"], sound["settled"]) == (1, "failing", 1)


def test_a_leader_with_a_side_step_is_neither_deposed_nor_called_stalled(db):
    db.declare("u")
    db("""CREATE FUNCTION guard(int) RETURNS boolean LANGUAGE sql SET lock_timeout = 0 AS $$
          SELECT pg_advisory_xact_lock_shared(42) WHERE current_setting('test.slow', true) = 'on';
          SELECT false $$""")
    db.declare(unless="guard(id)")
    db.configure(poll_every="1 s")
    first = db.supervise(dsn=db.session(options="-c test.slow=on").dsn).asleep()
    follower, pid = db.supervise(role="following"), leader(db)
    db("SELECT pg_advisory_lock(42)")
    add(db, "t")
    blocked_on_main(db)
    add(db, "u")
    blocked_aside(db)
    db("SELECT pgttl._set_gate(2, 9223372036854775807)")  # as before a look that a write caused
    add(db, "t", key=2)
    assert stays(lambda: (leader(db), db.status().state), 8) == (pid, "ok")
    assert [entry["event"] for entry in follower.log()] == ["following"]
    assert first.log("reconnecting") == []


def test_a_stop_ends_the_side_step(db, guard):
    supervisor = db.supervise()
    blocked_aside(db)
    supervisor.process.terminate()
    assert supervisor.process.wait(15) == 0
    assert db.column(BLOCKED) == []


def test_losing_the_main_connection_ends_the_side_step(db, guard):
    supervisor = db.supervise()
    side = blocked_aside(db)
    db("SELECT pg_terminate_backend(pgttl._leader())")
    supervisor.wait_for("reconnecting")
    assert side not in db.column(BLOCKED)


def test_giving_up_the_lead_ends_the_side_step(db, guard):
    worse, better = sorted("ab", key=lambda node: rank(node, label(db.dsn)))
    db.supervise("--node", worse)
    side = blocked_aside(db)
    db.supervise("--node", better)
    assert side not in db.column(BLOCKED)


def test_a_side_step_that_outlives_the_lead_writes_no_gate(db, guard):
    db(f"UPDATE t SET expires_at = {FUTURE}")
    supervisor = db.supervise()
    side = blocked_aside(db)
    supervisor.freeze()
    db("SELECT pg_terminate_backend(pgttl._leader(), 15000), pgttl._set_gate(1, 7)")
    guard.open()
    wait_for(lambda: db.count(f"pg_stat_activity WHERE pid = {side} AND state = 'active'") == 0)
    assert db.one("SELECT pgttl._set_gate(1, NULL)") == 7


def test_losing_the_side_connection_loses_no_row(db, guard):
    supervisor = db.supervise()
    db("SELECT pg_terminate_backend(%s)", blocked_aside(db))
    supervisor.wait_for("leading", 2)
    guard.open()
    emptied(db, "t")


def test_without_a_second_connection_it_goes_on_with_one(db, guard):
    driver, admin = db.role("driver", "driver"), db.superuser()
    driver.conn.close()
    admin(f'ALTER ROLE "{driver.user}" CONNECTION LIMIT 1')
    supervisor = db.supervise(dsn=driver.dsn)
    assert "too many connections" in supervisor.wait_for("no second connection")["reason"]
    assert stays(lambda: step_in_flight(admin))
    guard.open()
    emptied(db, "t")
    emptied(db, "u")
    assert len(supervisor.log("leading")) == 1


def test_a_slow_policy_falls_back_to_the_main_connection(db):
    guard = Guard(db)
    driver, admin = db.role("driver", "driver"), db.superuser()
    driver.conn.close()
    admin(f'ALTER ROLE "{driver.user}" CONNECTION LIMIT 1')
    add(db, "t")
    supervisor = db.supervise(dsn=driver.dsn)
    wait_for(lambda: step_in_flight(admin))
    stays(lambda: step_in_flight(admin), 1.1)
    guard.open()
    emptied(db, "t")
    assert len(supervisor.log("no second connection")) == 1


def test_with_an_origin_every_step_stays_on_the_tagged_connection(db, guard):
    functions = ("oid", "create", "session_setup", "session_reset")
    names = ", ".join(f"pg_replication_origin_{name}" for name in functions)
    db.superuser()(f"GRANT EXECUTE ON FUNCTION {names} TO app")
    supervisor = db.supervise("--origin")
    blocked_on_main(db)
    assert len(stays(lambda: [row[:2] for row in supervisor.last_statement()], 2.5)) == 1
