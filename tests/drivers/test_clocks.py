"""A clock that is put back stops no work."""

import os
from datetime import timedelta
from pathlib import Path

import pytest

from tests.support.machine import need
from tests.support.waiting import wait_for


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
