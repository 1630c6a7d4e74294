"""Working with the lead: asleep until a deadline or a notification."""

import math
import time

from pgttl._waiting import Stop, now
from pgttl.supervisor._agenda import Agenda
from pgttl.supervisor._hints import EVERY_POLICY, hint_in
from pgttl.supervisor._protocol import Session


class Leader:
    def __init__(
        self,
        session: Session,
        agenda: Agenda,
        stop: Stop,
        *,
        rank: int | None,
        heartbeat: float | None,
    ) -> None:
        self._session = session
        self._agenda = agenda
        self._stop = stop
        self._rank = rank
        self._heartbeat = heartbeat or math.inf
        self._alarm_at = now()
        self._clock_offset = time.time() - now()

    def run(self) -> None:
        """Until stopped, or until a better-ranked supervisor wants the lead."""
        self._agenda.run(self._wait)

    def _wait(self) -> bool:
        while not self._stop.is_set:
            wake_at = min(max(self._agenda.due_at(), now()), 1e11)
            if abs(wake_at - self._alarm_at) > 0.5:
                self._session.set_alarm(wake_at - now())
                self._alarm_at = wake_at
            beat_at = self._session.link.used_at + self._heartbeat
            waker = self._agenda.waker(self._stop)
            if not self._hear(set(self._session.hear(min(wake_at, beat_at) - now(), waker))):
                break
            # The server's clock may have been set too, and the waits were counted on the old one.
            if abs(time.time() - now() - self._clock_offset) > 1:
                self._clock_offset = time.time() - now()
                self._agenda.hint(EVERY_POLICY, "change")
            if now() >= beat_at:
                self._session.heartbeat(within=self._heartbeat)
            # After a notification, the alarm is brought forward before any work is begun.
            if self._alarm_at <= now() + 0.5:
                return not self._stop.is_set
        return False

    def _hear(self, payloads: set[str]) -> bool:
        """Returns False if a better-ranked supervisor wants the lead. Anyone can send these."""
        hints = [hint for hint in map(hint_in, payloads) if hint]
        if any(hint.cause == "change" for hint in hints):
            self._session.check()
            self._agenda.refresh()
        for hint in hints:
            self._agenda.hint(hint.policy_id, hint.cause, hint.span)
        if "ping" in payloads:
            self._session.answer_ping()
        return not ("yield" in payloads and self._session.is_outranked(self._rank))
