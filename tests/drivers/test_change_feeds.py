"""A change feed can tell expiry from users' deletes."""

import json
from pathlib import Path

import pytest

from tests.support.db import FUTURE, PAST
from tests.support.installing import install
from tests.support.machine import need
from tests.support.processes import cli
from tests.support.waiting import stays, wait_for

ORIGIN = "pg_replication_origin_{}"
FUNCTIONS = ", ".join(map(ORIGIN.format, ("oid", "create", "session_setup", "session_reset")))


def test_triggers_see_the_origin_only_during_settlement(db):
    db.table(due=3, later=2)
    db.trigger(
        "AFTER DELETE", "RAISE NOTICE '%', current_setting('pgttl.origin', true); RETURN NULL;"
    )
    db.declare()
    with db.conn.transaction():
        db("""SELECT pgttl.expire_if_due('t', '{"id": 1}'); DELETE FROM t WHERE id = 4""")
        db("SELECT pgttl.settle('t'); DELETE FROM t")
    assert db.notices == ["ttl_expire", "", "ttl_expire", "ttl_expire", ""]


def slot(db, plugin):
    admin = db.superuser()
    library = Path(admin.one("SELECT setting FROM pg_config WHERE name = 'PKGLIBDIR'"))
    need(any(library.glob(f"{plugin}.*")), plugin)
    if admin.count("pg_settings WHERE name = 'output_plugin_libraries'"):
        admin(f"ALTER SYSTEM SET output_plugin_libraries = {plugin}")
        admin("SELECT pg_reload_conf()")
        wait_for(lambda: admin.one("SHOW output_plugin_libraries") == plugin)
    admin("SELECT pg_create_logical_replication_slot('feed', %s, true)", plugin)
    return lambda *options: admin.column(
        "SELECT data FROM pg_logical_slot_peek_changes('feed', NULL, NULL, VARIADIC %s)",
        list(options),
    )


@pytest.mark.slow
def test_each_batch_carries_a_message_and_can_be_dropped_by_origin(own_server):
    db = own_server()
    db.table(due=2, later=1)
    db.declare()
    feed = slot(db, "wal2json")
    standby = own_server(standby_of=db.server)
    done = cli("run", "--origin", "--dsn", db.dsn)
    assert done.returncode == 1
    assert "GRANT EXECUTE ON FUNCTION" in done.stderr
    assert db.count() == 3
    db.superuser()(f"GRANT EXECUTE ON FUNCTION {FUNCTIONS} TO app")
    db.supervise("--origin").wait_for("settled")
    db("DELETE FROM t")

    def read(*options):
        changes = feed("format-version", "1", "add-tables", "public.t", *options)
        return [c for c in (json.loads(change)["change"] for change in changes) if c]

    expiry, users = read()
    assert [change["kind"] for change in expiry] == ["delete", "delete", "message"]
    assert expiry[2]["prefix"] == "pgttl"
    assert expiry[2]["transactional"] is True
    assert (
        json.loads(expiry[2]["content"]).items()
        >= {"origin": "ttl_expire", "policy": "t", "rows": 2}.items()
    )
    assert [change["kind"] for change in users] == ["delete"]
    origin = db.one("SELECT pg_replication_origin_oid('ttl_expire')")
    assert read("filter-origins", str(origin)) == [users]
    wait_for(lambda: standby.count() == 0)


@pytest.mark.slow
def test_a_logical_replica_gets_the_deletes_and_its_own_policy_is_woken(own_server):
    source, replica = own_server(), own_server()
    for db in (source, replica):
        db.table()
    source.declare(only_when="id = 1")
    replica.declare(only_when="id = 2")
    source.superuser()(
        f"GRANT EXECUTE ON FUNCTION {FUNCTIONS} TO app; CREATE PUBLICATION p FOR TABLE t"
    )
    replica.supervise().asleep()
    link = source.superuser().dsn
    replica.superuser()(
        f"CREATE SUBSCRIPTION s CONNECTION '{link}' PUBLICATION p WITH (copy_data = off)"
    )
    source(f"INSERT INTO t SELECT generate_series(1, 3), {PAST}")
    wait_for(lambda: replica.ids() == [1, 3])
    assert cli("run", "--once", "--origin", "--dsn", source.dsn).returncode == 0
    wait_for(lambda: replica.ids() == [3])


@pytest.mark.slow
def test_a_subscriber_to_all_tables_is_warned_of_and_can_be_mended(own_server):
    source, replica = own_server(installed=False), own_server(installed=False)
    for db in (source, replica):
        db.table()
    source.superuser()("CREATE PUBLICATION everything FOR ALL TABLES")
    subscriber = replica.superuser()
    subscriber(
        f"CREATE SUBSCRIPTION s CONNECTION '{source.superuser().dsn}' PUBLICATION everything"
    )
    source(f"INSERT INTO t VALUES (1, {PAST})")
    wait_for(lambda: replica.ids() == [1])
    assert "warning: publication everything carries pgttl's own tables" in install(source.dsn)
    source.superuser()("CREATE PUBLICATION application FOR TABLE t")
    source.declare()
    assert source.findings()["published"].severity == "info"
    assert source.run() == 1
    assert stays(replica.ids) == [1]

    install(replica.dsn)
    wait_for(lambda: replica.ids() == [], 30)
    subscriber("ALTER SUBSCRIPTION s SET PUBLICATION application")
    source(f"INSERT INTO t VALUES (2, {FUTURE})")
    wait_for(lambda: replica.ids() == [2], 30)
    assert replica.count("pgttl.policies") == 0
