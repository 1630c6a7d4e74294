"""Driving one database: connect, follow until the lead is free, then sleep between deadlines."""

import hashlib
import json
import math
import re
import time
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import psycopg

from pgttl._connection import Row, has_several_hosts, label
from pgttl._errors import Error, UnreachableError, describe
from pgttl._logs import log, warn
from pgttl._waiting import Backoff, Stop, listen, now
from pgttl.supervisor._agenda import POLL_SECONDS, Agenda
from pgttl.supervisor._link import Link

if TYPE_CHECKING:
    from pgttl.supervisor._metrics import Metrics

_HINT = re.compile(r"(write|change) ([0-9]{1,18})")
_SESSION = """SELECT set_config('idle_session_timeout', '0', false),
    set_config('tcp_keepalives_idle', '30', false),
    set_config('tcp_keepalives_interval', '10', false),
    set_config('tcp_keepalives_count', '3', false),
    CASE WHEN version() ILIKE '%linux%'
        THEN set_config('client_connection_check_interval', '1s', false) END"""


@dataclass(frozen=True)
class Options:
    heartbeat: float | None = None
    origin: bool = False
    node: str | None = None  # set when supervisors share a list of databases


def rank(node: str, database: str) -> int:
    """This supervisor's weight for a database, in rendezvous hashing."""
    return int.from_bytes(hashlib.sha256(f"{node}\0{database}".encode()).digest()[:4], "big") >> 1


def _check(link: Link) -> None:
    link.check_schema()
    link.ask("SELECT pgttl._v1_check()")


class Supervisor:
    def __init__(self, dsn: str, options: Options, stop: Stop, metrics: "Metrics | None") -> None:
        self.dsn = dsn
        self.database = label(dsn)
        self.role = "connecting"
        self.problem: str | None = "not connected yet"  # why it cannot drive
        self.link: Link | None = None
        self._options = options
        self._stop = stop
        self._metrics = metrics
        self._rank = rank(options.node, self.database) if options.node else None
        self._has_worked = False

    def run(self) -> None:
        """Until stopped. Raises Error for what waiting will not cure, if it never got to work."""
        backoff, said = Backoff(), None
        while not self._stop.is_set:
            began = now()
            try:
                self.link = Link(self.dsn)
                self._serve(self.link)
            except (Error, psycopg.Error) as error:
                fatal = isinstance(error, Error | psycopg.errors.InsufficientPrivilege)
                if fatal and not self._has_worked and not isinstance(error, UnreachableError):
                    raise Error(describe(error)) from None
                reason = "no answer in time" if self.link and self.link.cut else describe(error)
                if reason != said or self.role != "connecting":
                    warn("reconnecting", database=self.database, reason=reason)
                said = self.problem = reason
                if self.role != "connecting" and now() - began > 5:
                    backoff.reset()
            finally:
                self._become("connecting")
                if self.link:
                    self.link.close()
                    self.link = None
            backoff.wait(self._stop)

    def _become(self, role: str, reason: str | None = None) -> None:
        self.problem = self.problem or "not connected" if role == "connecting" else None
        if role != self.role and role != "connecting":
            self._has_worked = True
            log(role, database=self.database, reason=reason)
        self.role = role
        if self._metrics:
            self._metrics.set_role(self.database, role)

    def _serve(self, link: Link) -> None:
        link.adopt_time_limit()
        while link.ask("SELECT pg_is_in_recovery()") and not self._stop.is_set:
            if has_several_hosts(self.dsn):
                raise UnreachableError("none of the hosts is a primary")
            self._become("standby", "the server is in recovery; waiting for its promotion")
            self._stop.wait(1)
        _check(link)
        if link.is_pooled(self._stop):
            if self._options.origin:
                link.tag_origin(pooled=True)
            self._become("polling", "a pooler in transaction mode passes on no notifications")
            self._poll(link, math.inf)
            return
        link.ask(_SESSION)
        link.ask("LISTEN pgttl")  # before any read, so that no write falls between the two
        if self._rank is not None:
            link.ask("SELECT pgttl._v1_enlist(%s)", self._rank)
        while self._follow(link):
            self._lead(link)

    def _agenda(self, link: Link, *, leading: bool) -> Agenda:
        observer = partial(self._metrics.observe, self.database) if self._metrics else None
        return Agenda(link, self.database, leading=leading, observer=observer)

    def _follow(self, link: Link) -> bool:
        """Returns True on taking the lead, and False when stopped."""
        memo: Row = {}
        heard: set[int] = set()
        beside: Agenda | None = None
        while not self._stop.is_set:
            query = "SELECT pgttl._v1_follow(%s, %s::bigint[], %s)"
            memo = link.ask(query, json.dumps(memo), list(heard), self._rank)
            if memo.get("lead"):
                return True
            if not memo.get("keep_heard"):
                heard.clear()
            if "deposed" in memo:
                warn("deposed a silent leader", database=self.database, pid=memo["deposed"])
            check_at = now() + memo["wait"]
            if memo.get("stuck") and not self._options.origin:
                self._become("polling", "the leader is silent, and this role may not depose it")
                beside = self._poll(link, check_at, beside)
            elif memo["wait"] >= 1:
                self._become("following")
            if memo.get("stuck") and self._options.origin:
                self.problem = "the leader is silent, and holds the replication origin"
            while True:
                for payload in listen(link.conn, check_at - now(), self._stop):
                    if payload == "pong":
                        memo = {}
                    elif hint := _HINT.fullmatch(payload):
                        heard.add(int(hint[2]) if len(heard) < 10_000 else 0)
                    if payload == "change 0":  # an install, or a change of levels
                        _check(link)
                if now() >= check_at or self._stop.is_set:
                    break
        return False

    def _poll(self, link: Link, until: float, agenda: Agenda | None = None) -> Agenda:
        """Works without the lead and without notifications."""
        agenda = agenda or self._agenda(link, leading=False)
        refresh_at = noted_at = -math.inf
        while now() < until and not self._stop.is_set:
            if now() >= noted_at + 5:
                _check(link)
                link.ask("SELECT pgttl._v1_alive()")
                noted_at = now()
            if now() >= refresh_at:
                agenda.refresh()
                refresh_at = now() + POLL_SECONDS
            agenda.step()
            self._stop.wait(min(agenda.due_at(), refresh_at, until) - now())
        return agenda

    def _lead(self, link: Link) -> None:
        _check(link)
        if self._options.origin:
            link.tag_origin(pooled=False)
        agenda = self._agenda(link, leading=True)
        agenda.refresh()
        self._become("leading")
        promised, offset = now(), time.time() - now()
        heartbeat = self._options.heartbeat or math.inf
        while not self._stop.is_set:
            wake_at = min(max(agenda.due_at(), now()), 1e11)
            if abs(wake_at - promised) > 0.5:
                link.ask("SELECT pgttl._v1_promise(%s)", wake_at - now())
                promised = wake_at
            beat_at = link.used_at + heartbeat
            payloads = set(listen(link.conn, min(wake_at, beat_at) - now(), self._stop))
            if not self._hear(link, agenda, payloads):
                break
            # The server's clock may have been set too, and the waits were counted on the old one.
            if abs(time.time() - now() - offset) > 1:
                offset = time.time() - now()
                agenda.hint(0, "change")
            if now() >= beat_at:
                link.ask("SELECT 1", within=heartbeat)
            # After a notification, the promise is brought forward before any work is begun.
            if promised <= now() + 0.5 and not self._stop.is_set:
                agenda.step()
        if self._options.origin:
            link.untag_origin()
        link.ask("SELECT pgttl._v1_resign()")

    def _hear(self, link: Link, agenda: Agenda, payloads: set[str]) -> bool:
        """Returns False if a better-ranked supervisor wants the lead. Anyone can send these."""
        hints = [hint for hint in map(_HINT.fullmatch, payloads) if hint]
        if any(hint[1] == "change" for hint in hints):
            _check(link)
            agenda.refresh()
        for hint in hints:
            agenda.hint(int(hint[2]), hint[1])
        if "ping" in payloads:
            link.ask("NOTIFY pgttl, 'pong'")
        return not ("yield" in payloads and link.ask("SELECT pgttl._v1_outranked(%s)", self._rank))
