"""Working without the lead and without notifications."""

import math

from pgttl._waiting import Stop, now
from pgttl.supervisor._agenda import POLL_SECONDS, Agenda
from pgttl.supervisor._protocol import Session

_ALIVE_SECONDS = 5.0


def poll(session: Session, agenda: Agenda, stop: Stop, until: float = math.inf) -> None:
    refresh_at = note_at = -math.inf

    def wait() -> bool:
        nonlocal refresh_at, note_at
        agenda.waker(stop).wait(min(agenda.due_at(), refresh_at, until) - now())
        if now() >= until or stop.is_set:
            return False
        if now() >= note_at:
            session.check()
            session.note_alive()
            note_at = now() + _ALIVE_SECONDS
        if now() >= refresh_at:
            agenda.refresh()
            refresh_at = now() + POLL_SECONDS
        return True

    agenda.run(wait)
