"""A writer's notification says where its row is, and says nothing of other writes."""

import pytest

from tests.support.db import FUTURE, PAST

LARGEST = 2**63 - 1
ANYWHERE = [()]


class Leader:
    """Holds the lead and does nothing, so that the gate stays where the test puts it."""

    def __init__(self, db, gate=LARGEST):
        self.db, self.session = db, db.session()
        self.session("LISTEN pgttl; SELECT pg_advisory_lock(pgttl._lock_class('leader'), 0)")
        self.arm(gate)

    def arm(self, gate):
        self.session("SELECT pgttl._set_gate(1, %s)", gate)

    def hears(self, write, writer=None):
        """The range in each notification."""
        self._payloads()
        (writer or self.db)(write)
        return [tuple(map(int, text.split()[2:])) for text in self._payloads()]

    def _payloads(self):
        self.db("NOTIFY pgttl, 'end'")
        payloads = []
        while "end" not in payloads:
            heard = self.session.conn.notifies(timeout=5, stop_after=1)
            payloads += [notification.payload for notification in heard]
        return [text for text in payloads if text.split()[:2] == ["write", "1"]]


def second(number):
    return f"timestamptz '2000-01-01Z' + {number} * interval '1 s'"


@pytest.fixture
def scoped(db):
    db.table(extra=", status varchar(10) DEFAULT 'open', note text")
    db.declare(only_when="status = 'open'")
    return Leader(db)


TOKYO, SECONDS, NANOS = {"time_zone": "Asia/Tokyo"}, {"epoch_unit": "s"}, {"epoch_unit": "ns"}


@pytest.mark.parametrize(
    ("kind", "arguments", "written", "low", "high"),
    [
        ("timestamptz", {"after": "1 month"}, "2000-01-01 00:00:01.000001Z", 1000001, 1000001),
        ("timestamptz", {}, "0001-01-01Z", -63082281600000000, -63082281600000000),
        ("timestamptz", {}, "-infinity", -(2**63), -(2**63)),
        ("timestamp", TOKYO, "1999-12-31 23:59:59", -1000000, -1000000),
        ("date", TOKYO, "1999-12-30", -2, -2),
        ("date", TOKYO, "-infinity", -(2**63), -(2**63)),
        ("text", {}, "2000-01-01T01:00:02+01:00", 2000000, 2000000),
        ("int", SECONDS, "1000000001", 1000000001, 1000000001),
        ("bigint", NANOS, "1000000000000000001", 10**18 + 1, 10**18 + 1),
        ("numeric", SECONDS, "1000000000.5", 10**9, 10**9 + 1),
        ("real", SECONDS, "1073741952", 2**30 + 128, 2**30 + 128),
        ("float8", NANOS, str(2**60 + 256), 2**60 + 256, 2**60 + 256),
    ],
)
def test_a_lapsed_row_is_announced_at_its_deadline(db, kind, arguments, written, low, high):
    db(f"CREATE TABLE t (expires_at {kind})")
    db.declare(**arguments)
    leader = Leader(db, gate=low + 1)
    db("SET TimeZone = 'America/Denver'")
    assert leader.hears(f"INSERT INTO t VALUES ('{written}'), (NULL)") == [(low, high)]


@pytest.mark.parametrize(
    ("kind", "arguments", "written"),
    [
        ("timestamptz", {"after": "2 days"}, "now() - interval '1 day' + n * interval '1 s'"),
        ("timestamp", TOKYO, "now() + n * interval '1 day'"),
        ("date", TOKYO, "current_date + 1 + n"),
        ("bigint", NANOS, "4e18 + n"),
        ("float8", SECONDS, "4e9 + n"),
    ],
)
def test_rows_that_have_not_lapsed_share_one_range_from_now(db, kind, arguments, written):
    db(f"CREATE TABLE t (expires_at {kind})")
    db.declare(**arguments)
    leader, now = Leader(db), "SELECT pgttl._gate_value(p, now()) FROM pgttl._policies p"
    before = db.one(now)
    ((low, high),) = leader.hears(f"INSERT INTO t SELECT {written} FROM generate_series(1, 50) n")
    assert before - 1 <= low <= db.one(now) + 1
    assert high == LARGEST


def test_a_row_that_lapsed_during_its_transaction_has_a_tight_range(scoped):
    ((low, high),) = scoped.hears("INSERT INTO t SELECT 1, clock_timestamp() FROM pg_sleep(0.01)")
    assert low == high


def test_only_a_row_that_arrives_in_scope_is_announced(scoped):
    assert scoped.hears(f"INSERT INTO t VALUES (1, {second(1)}, 'done')") == []
    assert scoped.hears(f"UPDATE t SET expires_at = {second(2)}") == []
    assert scoped.hears("UPDATE t SET status = 'open'") == [(2000000, 2000000)]
    assert scoped.hears("UPDATE t SET note = 'x'") == []
    assert scoped.hears(f"UPDATE t SET expires_at = {second(3)}") == [(3000000, 3000000)]
    assert scoped.hears("UPDATE t SET status = NULL") == []
    assert scoped.hears("UPDATE t SET status = 'open'") == [(3000000, 3000000)]


def test_silent_rows_do_not_add_up_over_a_transaction(scoped):
    scoped.db(f"INSERT INTO t SELECT generate_series(1, 60), {PAST}, 'done'")
    assert scoped.hears("UPDATE t SET note = 'x';" * 5) == []


def test_one_early_row_in_a_load_keeps_its_range(scoped):
    scoped.arm(10**7)
    load = f"""INSERT INTO t SELECT n, CASE n WHEN 5 THEN {second(1)} ELSE {FUTURE} END
        FROM generate_series(1, 1000) n"""
    assert scoped.hears(load) == [(1000000, 1000000)]


@pytest.mark.parametrize("rows", [99, 100, 101, 102, 1000])
def test_the_last_row_is_covered_however_many_early_rows_come_before_it(scoped, rows):
    heard = scoped.hears(f"""INSERT INTO t SELECT n, {second("n")},
        CASE n WHEN {rows} THEN 'open' END FROM generate_series(1, {rows}) n""")
    assert heard == ([(99000000, 99000000)] if rows < 100 else ANYWHERE)


def test_a_long_transaction_says_anywhere_once_and_the_next_starts_afresh(scoped):
    heard = scoped.hears(";".join(f"INSERT INTO t VALUES ({n}, {second(n)})" for n in range(150)))
    assert heard == [(n * 10**6, n * 10**6) for n in range(99)] + ANYWHERE
    assert scoped.hears(f"INSERT INTO t VALUES (-1, {second(0)})") == [(0, 0)]


def test_a_load_calls_the_trigger_function_a_bounded_number_of_times(scoped):
    load = f"INSERT INTO t SELECT generate_series(1, 5000), {FUTURE}"
    (plan,) = scoped.db.one(f"EXPLAIN (ANALYZE, FORMAT json) {load}")
    assert [trigger["Calls"] for trigger in plan["Triggers"]] == [100]


def test_a_load_that_is_rolled_back_silences_no_later_row(scoped):
    assert scoped.hears(f"""BEGIN; SAVEPOINT s;
        INSERT INTO t SELECT generate_series(1, 500), {PAST}; ROLLBACK TO s;
        INSERT INTO t VALUES (1, {second(0)}); COMMIT""") == [(0, 0)]


def test_a_silent_writer_holds_the_gate(scoped):
    scoped.arm(None)
    with scoped.db.conn.transaction():
        scoped.db(f"INSERT INTO t VALUES (1, {PAST})")
        assert scoped.session.one("SELECT pgttl._gate_readers(p) FROM pgttl._policies p")


@pytest.mark.parametrize(
    "damage",
    [
        "ALTER TABLE t RENAME status TO other",
        "ALTER TABLE t RENAME expires_at TO other",
        "ALTER TABLE t DROP status",
        "ALTER TABLE t ALTER status DROP DEFAULT, ALTER status TYPE int USING 1",
        "REVOKE ALL ON SCHEMA pgttl FROM PUBLIC",
        "REVOKE ALL ON ALL FUNCTIONS IN SCHEMA pgttl, pgttl_owner_1 FROM PUBLIC",
    ],
)
def test_after_any_damage_a_write_passes_and_says_anywhere(scoped, damage):
    db, writer = scoped.db, scoped.db.role("writer")
    db(f"GRANT INSERT ON t TO {writer.user}")
    assert scoped.hears(f"INSERT INTO t VALUES (1, {second(0)})", writer) == [(0, 0)]
    db(damage)
    assert scoped.hears(f"INSERT INTO t VALUES (2, {PAST}), (3, {PAST})", writer) == ANYWHERE


def test_a_writer_needs_no_right_on_the_sieve(scoped):
    db, writer = scoped.db, scoped.db.role("writer")
    sieve = db.one(r"SELECT oid::regtype::text FROM pg_type WHERE typname LIKE 'wake\_%'")
    db(f"GRANT INSERT ON t TO {writer.user}; REVOKE ALL ON TYPE {sieve} FROM PUBLIC")
    assert scoped.hears(f"INSERT INTO t VALUES (1, {second(0)})", writer) == [(0, 0)]


@pytest.mark.parametrize(
    ("column", "scope", "setting"),
    [
        ("text DEFAULT 'a\\b'", "v = 'a\\b'", "standard_conforming_strings = off"),
        ("interval DEFAULT '-1 day'", "v = '-1 year 359 days'", "IntervalStyle = sql_standard"),
        ("text[] DEFAULT '{a,NULL}'", "v = '{a,NULL}'", "array_nulls = off"),
        ("date DEFAULT '2001-02-03'", "v = '2001-02-03'", "DateStyle = 'SQL, DMY'"),
    ],
)
def test_a_writers_settings_do_not_change_the_scope(db, column, scope, setting):
    db.table(extra=f", v {column}")
    db.declare(only_when=scope)
    writer = db.session()
    writer(f"SET {setting}")
    assert Leader(db).hears(f"INSERT INTO t VALUES (1, {second(0)})", writer) == [(0, 0)]
