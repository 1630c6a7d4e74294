"""Clocks, connection settings, encodings and replication change no result, and stop no work."""

import os
from datetime import timedelta
from decimal import Decimal
from pathlib import Path

import psycopg
import pytest

from pgttl import Consumer
from tests.conftest import install
from tests.drivers.test_monitoring import Listener
from tests.support.db import FUTURE, PAST, ROOT, cli, need, refused, stays, wait_for


@pytest.mark.slow
@pytest.mark.parametrize("driver", ["supervisor", "new supervisor", "run", "settle"])
def test_no_time_from_a_clock_that_was_ahead_stops_work(own_server, monkeypatch, stack, driver):
    library = next(Path("/usr/lib").glob("*/faketime/libfaketime.so.1"), None)
    need(library, "libfaketime")
    db = own_server()
    (offset := db.server.folder / "clock").write_text("+30d")
    db.server.stop()
    with monkeypatch.context() as patch:
        patch.setenv("LD_PRELOAD", str(library))
        patch.setenv("FAKETIME_TIMESTAMP_FILE", str(offset))
        patch.setenv("FAKETIME_NO_CACHE", "1")
        patch.setenv("FAKETIME_DONT_FAKE_MONOTONIC", "1")
        db.server.start()
    db = db.session()
    db("CREATE TABLE t (id int PRIMARY KEY, expires_at timestamptz); CREATE TABLE u (LIKE t)")
    db("INSERT INTO t VALUES (1, '2020-01-01'), (2, '2020-01-01'); INSERT INTO u TABLE t LIMIT 1")
    db("CREATE TABLE child (id int REFERENCES t); INSERT INTO child VALUES (2)")
    db.declare()
    db.declare("u")
    db("SELECT pgttl.subscribe('s', 't', true), pgttl.pause('u', '2 s')")
    db("SELECT pgttl._note_driver('pg_cron', '150 s')")
    supervisor = db.supervise()
    wait_for(lambda: db.status().failing_rows == 1)
    ahead = db.one("SELECT now()")
    if driver != "supervisor":
        supervisor.kill()
    db("SELECT pgttl.pause('u', '2 s')")
    (offset.parent / "next").write_text("+0")
    os.replace(offset.parent / "next", offset)
    assert ahead - db.one("SELECT now()") > timedelta(29)

    db("DELETE FROM child; INSERT INTO t VALUES (3, '2020-01-01')")
    if driver == "new supervisor":
        db.supervise()
    drive = {"run": db.run, "settle": lambda: db.settle() + db.settle("u")}.get(driver, int)
    wait_for(lambda: (drive(), db.ids(), db.ids("u"))[1:] == ([], []))
    assert db.one("SELECT pgttl.next_event('s') <= clock_timestamp()")
    assert db.count("pgttl.claim('s')") == 3
    assert db.status().driver == ("supervisor" if "supervisor" in driver else None)


ODD = {
    "standard_conforming_strings": "off", "escape_string_warning": "off", "array_nulls": "off",
    "transform_null_equals": "on", "quote_all_identifiers": "on", "extra_float_digits": "-15",
    "DateStyle": "ISO,DMY", "IntervalStyle": "sql_standard", "TimeZone": "Pacific/Chatham",
    "bytea_output": "escape", "timezone_abbreviations": "India", "search_path": "pg_temp",
    "default_text_search_config": "simple", "plpgsql.extra_errors": "all", "enable_tidscan": "off",
    "default_transaction_isolation": "serializable", "row_security": "off",
}  # fmt: skip
ODD_OPTIONS = " ".join(f"-c {name}={setting}" for name, setting in ODD.items())


@pytest.mark.parametrize("driver", ["supervisor", "run"])
def test_no_setting_of_a_connection_changes_a_result(bare, driver):
    odd = bare.session(options=ODD_OPTIONS)
    install(odd.dsn)
    bare("CREATE TABLE t (id float8 PRIMARY KEY, at text, blob bytea, note text DEFAULT 'holds')")
    bare.declare("t", "at", capture=["blob"], unless="id < 0 AND to_tsvector(note) @@ 'hold'")
    window = bare.one(f"SELECT to_char({PAST}, 'HH24:MI') || '–' || to_char({FUTURE}, 'HH24:MI')")  # noqa: RUF001
    odd("SELECT pgttl.configure('t', 'run_window', %s)", window)
    if driver == "supervisor":
        bare.supervise(dsn=odd.dsn).asleep()
    odd("INSERT INTO public.t VALUES (0.1234, '20200101T000000Z', 'a'), (-1, '2020-01-01', NULL)")
    if driver == "run":
        assert odd.run() == 1
    wait_for(lambda: bare.ids() == [-1])
    assert bare.rows("SELECT key, data FROM pgttl.audit") == [({"id": 0.1234}, {"blob": "\\x61"})]
    assert odd.one("SELECT state, last_error FROM pgttl.status") == ("ok", None)
    assert set(odd.findings()) <= {"no_driver"}
    fingerprint = "SELECT pgttl.fingerprint('public.t')"
    assert odd.one(fingerprint) == bare.one(fingerprint)


def test_nothing_settles_in_a_session_that_skips_foreign_keys_and_events(db):
    db.table(due=1)
    db.declare()
    replica = db.session("postgres", options="-c session_replication_role=replica -c role=app")
    for call in ("settle('t')", """expire_if_due('t', '{"id": 1}')"""):
        with refused("session_replication_role is replica"):
            replica(f"SELECT pgttl.{call}")
    assert (replica.run(), db.ids(), db.status().state) == (0, [1], "failing")
    assert "session_replication_role" in db.status().last_error


def test_the_sources_are_ascii_so_that_any_encoding_holds_them():
    assert [path for path in (ROOT / "sql").rglob("*.sql") if not path.read_text().isascii()] == []


@pytest.mark.parametrize(("encoding", "name"), [("LATIN1", "café"), ("EUC_JP", "期限")])
def test_a_database_in_another_encoding(bare, encoding, name):
    bare(f"CREATE DATABASE {bare.name}_x ENCODING '{encoding}' TEMPLATE template0")
    db = bare.session(dbname=f"{bare.name}_x", client_encoding="utf8")
    install(db.dsn)
    db(f"CREATE TABLE {name} (id text PRIMARY KEY, {name} timestamptz)")
    db.declare(name, name, unless=f"id <> '{name}'")
    db("SELECT pgttl.subscribe('s', emit_deletes => true)")
    db.supervise()
    db(f"INSERT INTO {name} VALUES ('{name}', {PAST})")
    events = []
    wait_for(Consumer(db.dsn, "s", events.append).drain)
    assert (events[0].policy, events[0].key) == (name, {"id": name})


def test_a_consumer_loses_no_digit(db):
    db("CREATE TABLE t (id numeric PRIMARY KEY, expires_at timestamptz, big numeric, small float8)")
    db(f"INSERT INTO t VALUES (0.10, {PAST}, 12345678901234567.89, 0.1)")
    db.declare(capture=["big", "small"])
    db("SELECT pgttl.subscribe('s', emit_deletes => true)")
    db.run()
    events = []
    Consumer(db.dsn, "s", events.append).drain()
    assert repr(events[0].key["id"]) == "Decimal('0.10')"
    assert events[0].data == {"big": Decimal("12345678901234567.89"), "small": 0.1}


@pytest.mark.slow
def test_of_several_hosts_the_primary_is_found_and_without_one_health_says_so(own_server):
    primary = own_server()
    primary.table(due=1)
    primary.declare()
    standby = own_server(standby_of=primary.server)
    ports = f"{standby.server.port},{primary.server.port}"
    dsn = f"{primary.dsn} host=127.0.0.1,127.0.0.1 port={ports}"
    listener = Listener(primary, dsn=dsn)
    wait_for(lambda: primary.ids() == [])
    assert cli("pause", "--dsn", dsn).returncode == 0
    primary.server.stop()
    wait_for(lambda: "none of the hosts is a primary" in listener.ask("/healthz")[1])
    assert listener.ask("/healthz")[0] == 503
    standby.server.tool("pg_ctl", "promote", "-w", "-D", standby.server.data)
    wait_for(lambda: listener.ask("/healthz")[0] == 200)


def test_prepare_transaction_is_refused_only_after_an_event_was_queued(own_server):
    db = own_server({"max_prepared_transactions": 2})
    db.table(due=2)
    db.declare()
    script = """BEGIN; SELECT pgttl.expire_if_due('t', '{{"id": {}}}'); PREPARE TRANSACTION 'x'"""
    db(script.format(1))
    db("COMMIT PREPARED 'x'")
    db("SELECT pgttl.subscribe('s', emit_deletes => true)")
    with pytest.raises(psycopg.errors.FeatureNotSupported, match="NOTIFY"):
        db(script.format(2))
    assert (db.ids(), db.audited()) == ([2], [1])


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
    assert (source.findings()["published"].severity, source.run()) == ("info", 1)
    assert stays(replica.ids) == [1]

    install(replica.dsn)
    wait_for(lambda: replica.ids() == [], 30)
    subscriber("ALTER SUBSCRIPTION s SET PUBLICATION application")
    source(f"INSERT INTO t VALUES (2, {FUTURE})")
    wait_for(lambda: replica.ids() == [2], 30)
    assert replica.count("pgttl.policies") == 0
