"""What the brake, undo_for and a hold cost."""

from collections.abc import Iterator
from functools import partial

from bench import backlog, lag
from bench.lab import Lab, Result, Supervisor, expect, percentile, timed, versus
from pgttl._connection import Connection

_KEEP = "SELECT pgttl.configure(NULL, 'undo_for', '1 day')"


def _lone_deadlines(lab: Lab) -> Iterator[Result]:
    script = f"""{lag.timers("plain")} {lag.timers("braked")} {lag.timers("held")}
        SELECT pgttl.configure('braked', 'brake_above', '25%')"""
    with lab.database(script) as conn, Supervisor(conn):

        def median_lag(name: str) -> float:
            lag.schedule(conn, name, lag.lone_offsets(0, 40))
            return percentile(lag.lags(conn, name), 0.5)

        got = lab.in_turn({name: partial(median_lag, name) for name in ("braked", "plain")})
        conn.execute("SELECT pgttl.hold('case', 'held', 'id < 0')")
        got |= lab.in_turn({"held": partial(median_lag, "held")})
    work = "Lag of lone deadlines, with"
    yield versus(f"{work} a brake", got["braked"], "none", got["plain"], "ms", at_most=1.1)
    yield versus(f"{work} a hold on other rows", got["held"], "none", got["plain"], "ms")


def _keeping(conn: Connection) -> float:
    conn.execute(_KEEP)
    return backlog.by_call()(conn)


def _coming_back(lab: Lab, template: str, rows: int, *, by_undo: bool) -> float:
    with lab.database(template=template) as conn:
        conn.execute("CREATE TABLE copy AS SELECT * FROM t WHERE expires_at <= now()")
        _keeping(conn)
        conn.execute("VACUUM t")
        statement = "CALL pgttl.undo('t')" if by_undo else "INSERT INTO t SELECT * FROM copy"
        seconds = timed(lambda: conn.execute(statement))
        expect(conn, "SELECT count(*) FROM t", rows)
    return rows // 2 / seconds / 1000


def safety(lab: Lab) -> Iterator[Result]:
    yield from _lone_deadlines(lab)
    rows = lab.rows(1_000_000)
    drains = {"pgttl": _keeping, "loop": backlog.by_statement(backlog.DELETE_LOOP)}
    for order, scattered in (("heap order", False), ("scattered", True)):
        with lab.template(backlog.table(rows, scattered=scattered)) as template:
            got = lab.in_turn(
                {name: partial(backlog.rate, lab, template, rows, d) for name, d in drains.items()}
            )
            work = f"Backlog, {order}, with undo_for"
            yield versus(work, got["pgttl"], "the loop", got["loop"], "k rows/s", at_least=1)
            if not scattered:
                back = partial(_coming_back, lab, template, rows)
                got = lab.in_turn(
                    {"undo": partial(back, by_undo=True), "insert": partial(back, by_undo=False)}
                )
                beside = "INSERT ... SELECT"
                yield versus(
                    "Undoing that", got["undo"], beside, got["insert"], "k rows/s", at_least=0.5
                )
