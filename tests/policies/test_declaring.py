"""create_policy refuses slips, each with its fix, and repeats safely."""

import pytest

from tests.support.db import FUTURE, PAST, refused

UPDATE = {"action": "update", "only_when": "status = 'open'"}


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ({"deadline": "expiresat"}, "deadline does not compile"),
        ({"deadline": None}, "no deadline"),
        ({"deadline": "now()"}, "deadline does not compile.*IMMUTABLE"),
        ({"deadline": "expires_at + interval '1 day'"}, "deadline does not compile.*IMMUTABLE"),
        ({"deadline": "timestamptz '2020-01-01'"}, "names no column"),
        ({"deadline": "'expires_at'"}, "names no column"),
        ({"deadline": "expires_at, id"}, "deadline does not compile"),
        ({"deadline": "doc -> 'at'"}, "type is jsonb, which is not a time"),
        ({"deadline": "id"}, "needs an epoch_unit"),
        ({"deadline": "id", "epoch_unit": "days"}, "epoch_unit cannot be 'days'"),
        ({"epoch_unit": "s"}, "takes no epoch_unit"),
        ({"deadline": "status", "time_zone": "+02"}, "not the name of a time zone"),
        ({"deadline": "status", "time_zone": "CET"}, "not the name of a time zone"),
        ({"after": "1 month -1 day"}, "negative field"),
        ({"after": "-1 us"}, "negative field"),
        ({"after": "6000 years"}, "longer than 5,000 years"),
        ({"only_when": "id = 1) OR (true"}, "only_when does not compile"),
        ({"only_when": "true] IS NULL OR ARRAY[true"}, "only_when does not compile"),
        ({"only_when": "true) IS NULL; DELETE FROM t; SELECT (1"}, "only_when does not compile"),
        ({"only_when": "true]; DELETE FROM t; SELECT ARRAY[1"}, "only_when does not compile"),
        ({"only_when": "true /*"}, "only_when does not compile"),
        ({"only_when": "true, true"}, "must be one condition"),
        ({"only_when": "status"}, "must be one condition"),
        ({"only_when": ""}, "only_when does not compile"),
        ({"only_when": "expires_at < now()"}, "only_when does not compile.*IMMUTABLE"),
        ({"only_when": "id IN (SELECT 1)"}, "only_when does not compile.*subquery"),
        ({"only_when": "t IS NOT NULL"}, "whole row"),
        ({"unless": "false) AND (true"}, "unless does not compile"),
        ({"unless": "count(*) > 0"}, "unless does not compile"),
        ({"unless": "id = $1"}, "unless does not compile"),
        ({"unless": "EXISTS (SELECT FROM mine)"}, "temporary table"),
        ({"changes": "status = 'x'"}, "changes is given, but the action is 'delete'"),
        ({"archive_to": "t"}, "archive_to is given"),
        ({"routine": "f"}, "routine is given"),
        ({"action": "update"}, "needs changes"),
        ({"action": "archive"}, "needs archive_to"),
        ({"action": "call", "routine": "nothing"}, "not a function that takes public.t"),
        ({"action": "call", "routine": "f(); DROP TABLE t"}, "not a function"),
        ({"action": "purge"}, "action cannot be 'purge'"),
        ({"action": None}, "action cannot be NULL"),
        (UPDATE | {"changes": "doc = to_jsonb(status)"}, "touch neither"),
        (UPDATE | {"changes": "status = 'x' WHERE true --"}, "changes does not compile"),
        (UPDATE | {"changes": "status = 'x' FROM (SELECT) AS y"}, "changes does not compile"),
        (UPDATE | {"changes": "status = 'x'; UPDATE t SET id = -id"}, "changes does not compile"),
        ({"capture": ["nope"]}, "capture names 'nope'"),
        ({"name": ""}, "1 to 200 bytes"),
        ({"name": "n" * 201}, "1 to 200 bytes"),
        ({"only_when": "true AND " * 1000 + "true"}, "longer than 8,192 bytes"),
        ({"only_when": "id = 1", "replace": True}, "needs a name"),
    ],
    ids=lambda item: str(item)[:50],
)
def test_a_slip_is_refused_and_changes_nothing(db, arguments, problem):
    db.table(due=2, extra=", status text, doc jsonb")
    db("CREATE TEMP TABLE mine ()")
    with refused(problem):
        db.declare(**arguments)
    assert db.ids() == [1, 2]
    assert db.count("pgttl.policies") == 0


def test_an_or_or_a_comment_cannot_widen_the_rule(db):
    db.table(due=3, later=2)
    db.declare(only_when="t.id = 1 OR id IN (2, 4) -- note", unless="id = 2 OR id = 5 -- note")
    assert db.run() == 1
    assert db.ids() == [2, 3, 4, 5]


@pytest.mark.parametrize(
    ("column", "arguments"),
    [
        ("timestamptz DEFAULT now()", {}),
        ("timestamptz DEFAULT CURRENT_TIMESTAMP", {}),
        ("timestamptz DEFAULT clock_timestamp()", {}),
        ("stamped", {}),
        ("timestamp DEFAULT timezone('UTC', now())", {"time_zone": "UTC"}),
        ("date DEFAULT CURRENT_DATE", {"time_zone": "UTC"}),
        ("bigint DEFAULT extract(epoch FROM now())", {"epoch_unit": "s"}),
    ],
)
def test_a_creation_time_without_after_is_refused(db, column, arguments):
    db(f"CREATE DOMAIN stamped AS timestamptz DEFAULT now(); CREATE TABLE t (created_at {column})")
    with refused("defaults to the current time", hint="after => '90 days'"):
        db.declare("t", "created_at", after=None, **arguments)
    assert db.declare("t", "created_at", after=None, paused=True, **arguments) == "t"
    assert db.declare("t", "created_at", after="0", name="meant", **arguments) == "meant"


def test_a_default_in_the_future_needs_no_after(db):
    db.table(extra="DEFAULT now() + interval '1 day'")
    assert db.one("SELECT pgttl.create_policy('t', 'expires_at')") == "t"


@pytest.mark.parametrize(("due", "later", "accepted"), [(100, 0, 1), (101, 0, 0), (101, 1, 1)])
def test_over_100_rows_that_are_all_due_need_after(db, due, later, accepted):
    db.table(due, later)
    if not accepted:
        with refused("every row of public.t in scope is due", hint="paused => true"):
            db.declare(after=None)
    else:
        db.declare(after=None)
    assert db.count("pgttl.policies") == accepted


def test_the_same_definition_again_writes_nothing(db):
    db.table(later=1, extra=", status text")
    db.declare(only_when="status = 'a'", after=None)
    db(f"INSERT INTO t SELECT n, {PAST}, 'a' FROM generate_series(2, 200) n")
    query = "SELECT xmin::text FROM pgttl._policies UNION ALL SELECT xmin::text FROM pg_trigger"
    before = db.column(query)
    db.declare(only_when="(status='a')", after=None)
    assert db.column(query) == before


def test_another_definition_needs_replace_and_the_same_table(db):
    db.table()
    db("CREATE TABLE u (expires_at timestamptz)")
    db.declare(after="1 month")
    with refused("exists, with another after", hint="replace => true"):
        db.declare(after="30 days")
    with refused("is on another table, public.t"):
        db.declare("u", name="t", replace=True)


def test_replace_keeps_the_settings_and_the_pause(db):
    db.table(due=1)
    db.declare(after="1 day", paused=True)
    db.configure(batch_size=7)
    db.declare(replace=True)
    assert db.run() == 0
    assert db.settle() == 0
    assert db.status().state == "paused"
    assert db.one("SELECT batch_size FROM pgttl.policies") == 7
    db("SELECT pgttl.resume('t')")
    assert db.run() == 1


def test_two_sessions_can_declare_the_same_policy_at_once(db):
    db.table()
    other = db.session()
    with db.conn.transaction():
        db.declare()
        second = db.in_background(other.declare)
        db.wait_until_blocked(other)
    assert second.result() == "t"
    assert db.count("pgttl.policies") == 1


def test_declaring_does_not_queue_writers_behind_an_open_transaction(db):
    db.table()
    long, declarer = db.session(), db.session()
    with long.conn.transaction():
        long(f"INSERT INTO t VALUES (1, {FUTURE})")
        declared = db.in_background(declarer.declare)
        db.wait_until_blocked(declarer)
        db(f"SET lock_timeout = '5 s'; INSERT INTO t VALUES (2, {FUTURE})")
    assert declared.result() == "t"


def test_an_unknown_policy_is_an_error_unless_missing_ok(db):
    for call in ("drop_policy", "settle", "pause", "wake", "preview", "explain", "next_deadline"):
        with refused("there is no policy 'nope'"):
            db(f"SELECT pgttl.{call}('nope')")
    db("SELECT pgttl.drop_policy('nope', missing_ok => true)")


def test_the_declarers_search_path_stays_with_the_policy(db):
    db.table(due=2)
    db(
        "CREATE SCHEMA legal; CREATE TABLE legal.holds AS SELECT 1 AS id;"
        " CREATE TABLE holds (id int)"
    )
    db("SET search_path = legal, public")
    db.declare(unless="t.id IN (SELECT id FROM holds)")
    driver = db.session()
    driver("CREATE TEMP TABLE holds (id int)")
    assert driver.run() == 1
    assert db.ids() == [1]


def test_prepared_transactions_make_poll_the_default(own_server):
    db = own_server({"max_prepared_transactions": 2})
    db.table()
    db.declare()
    assert "PREPARE TRANSACTION" in db.notices[0]
    assert db.one("SELECT wake, poll_every::text FROM pgttl.policies") == ("poll", "00:05:00")
    db.supervise().asleep()
    db(f"BEGIN; INSERT INTO t VALUES (1, {PAST}); PREPARE TRANSACTION 'x'")
    db("COMMIT PREPARED 'x'")
    assert db.run() == 1
