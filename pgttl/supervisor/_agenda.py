"""The scheduling loop: when to step each policy next. What a step does is decided in SQL."""

import heapq
import math
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field

from pgttl._logs import log, warn
from pgttl._waiting import now
from pgttl.supervisor._hints import ANYWHERE, EVERY_POLICY, Span, Written
from pgttl.supervisor._protocol import Cause, Session, Step

POLL_SECONDS = 1.0
_STATUS_SECONDS = 5.0
_LONGEST_TURN_SECONDS = 0.25


@dataclass
class Entry:
    id: int
    name: str
    stamp: str = ""
    memo: object = field(default_factory=dict)
    timer: float = math.inf
    cause: Cause | None = None  # a reason to step before the timer
    called_at: float = math.inf  # when a write or a run asked for a step
    written: Written = field(default_factory=Written)  # since the last step
    last_cause: Cause | None = None
    status_at: float = math.inf
    problem: str | None = None
    one_pass: bool = False  # it leaves the agenda when its pass ends

    @property
    def due_at(self) -> float:
        return min(self.timer, self.called_at)


class _Timers:
    """The entries in the order of `due_at`. An entry must be added again when that changes."""

    def __init__(self, entries: dict[int, Entry]) -> None:
        self._entries = entries
        self._heap: list[tuple[float, int]] = []

    def add(self, entry: Entry) -> None:
        heapq.heappush(self._heap, (entry.due_at, entry.id))
        # An outdated time that is far ahead would not come to the top for as long.
        if len(self._heap) > 2 * len(self._entries):
            self._heap = sorted((each.due_at, each.id) for each in self._entries.values())

    def first(self) -> Entry | None:
        while self._heap:
            due_at, key = self._heap[0]
            if (entry := self._entries.get(key)) and entry.due_at == due_at:
                return entry
            heapq.heappop(self._heap)
        return None


Observer = Callable[[Entry, Step], None]


class Agenda:
    """With `estimate`, the observer's steps carry a status that counts the rows due."""

    def __init__(
        self,
        session: Session,
        database: str,
        observer: Observer | None,
        *,
        leading: bool = False,
        estimate: bool = False,
    ) -> None:
        self._session = session
        self._database = database
        self._observer = observer
        self._leading = leading
        self._estimate = estimate
        self._entries: dict[int, Entry] = {}
        self._timers = _Timers(self._entries)
        # The policies that wait for a look since they are new or have changed, oldest first.
        self._changed: OrderedDict[int, Entry] = OrderedDict()
        self._owed_to_changed = 0.0  # seconds

    def refresh(self) -> None:
        """Takes in the policies that are new or have changed."""
        for policy in self._session.roster():
            entry = self._entries.setdefault(policy["id"], Entry(policy["id"], policy["name"]))
            if entry.stamp != policy["stamp"]:
                entry.stamp = policy["stamp"]
                self.hint(entry.id, "change")

    def plan_one_pass(self) -> list[Entry]:
        """Takes in every policy, for one pass that begins at once."""
        for policy in self._session.roster():
            if not policy["dropped"]:
                self._entries[policy["id"]] = Entry(policy["id"], policy["name"], one_pass=True)
                self.hint(policy["id"], "run")
        return list(self._entries.values())

    def hint(self, policy_id: int, cause: Cause, span: Span = ANYWHERE) -> None:
        for key in self._entries if policy_id == EVERY_POLICY else [policy_id]:
            if not (entry := self._entries.get(key)):
                continue
            if cause == "write":
                entry.written.add(span)
            if entry.cause != "change":
                entry.cause = cause
            if cause == "change":
                self._changed[key] = entry
            elif entry.called_at == math.inf:
                entry.called_at = now()
                self._timers.add(entry)

    def is_empty(self) -> bool:
        return not self._entries

    def due_at(self) -> float:
        first = self._timers.first()
        return min(first.due_at if first else math.inf, now() if self._changed else math.inf)

    def run(self, wait: Callable[[], bool]) -> None:
        """Steps the policy that has waited longest, so that they take turns.

        At a start every policy needs a look. Those looks queue apart from the steps that are due,
        and while both wait they share the time evenly, so that neither holds up the other.

        `wait` comes before each step. It returns by `due_at`, with False to end the loop.
        """
        while wait():
            first, began = self._timers.first(), now()
            if first and first.due_at <= began and not (self._changed and self._owed_to_changed):
                self._step(first)
                spent = min(now() - began, _LONGEST_TURN_SECONDS)
                self._owed_to_changed = spent if self._changed else 0.0
            elif self._changed:
                self._step(next(iter(self._changed.values())))
                self._owed_to_changed = max(self._owed_to_changed - (now() - began), 0.0)

    def _step(self, entry: Entry) -> None:
        cause: Cause = entry.cause or "timer"
        entry.cause, entry.called_at = None, math.inf
        self._changed.pop(entry.id, None)
        # A look follows every pass, so a stream of notifications need not keep one from starting.
        if cause == entry.last_cause == "write" and entry.timer <= now():
            cause = "timer"
        written, entry.written = entry.written.as_multirange(), Written()
        step = self._session.step(
            entry.id, entry.memo, cause, written, leading=self._leading, estimate=self._estimate
        )
        entry.memo, entry.last_cause = step["memo"], cause
        entry.timer = math.inf if step["wait"] is None else now() + step["wait"]
        if step.get("needs_notify") and not self._leading:
            entry.timer = min(entry.timer, now() + POLL_SECONDS)
        self._timers.add(entry)
        self._log(entry, step)
        if _is_last(entry, step):
            del self._entries[entry.id]
        # A dropped policy lingers to trim its audit, and a live one may have taken its name.
        if self._observer and not (step.get("dropped") and self._has_namesake(entry)):
            self._observer(entry, self._with_status(entry, step) if self._estimate else step)

    def _log(self, entry: Entry, step: Step) -> None:
        where = {"database": self._database, "policy": entry.name}
        if (done := step.get("finished")) and (done["settled"] or done["failed"]):
            counts = {"rows": done["settled"], "failed": done["failed"] or None}
            log("settled", **where, **counts, seconds=round(done["seconds"], 3))
        status = step.get("status")
        problem = step.get("error") or step.get("delay") or (status["error"] if status else None)
        if problem and problem != entry.problem:
            warn("held up", **where, reason=problem)
        if problem or status:
            entry.problem = problem

    def _has_namesake(self, entry: Entry) -> bool:
        return any(e.name == entry.name and e.id > entry.id for e in self._entries.values())

    def _with_status(self, entry: Entry, step: Step) -> Step:
        """Keeps the metrics current through a long pass, which has no look."""
        if not step["in_pass"]:
            entry.status_at = math.inf
        elif entry.status_at == math.inf:
            entry.status_at = now()
        elif now() > entry.status_at + _STATUS_SECONDS:
            step["status"] = self._session.status(entry.id, estimate=True)
            entry.status_at = now()
        return step


def _is_last(entry: Entry, step: Step) -> bool:
    if entry.one_pass:
        return bool(step.get("finished") or step.get("dropped"))
    return bool(step.get("dropped")) and step["wait"] is None
