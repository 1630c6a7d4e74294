"""The settings of a connection change no result."""

import pytest

from tests.support.db import FUTURE, PAST, refused
from tests.support.installing import install
from tests.support.odd_settings import ODD_OPTIONS
from tests.support.waiting import wait_for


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
    assert replica.run() == 0
    assert db.ids() == [1]
    assert db.status().state == "failing"
    assert "session_replication_role" in db.status().last_error
