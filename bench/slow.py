"""One policy's trouble is its own: the lag of a deadline beside a policy that keeps overrunning."""

import time
from collections.abc import Iterator
from functools import partial

from bench.bounds import LAST_LAG
from bench.lab import Lab, Result, Supervisor, expect, versus, wait_until
from pgttl._connection import Connection, value

_IN_GUARD = """EXISTS (SELECT FROM pg_stat_activity
    WHERE datname = current_database() AND wait_event = 'PgSleep')"""
_SOUND = """CREATE TABLE t (id bigint PRIMARY KEY, expires_at timestamptz);
    CREATE INDEX ON t (expires_at);
    SELECT pgttl.create_policy('t', 'expires_at', after => '0');
    DO $$ BEGIN
        EXECUTE format('ALTER DATABASE %I SET statement_timeout = 2000', current_database());
    END $$"""
_SLOW = """; CREATE TABLE slow (LIKE t);
    CREATE FUNCTION guard(bigint) RETURNS boolean LANGUAGE sql
        AS 'SELECT pg_sleep(60); SELECT false';
    SELECT pgttl.create_policy('slow', 'expires_at', after => '0', unless => 'guard(id)');
    INSERT INTO slow VALUES (1, now())"""


def _lag(conn: Connection) -> float:
    time.sleep(0.3)  # past min_interval
    query = "INSERT INTO t VALUES (1, now() + interval '0.3 s') RETURNING expires_at"
    deadline = value(conn, query)
    wait_until(conn, "NOT EXISTS (SELECT FROM t)")
    return float(value(conn, LAST_LAG, deadline))


def _lag_during_a_retry(conn: Connection) -> float:
    """The back-off is ended, so that the deadline falls while the guard runs again."""
    wait_until(conn, "EXISTS (SELECT FROM pgttl._health WHERE overran AND retry_at > now())")
    wait_until(conn, f"NOT {_IN_GUARD}")
    conn.execute("SELECT pgttl.wake('slow')")
    wait_until(conn, _IN_GUARD)
    return _lag(conn)


def slow(lab: Lab) -> Iterator[Result]:
    with (
        lab.database(_SOUND + _SLOW) as beside,
        lab.database(_SOUND) as alone,
        Supervisor(beside),
        Supervisor(alone),
    ):
        peers = {"beside": partial(_lag_during_a_retry, beside), "alone": partial(_lag, alone)}
        lab.in_turn(peers, rounds=1)  # a session's first batch compiles its routines
        got = lab.in_turn(peers)
        expect(beside, "SELECT count(*) FROM slow", 1)
    work = "Lag beside a policy whose guard keeps overrunning"
    yield versus(work, got["beside"], "no such policy", got["alone"], "ms", at_most=3)
