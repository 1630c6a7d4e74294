"""When to call pgttl._v1_step next for each policy. What a step does is decided in SQL."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, field

from pgttl._connection import Row
from pgttl._logs import log, warn
from pgttl._waiting import now
from pgttl.supervisor._link import Link

_ROSTER = "SELECT pgttl._v1_roster()"
_STEP = "SELECT pgttl._v1_step(%s, %s, %s, %s, %s)"
_STATUS = "SELECT pgttl._v1_status(%s, true)"
POLL_SECONDS = 1.0
_STATUS_SECONDS = 5.0

Observer = Callable[[str, Row], None]


@dataclass
class Entry:
    id: int
    name: str
    stamp: str = ""
    memo: Row = field(default_factory=dict)
    timer: float = math.inf
    cause: str | None = "change"  # a reason to step before the timer
    caused_at: float = field(default_factory=now)
    last_cause: str = ""
    status_at: float = math.inf
    problem: str | None = None

    @property
    def due_at(self) -> float:
        return min(self.timer, self.caused_at) if self.cause else self.timer

    def step(self, link: Link, database: str, cause: str, leading: bool, estimate: bool) -> Row:
        """Takes one step, and logs it if something happened."""
        step: Row = link.ask(_STEP, self.id, json.dumps(self.memo), cause, leading, estimate)
        self.memo, self.last_cause = step["memo"], cause
        self.timer = math.inf if step["wait"] is None else now() + step["wait"]

        where = {"database": database, "policy": self.name}
        if (done := step.get("finished")) and (done["settled"] or done["failed"]):
            counts = {"rows": done["settled"], "failed": done["failed"] or None}
            log("settled", **where, **counts, seconds=round(done["seconds"], 3))
        problem = step.get("error") or step.get("delay") or step.get("status", {}).get("error")
        if problem and problem != self.problem:
            warn("held up", **where, reason=problem)
        if problem or "status" in step:
            self.problem = problem
        return step


class Agenda:
    def __init__(self, link: Link, database: str, *, leading: bool, observer: Observer | None):
        self._link = link
        self._database = database
        self._leading = leading
        self._observer = observer
        self._entries: dict[int, Entry] = {}

    def refresh(self) -> None:
        """Takes in the policies that are new or have changed."""
        for row in self._link.ask(_ROSTER):
            entry = self._entries.setdefault(row["id"], Entry(row["id"], row["name"]))
            if entry.stamp != row["stamp"]:
                entry.stamp = row["stamp"]
                self.hint(entry.id, "change")

    def hint(self, policy_id: int, cause: str) -> None:
        """Policy 0 stands for all of them."""
        for key in [policy_id] if policy_id else self._entries:
            if (entry := self._entries.get(key)) and entry.cause != "change":
                entry.caused_at = entry.caused_at if entry.cause else now()
                entry.cause = cause

    def due_at(self) -> float:
        return min((entry.due_at for entry in self._entries.values()), default=math.inf)

    def step(self) -> None:
        """Steps the policy that has waited longest, if one is due. So they take turns."""
        entry = min(self._entries.values(), key=lambda e: e.due_at, default=None)
        if entry is None or entry.due_at > now():
            return
        cause, entry.cause = entry.cause or "timer", None
        # A look follows every pass, so a stream of notifications need not keep one from starting.
        if cause == entry.last_cause == "write" and entry.timer <= now():
            cause = "timer"
        step = entry.step(self._link, self._database, cause, self._leading, bool(self._observer))
        if step.get("needs_notify") and not self._leading:
            entry.timer = min(entry.timer, now() + POLL_SECONDS)
        if step.get("dropped") and step["wait"] is None:
            del self._entries[entry.id]
        # A dropped policy lingers to trim its audit, and a live one may have taken its name.
        if self._observer and not (step.get("dropped") and self._has_namesake(entry)):
            self._observer(entry.name, self._with_status(entry, step))

    def _has_namesake(self, entry: Entry) -> bool:
        return any(e.name == entry.name and e.id > entry.id for e in self._entries.values())

    def _with_status(self, entry: Entry, step: Row) -> Row:
        """Keeps the metrics current through a long pass, which has no look."""
        if not step["in_pass"]:
            entry.status_at = math.inf
        elif entry.status_at == math.inf:
            entry.status_at = now()
        elif now() > entry.status_at + _STATUS_SECONDS:
            step["status"] = self._link.ask(_STATUS, entry.id)
            entry.status_at = now()
        return step
