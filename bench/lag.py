"""How late rows are settled, up to the commit; and what waiting costs."""

import random
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack

from bench import backlog
from bench.lab import Lab, Result, Supervisor, percentile, versus, wait_until
from pgttl._connection import Connection, connect, value

_MIN_INTERVAL_MS = [100.0]
_SINCE = """SELECT max(query_start) FROM pg_stat_activity
    WHERE application_name = 'pgttl' AND pid <> ALL (%s)"""


def timers(name: str, *, policy: bool = True) -> str:
    script = f"""
        CREATE TABLE {name} (
            id serial PRIMARY KEY, expires_at timestamptz, status text DEFAULT 'open');
        CREATE INDEX ON {name} (expires_at) WHERE status = 'open';"""
    if policy:
        script += f"SELECT pgttl.create_policy('{name}', 'expires_at' {backlog.TRANSITION});"
    return script


def schedule(conn: Connection, name: str, offsets: list[float]) -> None:
    conn.execute(f"TRUNCATE {name}")
    conn.execute(
        f"INSERT INTO {name} (expires_at) SELECT now() + unnest(%s::float8[]) * interval '1 s'",
        [offsets],
    )


def lags(conn: Connection, name: str, where: str = "true") -> list[float]:
    time.sleep(
        float(value(conn, f"SELECT pgttl._seconds_until(max(expires_at)) FROM {name}")) + 0.1
    )
    wait_until(conn, f"bool_and(status = 'expired') FROM {name}")
    query = f"""
        SELECT array_agg(date_part('epoch', pg_xact_commit_timestamp(xmin) - expires_at) * 1000)
        FROM {name} WHERE {where}"""
    found: list[float] = value(conn, query)
    return found


def lone_offsets(seed: int, count: int) -> list[float]:
    dice = random.Random(seed)
    return [0.5 + 0.25 * n + dice.uniform(0, 0.1) for n in range(count)]


def _poll(dsn: str, stop: threading.Event) -> None:
    with connect(dsn) as conn:
        while not stop.wait(1 - time.time() % 1):
            conn.execute(
                "UPDATE polled SET status = 'expired' WHERE status = 'open' AND expires_at <= now()"
            )


def lone(lab: Lab) -> Iterator[Result]:
    got: dict[str, list[list[float]]] = {"timers": [], "polled": []}
    stop = threading.Event()
    with (
        lab.database(timers("timers") + timers("polled", policy=False)) as conn,
        Supervisor(conn),
    ):
        poller = threading.Thread(target=_poll, args=(conn.info.dsn, stop))
        poller.start()
        try:
            for seed in range(lab.rounds):
                for name in got:
                    schedule(conn, name, lone_offsets(seed, 40))
                for name, rounds in got.items():
                    rounds.append(lags(conn, name))
        finally:
            stop.set()
            poller.join()
    lab.plots["lag"] = {
        title: [lag for found in got[name] for lag in found]
        for title, name in (("pgttl", "timers"), ("a poller at 1 s", "polled"))
    }
    for title, share, target in (("median", 0.5, 100), ("p95", 0.95, 50)):
        ours, theirs = ([percentile(found, share) for found in rounds] for rounds in got.values())
        work = f"Lag of lone deadlines, {title}"
        yield versus(work, ours, "a poller at 1 s", theirs, "ms", lower_by=target)


def busy(lab: Lab) -> Iterator[Result]:
    stream, beside = [], []
    with lab.database(timers("timers")) as conn, Supervisor(conn):
        for _ in range(lab.rounds):
            schedule(conn, "timers", [0.5 + n / 1000 for n in range(4000)])
            stream.append(percentile(lags(conn, "timers"), 0.99))
    work = "Lag at 1,000 deadlines a second, p99"
    yield versus(work, stream, "min_interval", _MIN_INTERVAL_MS, "ms", at_most=2)

    during = """expires_at BETWEEN (SELECT min(settled_at) FROM pgttl.batches WHERE policy = 't')
        AND (SELECT max(settled_at) FROM pgttl.batches WHERE policy = 't')"""
    script = backlog.table(lab.rows(3_000_000), scattered=True) + ";" + timers("timers")
    with lab.template(script) as template:
        for _ in range(lab.rounds):
            with lab.database(template=template) as conn, Supervisor(conn):
                schedule(conn, "timers", [n / 200 for n in range(1000)])
                backlog.declare(conn)
                beside.append(percentile(lags(conn, "timers", during), 0.99))
    work = "Lag while another policy drains a backlog, p99"
    yield versus(work, beside, "min_interval", _MIN_INTERVAL_MS, "ms", at_most=2)


def many_policies(lab: Lab) -> Iterator[Result]:
    count = lab.rows(1000)
    scans = """SELECT count(*) FROM pg_stat_user_tables
        WHERE schemaname = 'public' AND seq_scan + idx_scan > 0"""
    medians: dict[int, list[float]] = {}
    for policies in (1, count):
        with lab.database(timers("timers")) as conn, lab.admin(conn) as admin:
            for n in range(policies - 1):
                conn.execute(timers(f"other{n}"))
            conn.close()
            with connect(lab.server.dsn(admin.info.dbname, "app")) as conn, Supervisor(conn):
                _settle_down(admin, conn)
                time.sleep(11)  # an idle session reports its statistics within 10 s
                admin.execute("SELECT pg_stat_reset()")
                medians[policies] = []
                for seed in range(lab.rounds):
                    schedule(conn, "timers", lone_offsets(seed, 10))
                    medians[policies].append(percentile(lags(conn, "timers"), 0.5))
                touched = value(admin, scans)
    work = f"Lag with {count:,} policies, median"
    yield versus(work, medians[count], "one policy", medians[1], "ms")
    work = f"Tables read for one policy's wake-ups, of {count:,}"
    yield Result(work, str(touched), "", "", "", "1", touched == 1)


def _settle_down(admin: Connection, *conns: Connection) -> list[int]:
    """Waits until the supervisor has looked at every policy. Returns the bench's own sessions."""
    own = [conn.info.backend_pid for conn in (admin, *conns)]
    wait_until(admin, f"({_SINCE % f'ARRAY{own}'}) < clock_timestamp() - interval '1 s'")
    return own


def idle(lab: Lab) -> Iterator[Result]:
    script = timers("timers") + "INSERT INTO timers (expires_at) VALUES (now() + interval '1 day')"
    seconds, count = max(60 * lab.scale, 2), max(lab.rows(50), 2)
    with ExitStack() as stack:
        template = stack.enter_context(lab.template(script))
        one, *shards = [
            stack.enter_context(lab.database(template=template)) for _ in range(count + 1)
        ]
        alone, sharded = (
            stack.enter_context(Supervisor(one)),
            stack.enter_context(Supervisor(*shards)),
        )
        admin = stack.enter_context(lab.admin(one))
        _settle_down(admin, one, *shards)
        admin.execute("ALTER SYSTEM SET log_statement = 'all'")
        admin.execute("SELECT pg_reload_conf()")
        time.sleep(16)  # the server itself logs a snapshot within 15 s of the last write
        start = value(admin, "SELECT pg_current_wal_insert_lsn()")
        logged = lab.server.log.stat().st_size
        time.sleep(seconds)
        statements = lab.server.log.read_bytes()[logged:].count(b"LOG:  ")
        wal = value(admin, "SELECT pg_current_wal_insert_lsn() - %s::pg_lsn", start)
        admin.execute("ALTER SYSTEM RESET log_statement")
        admin.execute("SELECT pg_reload_conf()")
        memory = [f"{supervisor.megabytes():.0f} MB" for supervisor in (sharded, alone)]
        under = sharded.megabytes() < 60
    work = f"Idle for {seconds:.0f} s: a supervisor of one database, and one of {count}"
    found = f"{statements} statements, {wal} bytes of WAL"
    yield Result(work, found, "", "", "", "0 and 0", statements == wal == 0)
    work = f"Memory for {count} idle databases"
    yield Result(work, memory[0], "one database", memory[1], "", "under 60 MB", under)
