"""`pgttl run --once`: one pass over every policy, and a report."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import psycopg

from pgttl._connection import Row, label
from pgttl._errors import Error, describe, printable
from pgttl._waiting import Stop, now
from pgttl.supervisor._agenda import Entry
from pgttl.supervisor._link import Link
from pgttl.supervisor._service import run_threads, stop_on_signals

_STATUS = "SELECT pgttl._v1_status(%s, %s)"
_REPORTED = ("state", "failing_rows", "next_deadline", "order")

Advance = Callable[[int], None]
Track = Callable[[str, int, Callable[[], int | None]], Advance]


@contextmanager
def _progress() -> Iterator[Track]:
    """A bar per policy with a backlog, on a terminal only."""
    if not sys.stderr.isatty():
        yield lambda _name, _settled, _left: lambda _rows: None
        return
    from pgttl.cli._reports import progress_bars

    with progress_bars() as bars:

        def track(name: str, settled: int, left: Callable[[], int | None]) -> Advance:
            bar = bars.add_task(printable(name), completed=settled, total=settled + (left() or 0))
            return partial(bars.advance, bar)

        yield track


def _due_estimate(link: Link, policy_id: int) -> int | None:
    estimate: int | None = link.ask(_STATUS, policy_id, True)["due_estimate"]
    return estimate


class _Pass:
    def __init__(self, dsn: str, origin: bool, stop: Stop, track: Track) -> None:
        self._dsn, self._origin, self._stop, self._track = dsn, origin, stop, track
        self.database = label(dsn)
        self.link: Link | None = None
        self.policies: dict[int, Row] = {}
        self.error: str | None = "stopped before the pass had begun"

    def run(self) -> None:
        try:
            self.link = link = Link(self._dsn)
            link.adopt_time_limit()
            link.check_schema()
            if self._origin:
                link.tag_origin(pooled=link.is_pooled(self._stop))
            self._drain(link)
            while not self._stop.is_set and link.ask("SELECT pgttl._v1_trim()"):
                pass
            for policy_id, report in self.policies.items():
                seen = link.ask(_STATUS, policy_id, False)
                report |= {key: seen[key] for key in _REPORTED}
                report["error"] = report["error"] or seen["error"]
            self.error = None
        except (Error, psycopg.Error) as error:
            self.error = describe(error)
        finally:
            if self.link:
                self.link.close()
                self.link = None

    def _drain(self, link: Link) -> None:
        entries = [
            Entry(row["id"], row["name"], timer=now())
            for row in link.ask("SELECT pgttl._v1_roster()")
            if not row["dropped"]
        ]
        bars: dict[int, Advance] = {}
        for entry in entries:
            self.policies[entry.id] = {
                "policy": entry.name, "database": self.database, "settled": 0, "error": None,
            }  # fmt: skip
        while entries and not self._stop.is_set:
            entry = min(entries, key=lambda e: e.timer)
            if entry.timer > now():
                self._stop.wait(entry.timer - now())
                continue
            step = entry.step(link, self.database, "timer" if entry.memo else "run", False, False)
            report = self.policies[entry.id]
            report["settled"] += step.get("settled", 0)
            report["error"] = step.get("error")
            if entry.id in bars:
                bars[entry.id](step.get("settled", 0))
            if step.get("finished") or step.get("dropped"):
                entries.remove(entry)
            elif entry.id not in bars:
                left = partial(_due_estimate, link, entry.id)
                bars[entry.id] = self._track(entry.name, report["settled"], left)


def run_once(dsns: list[str], *, origin: bool) -> Row:
    stop = stop_on_signals()
    with _progress() as track:
        passes = [_Pass(dsn, origin, stop, track) for dsn in dsns]
        run_threads([p.run for p in passes], lambda: [p.link for p in passes], stop)
    policies = [report for p in passes for report in p.policies.values()]
    waiting = [report for report in policies if report.get("next_deadline")]
    first = min(waiting, key=lambda report: report["order"], default={})
    errors = [
        p.error if len(passes) == 1 else f"{p.database}: {p.error}" for p in passes if p.error
    ]
    troubled = any(r["error"] and r.get("state") != "paused" for r in policies)
    return {
        "success": not errors and not troubled,
        "settled": sum(report["settled"] for report in policies),
        "next_deadline": first.get("next_deadline"),
        "policies": [{k: v for k, v in report.items() if k != "order"} for report in policies],
    } | ({"error": "; ".join(errors)} if errors else {})
