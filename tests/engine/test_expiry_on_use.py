"""expire_if_due with nothing to do: it is cheap, and keeps every promise of the long way."""

import psycopg
import pytest

from tests.support.db import FUTURE, PAST, refused
from tests.support.odd_settings import ODD_OPTIONS
from tests.support.waiting import wait_for

HELD = "EXISTS (SELECT FROM holds WHERE holds.id = t.id)"


def expire(session, key):
    return session.one("SELECT pgttl.expire_if_due('t', jsonb_build_object('id', %s::int))", key)


@pytest.fixture(params=["declarer", "user"])
def connect(db, request):
    """Opens a session of the role that declares, or of one that must go through the runner."""
    if request.param == "declarer":
        return db.session
    user = db.role("user", "user").user
    db(f"ALTER DEFAULT PRIVILEGES IN SCHEMA public GRANT ALL ON TABLES TO {user}")
    return lambda **options: db.session(user, **options)


def counted(session, function, name, action):
    query = f"SELECT coalesce(pg_stat_get_xact_{function}({name}), 0)"
    with session.conn.transaction():
        before = session.one(query)
        return action(), session.one(query) - before


def test_only_a_row_whose_time_has_come_opens_the_policy(db, connect):
    db.table(due=3, later=1)
    db("CREATE TABLE holds AS SELECT 2 AS id")
    db.declare(only_when="id <> 3", unless=HELD)
    db.superuser()(f"ALTER DATABASE {db.name} SET track_functions = pl")
    caller = connect()

    def calls(routine, key):
        name = f"'pgttl.{routine}'::regproc"
        return counted(caller, "function_calls", name, lambda: expire(caller, key))

    assert [calls("_open", key) for key in range(1, 6)] == [
        ("settled", 1), ("held", 1), ("out_of_scope", 0), ("not_due", 0), ("missing", 0),
    ]  # fmt: skip
    assert calls("_glance", 2) == ("held", 1)
    assert calls("_may_request", 2) == ("held", 1)
    assert (db.ids(), db.audited()) == ([2, 3, 4], [1])


def test_the_declarer_writes_no_request_and_for_a_missing_row_nothing_at_all(db):
    db.table(later=1)
    db.declare()
    requests = "'pgttl._requests'::regclass"
    assert counted(db, "tuples_inserted", requests, lambda: expire(db, 1)) == ("not_due", 0)
    with db.conn.transaction():
        assert expire(db, 2) == "missing"
        assert db.one("SELECT pg_current_xact_id_if_assigned()") is None


@pytest.mark.parametrize("action", [{}, {"action": "update", "changes": "expires_at = NULL"}])
def test_a_row_that_is_not_due_stays_locked_as_its_change_would_lock_it(db, connect, action):
    db.table(later=1)
    db.declare(**action)
    caller = connect()
    with caller.conn.transaction():
        assert expire(caller, 1) == "not_due"
        assert db.count("(SELECT FROM t FOR SHARE SKIP LOCKED) x") == 0
        assert db.count("(SELECT FROM t FOR KEY SHARE SKIP LOCKED) x") == bool(action)


@pytest.mark.parametrize(
    ("change", "verdict"),
    [
        ("SELECT FROM t FOR UPDATE", "not_due"),
        (f"UPDATE t SET expires_at = {PAST}", "settled"),
        ("DELETE FROM t", "missing"),
        (f"DELETE FROM t; INSERT INTO t VALUES (1, {FUTURE})", "not_due"),
        ("SELECT pgttl.create_policy('t', 'expires_at', after => '0', only_when => 'id > 1',"
         " name => 't', replace => true)", "out_of_scope"),
    ],
)  # fmt: skip
def test_it_waits_and_then_judges_what_was_committed(db, connect, change, verdict):
    db.table(later=1)
    db.declare()
    caller = connect()
    with db.conn.transaction():
        db(change)
        answer = db.in_background(lambda: expire(caller, 1))
        db.session().wait_until_blocked(caller)
    assert answer.result() == verdict


@pytest.mark.parametrize("lock", ["SELECT FROM t FOR UPDATE", "LOCK t IN SHARE MODE"])
def test_the_clock_is_read_after_the_wait(db, connect, lock):
    db.table(later=1)
    db.declare()
    caller, watcher = connect(), db.session()
    db("UPDATE t SET expires_at = clock_timestamp() + interval '0.5 s'")
    with db.conn.transaction():
        db(lock)
        answer = db.in_background(lambda: expire(caller, 1))
        watcher.wait_until_blocked(caller)
        wait_for(lambda: watcher.count("t WHERE expires_at < now()"))
    assert answer.result() == "settled"


FAULTS = {
    "dropped": ({}, "DROP TABLE t CASCADE; CREATE TABLE t (id int PRIMARY KEY)"),
    "renamed": ({}, "ALTER TABLE t RENAME expires_at TO was; ALTER TABLE t ADD expires_at date"),
    "keyless": ({}, "ALTER TABLE t DROP CONSTRAINT t_pkey"),
    "rule": ({}, "CREATE RULE r AS ON DELETE TO t DO INSTEAD NOTHING"),
    "row security": ({}, "ALTER TABLE t ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY"),
    "no right": ({}, "REVOKE DELETE ON t FROM {caller}"),
    "child": ({}, "CREATE TABLE child () INHERITS (t); INSERT INTO child TABLE t"),
    "runner": ({}, "DROP FUNCTION pgttl_owner_1.run_1"),
    "holds": ({"unless": HELD}, "ALTER TABLE holds RENAME TO was; CREATE TABLE holds (id int)"),
    "archive": ({"action": "archive", "archive_to": "kept"}, "ALTER TABLE kept DROP expires_at"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_raises_just_as_it_does_for_expire_now(db, connect, fault):
    arguments, damage = FAULTS[fault]
    db.table(later=1)
    db("CREATE TABLE holds (id int); CREATE TABLE kept (LIKE t)")
    db.declare(**arguments, wake="poll")
    caller = connect()
    assert expire(caller, 1) == "not_due"
    db(damage.format(caller=caller.conn.info.user))
    with refused(".") as long_way:
        caller("""SELECT pgttl.expire_now('t', '{"id": 1}', 'why')""")
    with refused(".") as caught:
        expire(caller, 1)
    assert caught.value.sqlstate == long_way.value.sqlstate
    assert caught.value.diag.message_primary == long_way.value.diag.message_primary


def test_a_deferred_key_that_names_two_rows_is_refused(db):
    db("CREATE TABLE t (id int PRIMARY KEY INITIALLY DEFERRED, expires_at timestamptz)")
    db.declare()
    db(f"BEGIN; INSERT INTO t VALUES (1, {FUTURE}), (1, {PAST})")
    with refused("matches 2 rows"):
        expire(db, 1)


@pytest.mark.parametrize("access", ["WRITE", "ONLY"])
def test_a_caller_without_the_right_gets_one_answer_for_every_key(db, access):
    db.table(due=1, later=1)
    db.declare()
    reader = db.role("reader", "user")
    db(f"GRANT SELECT ON t TO {reader.user}")
    reader(f"SET SESSION CHARACTERISTICS AS TRANSACTION READ {access}")
    for key in (1, 2, 3):
        with refused("may not expire rows under policy 't'", hint="level user"):
            expire(reader, key)
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        reader("""SELECT pgttl_owner_1.run_1('expire', '{"key": {"id": 2}, "glance": true}')""")
    assert reader.one("""SELECT pgttl._own_glance(1, '{"id": 2}')""") is None


def test_an_expression_cannot_go_back_to_the_role_that_logged_in(db):
    db.table(later=1)
    db("""CREATE FUNCTION who(int) RETURNS boolean LANGUAGE plpgsql IMMUTABLE AS $$ BEGIN
        IF session_user <> 'app' THEN PERFORM set_config('role', 'none', true); END IF;
        RETURN true; END $$""")
    db.declare(only_when="who(id)")
    member = db.role("member")
    db.superuser()(f"GRANT app TO {member.user}")
    for role in ("app", "NONE"):
        member(f"SET ROLE {role}")
        with pytest.raises(psycopg.Error, match="within security-definer function"):
            expire(member, 1)


def test_no_setting_of_the_caller_changes_a_verdict(db, connect):
    db("CREATE TABLE t (id timestamptz PRIMARY KEY, expires_at timestamptz)")
    db(f"INSERT INTO t VALUES ('2020-01-02 00:00+00', {FUTURE})")
    db.declare()
    odd = connect(options=ODD_OPTIONS.replace("serializable", r"read\ committed"))
    # The zone and the abbreviations are the caller's only if pgttl forgets to set its own.
    for key in ("2020-01-02 00:00", "20/01/02 00:00+00", "2020-01-02 02:00 IST"):
        query = "SELECT pgttl.expire_if_due('t', jsonb_build_object('id', %s::text))"
        assert odd.one(query, key) == "not_due", key
    assert odd.one("SHOW timezone_abbreviations") == "India"


@pytest.mark.parametrize(
    "key", ['{"a": 1, "bb": "x"}', '{"bb": "x", "a": 1}', '{"code": "it\'s"}'], ids=str
)
def test_any_unique_key_finds_the_row(db, key):
    db("""CREATE TABLE t (bb text, a int, code text NOT NULL UNIQUE, expires_at timestamptz,
        PRIMARY KEY (bb, a))""")
    db(f"INSERT INTO t VALUES ('x', 2, 'b', {PAST}), ('x', 1, 'it''s', {FUTURE})")
    db.declare()
    assert db.one("SELECT pgttl.expire_if_due('t', %s)", key) == "not_due"
